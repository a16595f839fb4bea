"""A vocabulary of arbitrary byte strings, and a model that follows scripts. They test budgets with no weights."""

import random

from ponder.core.records import DELIMITERS
from ponder.thinking.sweep import Sweep

END = 0
WORDS = ["so ", "x < y ", "</b> ", "7", "\n", "é", "数学", "🙂", "<", "a", "<th", "[", " ", "</"]


class Spelling:
    stop_ids = (END,)

    def __init__(self, delimiters=DELIMITERS, opens_thinking=False, longest=3, stop_text=None):
        self.delimiters, self.opens_thinking = delimiters, opens_thinking
        self.longest, self.stop_text = longest, stop_text
        self.pieces, self.ids = [b""], {}

    def piece(self, token):
        return self.pieces[token]

    def token(self, piece):
        if piece not in self.ids:
            self.ids[piece] = len(self.pieces)
            self.pieces.append(piece)
        return self.ids[piece]

    def continuation(self, text):
        """Cut anywhere: inside characters, and across the edges of delimiters."""
        rng, rest, tokens = random.Random(text), text.encode(), []
        while rest:
            size = rng.randint(1, self.longest)
            tokens.append(self.token(rest[:size]))
            rest = rest[size:]
        return tokens

    def text(self, tokens):
        return b"".join(map(self.piece, tokens))


def write(spelling, model, budgets, max_tokens=20, show=None):
    """`model(trace)` gives the next token."""
    sweep = Sweep([], 0, budgets, spelling, max_tokens)
    while not sweep.finished:
        sweep.draft.take(model(sweep.draft.trace), -1.0)
        if show:
            sweep.tell(show)
        sweep.move_on()
    return sweep.traces


def reciting(spelling, *scripts):
    """Says its first script, and the next each time that tokens have been forced. A script is a list of pieces."""

    def model(trace):
        turn = sum(now and not before for before, now in zip([False, *trace.forced], trace.forced, strict=False))
        said = next((n for n, forced in enumerate(reversed(trace.forced)) if forced), len(trace.forced))
        script = scripts[min(turn, len(scripts) - 1)]
        return spelling.token(script[said].encode()) if said < len(script) else END

    return model


def rambling(spelling, seed, tagged):
    """A function of the text so far. It may think for any time, end without closing, or think again."""
    opener, closer = spelling.delimiters

    def model(trace):
        start = next((n + 1 for n in reversed(range(len(trace.forced))) if trace.forced[n]), 0)
        before = opener.encode() * spelling.opens_thinking + spelling.text(trace.tokens[:start])
        rng = random.Random(b"%d" % seed + before)

        def words(most):
            return "".join(rng.choices(WORDS, k=rng.randint(0, most)))

        if before.rfind(opener.encode()) > before.rfind(closer.encode()):
            text = words(20) + (closer + words(5)) * (rng.random() < 0.8)
        elif tagged and not before:
            text = rng.choice(["", "\n"]) + opener + words(20) + (closer + words(5)) * (rng.random() < 0.8)
        else:
            text = "=" + words(20)
        if tagged and closer in text and rng.random() < 0.3:
            text += opener + words(10) + closer + words(3)
        return [*spelling.continuation(text), END][len(trace.tokens) - start]

    return model
