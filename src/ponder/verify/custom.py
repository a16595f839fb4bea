"""The user's reward functions, loaded and called as TRL's GRPOTrainer calls them."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import math
import re
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ponder.core.errors import PonderError, suggest
from ponder.core.records import THINK_OPEN, Reply
from ponder.core.seeds import derive_seed

RewardFunction = Callable[..., Any]


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' TrainerState that reward schedules read."""

    global_step: int
    max_steps: int


def load(spec: str) -> RewardFunction:
    """The function that `path/my.py:fn` or `package.module:fn` names."""
    source, _, name = spec.rpartition(":")
    module = module_of(spec)
    try:
        function: object = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise PonderError(f"Reward {spec!r}: {source} has no {name!r}.{suggest(name, dir(module))}") from None
    if not callable(function) or inspect.isclass(function):
        raise PonderError(f"Reward {spec!r} is a {type(function).__name__}: name a function or an instance.")
    return function


def module_of(spec: str) -> ModuleType:
    source = spec.rpartition(":")[0]
    try:
        if source.endswith(".py"):
            return _import_file(Path(source).expanduser().resolve())
        return importlib.import_module(source)
    except PonderError:
        raise
    except (Exception, SystemExit) as error:
        raise PonderError(f"Reward {spec!r} could not be imported: {_describe(error)}") from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise PonderError(f"The reward file {path} does not exist.")
    return _run_file(path, path.read_bytes())


@functools.cache  # two functions from one file share its globals, and its set-up runs once until it is edited
def _run_file(path: Path, code: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"ponder_reward_{path.stem}_{derive_seed(str(path)):x}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    exec(compile(code, path, "exec"), module.__dict__)  # not the loader, whose bytecode cache can miss an edit
    return module


def without_partials(function: RewardFunction) -> RewardFunction:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: RewardFunction) -> str:
    function = without_partials(function)
    return getattr(function, "__name__", type(function).__name__)


def arguments(replies: Sequence[Reply], tokenizer: Any, chat: bool) -> dict[str, Any]:
    """Prompts, completions, their ids and every data column, each as a list with one entry a reply."""
    rows = [_row(reply, tokenizer, chat) for reply in replies]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}


def _row(reply: Reply, tokenizer: Any, chat: bool) -> dict[str, Any]:
    problem, text, ids = reply.problem, reply.text, list(reply.tokens)
    if not ids and tokenizer is not None:
        ids = tokenizer.encode(text, add_special_tokens=False)
    if reply.opened and not text.lstrip().startswith(THINK_OPEN):
        text = THINK_OPEN + text  # or a reward that looks for the tag would score every reply zero

    row = {key: value for key, value in problem.columns.items() if key not in ("completion", "prompt")}
    if (gold := problem.gold) is not None:
        row.setdefault("answer", gold)
        # TRL's accuracy rewards read a bare 5\sqrt{6} as 5, but read it whole between dollars.
        row.setdefault("solution", gold if re.fullmatch(r"-?[\w.]+", gold) else f"${gold}$")

    prompt = problem.columns.get("prompt")
    if not isinstance(prompt, str):
        if chat or any(isinstance(value, list) for value in (prompt, problem.columns.get("messages"))):
            prompt = [dict(message) for message in problem.messages]
        else:
            prompt = "\n\n".join(message["content"] for message in problem.messages)
    completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
    return row | {"prompts": prompt, "completions": completion, "completion_ids": ids}


def call(functions: Mapping[str, RewardFunction], kwargs: Mapping[str, Any]) -> dict[str, list[float | None]]:
    """Every function's rewards. The async ones run side by side."""
    results, pending = {}, {}
    name = ""
    try:
        for name, function in functions.items():
            result = function(**kwargs)
            if inspect.isawaitable(result):
                pending[name] = asyncio.run_coroutine_threadsafe(_wait(result), _event_loop())
            results[name] = result
        for name, future in pending.items():
            results[name] = future.result()
    except Exception as error:
        raise PonderError(f"Reward {name!r} failed: {_describe(error)}{_advice(error, kwargs)}") from error
    finally:
        for future in pending.values():
            future.cancel()
    return {name: _rewards(name, result, len(kwargs["completions"])) for name, result in results.items()}


async def _wait(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache  # one loop for the whole run: async clients stay bound to the loop that first used them
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ponder-rewards", daemon=True).start()
    return loop


def _rewards(name: str, result: Any, count: int) -> list[float | None]:
    try:
        if isinstance(result, str | Mapping):
            raise TypeError(f"got a {type(result).__name__}")
        rewards = [None if value is None else float(value) for value in result]
    except Exception as error:  # a generator's body runs only now
        raise PonderError(f"Reward {name!r} must return a list of numbers or None: {error}") from error
    if len(rewards) != count:
        raise PonderError(f"Reward {name!r} returned {len(rewards)} values for {count} completions.")
    for reward in rewards:
        if reward is not None and not math.isfinite(reward):
            raise PonderError(f"Reward {name!r} returned {reward}. Return None for a reply it cannot score.")
    return rewards


def _describe(error: BaseException) -> str:
    """The error, with the line of the user's code where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if f.filename != __file__ and "importlib" not in f.filename]
    place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{place}"


def _advice(error: Exception, kwargs: Mapping[str, Any]) -> str:
    if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
        return ". Add **kwargs to its parameters. If it makes a reward function, call it in a file and name the result."
    if "string indices" in str(error) and isinstance(kwargs["completions"][0], str):
        return ". Completions are strings here. For messages, use a chat format and no text column named 'prompt'."
    if isinstance(error, KeyError) or (isinstance(error, TypeError) and "required" in str(error)):
        return f". It is called with: {', '.join(kwargs)}."
    mistyped = isinstance(error, TypeError | AttributeError)
    if mistyped and re.search(r"\b(list|dict)\b", str(error)) and not isinstance(kwargs["completions"][0], str):
        return ". If that is a completion: as in TRL, each is a list of messages, with its text in [0]['content']."
    return ""
