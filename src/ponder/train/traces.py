"""Stored traces as a student's tokens."""

from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ponder.core.errors import PonderError
from ponder.core.events import Working, log
from ponder.core.records import THINK_CLOSE, Problem
from ponder.data.graded import is_cut
from ponder.models import container
from ponder.models.chat import ANSWER_CLOSE, ANSWER_OPEN, ChatFormat, with_usual_tags
from ponder.models.policy import Policy
from ponder.thinking.traces import is_tagged, is_unclosed, tagged, untagged
from ponder.train.batch import Example

AT_ONCE, MOST_THREADS = 512, 8


class Traces:
    """The traces that fit. Cutting one would lose its answer, so the rest are left out."""

    def __init__(self, policy: Policy, problems: Sequence[Problem], max_length: int, form: str) -> None:
        limit, cure = max_length, "Raise --max-length"
        if policy.context and policy.context < limit:
            limit, cure = policy.context, "That is all the model holds"
        chat = policy.chat
        with_tags = _wants_tags(chat, problems, form)

        def read(problem: Problem) -> "tuple[array[int], array[int]]":  # a ninth of the memory of lists
            return array("I", chat.prompt(problem.messages)), array("I", _completion(chat, problem, with_tags))

        self._ids: list[tuple[array[int], array[int]]] = []
        with ThreadPoolExecutor(min(container.spare_threads(), MOST_THREADS)) as pool:  # tokenizers release the GIL
            for start in range(0, len(problems), AT_ONCE):
                log.info(Working("reading the traces", start, len(problems)))
                pairs = pool.map(read, problems[start : start + AT_ONCE])
                self._ids += [pair for pair in pairs if sum(map(len, pair)) <= limit]
        if not self._ids:
            raise PonderError(f"Every trace is longer than {limit} tokens. {cure}.")
        if dropped := len(problems) - len(self):
            log.warning("Left out %d of %d traces longer than %d tokens. %s.", dropped, len(problems), limit, cure)
        self.longest = max(len(prompt) + len(completion) for prompt, completion in self._ids)
        self.longest_prompt = max(len(prompt) for prompt, _ in self._ids)
        self.long_reply = sorted(len(completion) for _, completion in self._ids)[len(self) * 9 // 10]

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Example:
        return Example(*(ids.tolist() for ids in self._ids[index]))  # type: ignore[arg-type]


def _wants_tags(chat: ChatFormat, problems: Sequence[Problem], form: str) -> bool:
    if form == "plain" and chat.opens_thinking:
        raise PonderError("This template opens thinking in every prompt, so --trace-format plain needs another one.")
    if form != "auto":
        return form == "tagged"
    in_template = any(each in str(chat.tokenizer.chat_template) for each in chat.delimiters)
    return in_template or any(is_tagged(with_usual_tags(each.response or "", chat.delimiters)) for each in problems)


def _completion(chat: ChatFormat, problem: Problem, with_tags: bool) -> list[int]:
    """A trace that was cut short has no end of turn, or the student would learn to stop in the middle."""
    text = with_usual_tags(problem.response or "", chat.delimiters)
    finished = not (is_cut(problem) or is_unclosed(text))
    text = tagged(text, finished=finished, reasons=problem.checkable) if with_tags else untagged(text)
    if with_tags and finished and chat.stop_text and ANSWER_CLOSE not in text:
        thinking, close, answer = text.rpartition(THINK_CLOSE)
        text = f"{thinking}{close} {ANSWER_OPEN}{answer.strip()}{ANSWER_CLOSE}"
    return chat.completion(problem.messages, text, finished)
