"""A reply while it is being written, held to its budget.

A delimiter may span tokens, so nothing is decided in advance. The model writes until it has certainly gone
too far, or closed too soon; then those tokens are taken back, and others are forced in their place.
"""

import math
from bisect import bisect_left, bisect_right

from ponder.core.records import Closure, Stop, Trace
from ponder.thinking.budget import LEADING_SPACE, Budget, Spelling
from ponder.thinking.loops import is_looping
from ponder.thinking.reader import Reader

LOOP_CHECK = 16  # tokens between two looks for a loop
NEAR_CUT = 8  # tokens


class Draft:
    """A thinking token is one that starts between the delimiters or, in a window, before the hint."""

    def __init__(
        self,
        prompt: list[int],
        spelling: Spelling,
        max_tokens: int,
        budget: Budget | None = None,
        total: float = math.inf,
    ) -> None:
        """`total` caps all of its tokens, thinking and forced ones too."""
        self.total = total
        self.spelling, self.max_tokens, self.budget = spelling, max_tokens, budget
        self.trace = Trace(prompt)
        self.reader = Reader(spelling.delimiters, spelling.opens_thinking)
        self.known = 0  # tokens that the model has been fed, and that still stand
        self.starts: list[int] = []  # each token's first byte
        self.hint_at = 0  # the byte at which a window was closed
        self._spent = 0  # thinking tokens in blocks that have closed
        self._room = math.inf if budget else max_tokens  # for all but thinking, once that has closed
        self._edits = 0
        style = budget.style if budget else "auto"
        self.window = None if style == "auto" and not spelling.opens_thinking else style == "window"
        if style == "forcing" and not spelling.opens_thinking:
            self._force(spelling.delimiters[0])
            self.read()
        self.trace.stop = None if total else "length"

    def take(self, token: int, logprob: float = 0.0, confidence: float | None = None, forced: bool = False) -> bool:
        """Add the model's next token. False means that the reply has ended, or goes on in another way."""
        trace, edits = self.trace, self._edits
        if token in self.spelling.stop_ids:
            self._try_ending()
            if edits == self._edits:
                self._append(token, b"", logprob, confidence, forced)
                trace.stop = "eos"
            elif len(trace.tokens) >= self.total:
                trace.stop = "length"
            return False
        self._append(token, self.spelling.piece(token), logprob, confidence, forced)
        if self.budget:  # without one, nothing depends on the count until the end
            self.read(loops=not forced and len(trace.tokens) % LOOP_CHECK == 0)
        if stop := self._stop():
            self.read(final=True)
            if self.window and self._extend():
                self.read()
            trace.stop = stop if edits == self._edits else self._stop()
        return edits == self._edits and not trace.stop

    def follow(self, longer: Trace) -> None:
        """Write what this reply wrote under a larger budget, as far as this one allows."""
        own, was_forced = len(self.trace.tokens), False
        steps = zip(longer.tokens, longer.logprobs, longer.confidences, longer.forced, strict=True)
        for token, logprob, confidence, forced in list(steps)[own : longer.closed_at]:
            # An extension may stand in place of tokens that this budget would have cut first.
            if forced and not was_forced and self.remaining() < NEAR_CUT:
                break
            was_forced = forced
            if not self.take(token, logprob, confidence, forced):
                break
        pairs = enumerate(zip(self.trace.tokens, longer.tokens, strict=False))
        self.known = next((place for place, (ours, theirs) in pairs if ours != theirs), len(self.trace.tokens))

    def remaining(self) -> int:
        """About how many tokens may come before the budget or the allowance has a say."""
        if self.budget and self._room == math.inf:
            return self.budget.most - self.trace.thinking
        return int(min(self._room - self._outside(), self.total - len(self.trace.tokens)))

    def read(self, final: bool = False, loops: bool = False) -> None:
        """Bring the count of thinking up to date, and step in where the budget calls for it."""
        reader, trace = self.reader, self.trace
        if self.window is None:
            head = reader.text[:LEADING_SPACE].lstrip() + reader.text[LEADING_SPACE:][: len(reader.opener)]
            if not head.startswith(reader.opener) and reader.opener.startswith(head) and not final:
                return None
            self.window = not head.startswith(reader.opener)
        while True:
            at_delimiter = reader.settle(final)
            trace.thinking = self._count()
            if self.budget and loops and self._is_stuck():
                return self._cut(min(trace.thinking - 1, self.budget.most), "loop")
            if self.budget and trace.thinking > self.budget.most:
                return self._cut(self.budget.most, "budget")
            if not at_delimiter:
                return None
            if reader.inside and not self.window:
                if self._extend():
                    continue
                self._leave_thinking()
            reader.cross()

    def _count(self) -> int:
        if self.window:
            return len(self.starts)
        return self._spent + self.reader.inside * max(0, bisect_left(self.starts, self.reader.settled) - self._first())

    def _first(self) -> int:
        """The first token of the thinking that is under way."""
        return 0 if self.window else bisect_left(self.starts, self.reader.marks[-1][0])

    def _outside(self) -> int:
        return len(self.trace.tokens) - (self.trace.thinking if self.budget else 0)

    def _is_stuck(self) -> bool:
        return self.trace.thinking > self._spent and is_looping(self.trace.tokens)

    def _stop(self) -> Stop | None:
        full = self._outside() >= self._room or len(self.trace.tokens) >= self.total
        return "stop" if self._has_stop_text() else "length" if full else None

    def _has_stop_text(self) -> bool:
        if not (text := self.spelling.stop_text) or not self.starts or (self.budget and self.reader.inside):
            return False
        return self.reader.text.find(text.encode(), max(0, self.starts[-1] - len(text) + 1)) >= 0

    def _try_ending(self) -> None:
        """The model wants to end its turn. While it is thinking, that would leave no answer."""
        edits = self._edits
        self.read(final=True)
        if not self.budget or edits != self._edits or not (self.window or self.reader.inside):
            return
        if self._extend():
            self.read()
        elif self.reader.inside:
            self._close("eos")

    def _extend(self) -> bool:
        """Below the floor, put the extension in place of all that is not settled."""
        reader = self.reader
        if not self.budget or self._room < math.inf or self.trace.thinking >= self.budget.least:
            return False
        keep = len(self.starts) if reader.settled == len(reader.text) else bisect_right(self.starts, reader.settled) - 1
        while keep < len(self.starts) and reader.splits_character(self.starts[keep]):
            keep -= 1
        # A token can hold the last of the thinking as well as the start of the delimiter.
        rest = reader.text[self.starts[keep] : reader.settled] if keep < len(self.starts) else b""
        gap = " " if reader.text[reader.settled - 1 : reader.settled].strip() else ""
        self._rewind(keep)
        self._force(rest.decode(errors="replace") + gap + self.budget.extension)
        return True

    def _cut(self, most: int, why: Closure) -> None:
        first = self._first()
        keep = first + most - self._spent
        while keep > first and self.reader.splits_character(self.starts[keep]):
            keep -= 1
        self._rewind(keep)
        self._close(why)

    def _close(self, why: Closure) -> None:
        assert self.budget
        reader, trace, window = self.reader, self.trace, bool(self.window)
        end = reader.settled = len(reader.text)
        trace.thinking = self._count()
        if trace.closed is None:
            trace.closed, trace.closed_at = why, len(trace.tokens)
        tag = ("" if reader.text.endswith(b"\n") else "\n") + self.spelling.delimiters[1] if reader.inside else ""
        self._force(tag + self.budget.phrase(self.spelling, window=window))
        # A cue is the start of the answer; a window's hint is not.
        reader.settled = len(reader.text)
        reader.marks += [(end, "tag"), (reader.settled if window else end + len(tag.encode()), "answer")]
        if window:
            self.window, self.hint_at, trace.answer_at = False, end, len(trace.tokens)
        self._leave_thinking()

    def _leave_thinking(self) -> None:
        self._spent = self.trace.thinking
        self._room = min(self._room, self._outside() + self.max_tokens)

    def _force(self, text: str) -> None:
        self._edits += 1
        for token in self.spelling.continuation(text):
            if len(self.trace.tokens) < self.total:
                self._append(token, self.spelling.piece(token), 0.0, None, True)

    def _append(self, token: int, piece: bytes, logprob: float, confidence: float | None, forced: bool) -> None:
        self.starts.append(len(self.reader.text))
        self.reader.text += piece
        self.trace.tokens.append(token)
        self.trace.logprobs.append(logprob)
        self.trace.confidences.append(confidence)
        self.trace.forced.append(forced)

    def _rewind(self, keep: int) -> None:
        trace = self.trace
        if keep < len(self.starts):
            self.reader.rewind(self.starts[keep])
        del self.starts[keep:], trace.tokens[keep:], trace.logprobs[keep:]
        del trace.confidences[keep:], trace.forced[keep:]
        self.known = min(self.known, keep)
