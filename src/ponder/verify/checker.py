"""Whether a reply is right."""

import functools
import logging
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass
from fractions import Fraction

from ponder.core.events import Working
from ponder.core.records import THINK_CLOSE, Problem, Reply, Status
from ponder.core.seeds import derive_seed
from ponder.sandbox.pool import Result, require
from ponder.verify import countdown, programs
from ponder.verify.compare import same
from ponder.verify.extract import blurted, committed
from ponder.verify.gold import form_of, read_gold
from ponder.verify.restating import restates
from ponder.verify.statement import Form

_log = logging.getLogger(__name__)
AT_ONCE = 4096
_WHOLE = re.compile(r"0|-?[1-9][0-9]*")


@dataclass(frozen=True)
class Verdict:
    """`correct` is None if there is no gold or the checker failed; `answer` is None if none was given."""

    correct: bool | None
    answer: str | None
    status: Status | None = None  # of a program
    share: float = 0  # of its tests that passed
    detail: str = ""


def check_answer(response: str, gold: str | int | float) -> bool:
    """Whether the one answer that the response commits to equals the gold. It never raises."""
    return bool(judge(Reply(Problem("", [], str(gold)), response)).correct)


def judge(reply: Reply) -> Verdict:
    """Grade the one answer that a reply commits to. It never raises."""
    problem, answer = reply.problem, None
    try:
        if problem.tests:
            return _judge_program(reply)
        gold = _gold(problem)
        answer = _committed(reply, _form(problem, gold))
        if gold is None:
            return Verdict(None, answer)
        return Verdict(answer is not None and _is_right(answer, gold, problem), answer)
    except Exception as error:  # one odd reply must not end a run, nor be taught as a wrong one
        _log.warning("A reply to problem %r could not be checked: %r", problem.id, error)
        return Verdict(None, answer)


def judge_all(replies: Sequence[Reply]) -> list[Verdict]:
    """Programs run side by side."""
    verdicts: list[Verdict] = []
    for first in range(0, len(replies), AT_ONCE):
        batch = replies[first : first + AT_ONCE]
        require_sandbox(reply.problem for reply in batch)
        for reply in batch:
            begin(reply)
        for reply in batch:
            verdicts.append(judge(reply))
            if reply.problem.tests and len(replies) > 1:
                _log.info(Working("running programs", len(verdicts), len(replies)))
    return verdicts


def begin(reply: Reply) -> Future[Result] | None:
    """Start to run a reply's program, if it has one, so that `judge` need not wait for it."""
    tests = reply.problem.tests
    return programs.start(program, tests) if tests and (program := programs.final_program(reply)) else None


def require_sandbox(problems: Iterable[Problem]) -> None:
    for limits in {problem.tests.limits for problem in problems if problem.tests}:
        require(limits)


def _judge_program(reply: Reply) -> Verdict:
    if not (program := programs.final_program(reply)) or not (running := begin(reply)):
        return Verdict(False, None, "error", 0, "the reply has no program")
    if (result := running.result()).status == "fault":
        _warn_once(result.detail)
    # For voting, programs are the same answer only if they are the same text.
    name = f"program {derive_seed(*program.split()) % 10**9}"
    return Verdict(None if result.status == "fault" else result.status == "passed", name, *astuple(result))


@functools.cache
def _warn_once(fault: str) -> None:
    cure = " Install it, or name an interpreter that has it with --python." * ("ModuleNotFoundError" in fault)
    _log.warning("Some programs are left ungraded, because %s.%s", " ".join(fault.split()), cure)


def answer_of(reply: Reply) -> str | None:
    """What a reply commits to, with no gold to say what kind of answer is wanted."""
    return judge(reply).answer or _committed(reply, Form.WORDS)


def equivalent(one: str, other: str) -> bool:
    """Whether each of two answers would be right if the other were the gold. It never waits for SymPy."""
    if _WHOLE.fullmatch(one) and _WHOLE.fullmatch(other):  # most are, and a vote compares every pair
        return one == other
    try:
        return same(one, other, deep=False) and same(other, one, deep=False)
    except Exception:  # as in `judge`; the two then count as different answers
        return False


def _committed(reply: Reply, form: Form) -> str | None:
    text = reply.text[reply.cut :]
    answer = committed(text, form, reply.opened and not reply.cut, reply.finished)
    return (
        blurted(text, form)
        if answer is None and reply.urged and (not reply.finished or _closes_again(text))
        else answer
    )


def _closes_again(text: str) -> bool:
    return text.rstrip().endswith(THINK_CLOSE)


def _gold(problem: Problem) -> str | None:
    try:
        return None if problem.gold is None else read_gold(problem.gold)
    except ValueError:
        return None


def _form(problem: Problem, gold: str | None) -> Form:
    if problem.checker == "countdown":
        return Form.CALCULATION
    return Form.LIST if gold is None else form_of(gold)


def _is_right(answer: str, gold: str, problem: Problem) -> bool:
    if problem.checker == "countdown":
        return countdown.solves(answer, problem.columns["numbers"], Fraction(gold))
    return same(answer, gold) and not (problem.messages and restates(answer, gold, problem.messages[-1]["content"]))
