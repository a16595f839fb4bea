"""Telling problems apart by their content: held-out sets and fingerprints."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from ponder.core.records import Message, Problem


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def question_key(messages: Sequence[Message]) -> str:
    """What copies of one question share, whatever their case, spacing or system message."""
    text = "".join(message["content"] for message in messages if message["role"] != "system")
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _key(problem: Problem) -> str:
    return digest(question_key(problem.messages) or problem.id)


def hold_out(problems: Sequence[Problem], count: int) -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems: `count` held out, but at most a fifth.

    The questions with the lowest hashes are held out, each with all its copies, so neither a seed
    nor the order of the rows has any say.
    """
    copies = defaultdict(list)
    for problem in problems:
        copies[_key(problem)].append(problem)
    room = min(count, len(problems) // 5)
    held_out: list[Problem] = []
    for key in sorted(copies):
        if len(held_out) + len(copies[key]) <= room:
            held_out += copies[key]
    return without(problems, held_out), held_out


def without(problems: Iterable[Problem], held_out: Iterable[Problem]) -> list[Problem]:
    """The problems whose question is not among the held-out ones."""
    keys = set(map(_key, held_out))
    return [problem for problem in problems if _key(problem) not in keys]


def fingerprint(problems: Sequence[Problem]) -> str:
    """A short hash of all that a run sees of these problems, their order included."""
    hashed = blake2b(digest_size=8)
    rows: dict[int, str] = {}  # the replies of one row share its columns, which hold all those replies
    for problem in problems:
        if id(problem.columns) not in rows:
            rows[id(problem.columns)] = digest(json.dumps(problem.columns, sort_keys=True, default=str))
        content = [
            problem.messages,
            problem.gold,
            problem.response,
            problem.checker,
            rows[id(problem.columns)],
        ]
        hashed.update(json.dumps(content, sort_keys=True).encode())
    return hashed.hexdigest()
