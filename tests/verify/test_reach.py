import importlib
import linecache
import sys
from functools import partial
from textwrap import dedent

import pytest

from ponder.verify import Rewards, custom

FILES = {
    "mine.py": """
        import functools, time
        import shelf.tools
        from shelf import LIMIT as MOST
        from shelf.starred import *

        SCALE = "scale"
        try:
            WEIGHT: str = SCALE + "weight"
        except ImportError:
            pass
        TABLE = {}
        TABLE["a"] = "entry"
        TABLE.update(b="update")
        DEFAULT = "default"
        FIELD = "field"
        STARTED, calls = time.time(), []
        result = "shadowed"

        def logged(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return "decorator" and function(*args, **kwargs)
            return wrapper

        class Kept:
            def __init__(self, function):
                self.function = function

            def __call__(self, depth):
                return self.function(depth)

        @Kept
        def helper(depth, *, usual=DEFAULT):
            return "helper" if depth else helper(1)

        class Base:
            field = FIELD

            @staticmethod
            def still():
                return deep()

        class Marker(Base):
            def __call__(self):
                return "method"

        def deep():
            return "deep"

        def unused():
            return "unused"

        @logged
        def plain(completions, tolerance=None, **_):
            result = calls.append(STARTED)
            return [(result, helper(0), WEIGHT, TABLE, MOST, STAR, Marker(), shelf.tools.tool()) for _ in completions]

        reward = functools.partial(plain, tolerance="argument")
    """,
    "shelf/__init__.py": "from .limits import LIMIT",
    "shelf/limits.py": 'LIMIT = "imported"\nOTHER = "other"',
    "shelf/starred.py": 'STAR = "star"',
    "shelf/tools.py": 'def tool():\n    return "tool"\n\ndef idle():\n    return "idle"',
}
USED = ["scale", "weight", "entry", "decorator", "helper", "method", "deep", "argument", "imported", "star", "tool"]
USED += ["update", "default", "field"]
UNUSED = ["shadowed", "unused", "other", "idle"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Writes the files with one word edited, and loads them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "shelf").mkdir()

    def forget():
        custom._run_file.cache_clear()
        importlib.invalidate_caches()
        for name in [name for name in sys.modules if name.partition(".")[0] in ("shelf", "mine")]:
            del sys.modules[name]

    def start(word=""):
        for name, text in FILES.items():
            (tmp_path / name).write_text(dedent(text).replace(f'"{word}"', '"edited!!!!!"') + "\n")
        forget()

    yield start
    forget()


@pytest.mark.parametrize("spec", ["{}/mine.py:reward", "mine:reward"])
@pytest.mark.parametrize("word", USED + UNUSED)
def test_an_edit_is_noticed_if_the_reward_depends_on_it(word, spec, start, tmp_path):
    start()
    before = Rewards([spec.format(tmp_path)]).fingerprint()
    start(word)
    assert (Rewards([spec.format(tmp_path)]).fingerprint() != before) == (word in USED)


@pytest.mark.parametrize("word", ["helper", "decorator", "weight", "deep", "unused"])
def test_also_in_a_function_that_is_passed_itself(word, start):
    def fingerprint():
        return Rewards([partial(importlib.import_module("mine").plain)]).fingerprint()

    start()
    before = fingerprint()
    start(word)
    assert (fingerprint() != before) == (word in USED)


def test_what_a_reward_remembers_is_no_edit(start):
    start()
    reward = importlib.import_module("mine").plain
    before = Rewards([reward]).fingerprint()
    reward(["a"])
    assert Rewards([reward]).fingerprint() == before


def test_files_of_one_name_are_kept_apart(tmp_path):
    def fingerprint(first):
        for folder, value in ("a", first), ("b", 0):
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "same.py").write_text(f"X = {value}\nclass R:\n  __call__ = lambda _: X\nreward = R()")
        return Rewards([f"{tmp_path}/{folder}/same.py:reward" for folder in "ab"]).fingerprint()

    assert fingerprint(1) == fingerprint(1) != fingerprint(22)


TRAP = "import os, sys\ndef trap(*a): return sys.exit() if 'ARMED' in os.environ else object.__getattribute__(*a)"
ODD = {
    "proxy": "class P:\n  __call__ = id\n  __getattribute__ = trap\nX = P()",
    "lazy module": "import types\nclass M(types.ModuleType):\n  __getattr__ = trap\nX = M('m')",
    "metaclass": "class M(type):\n  __getattr__ = trap\nclass X(metaclass=M): pass",
    "long sum": "X = " + "+".join(["'a'"] * 400),
    "long chain": "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(2000)) + "X = f0",
}


@pytest.mark.parametrize("name", ODD)
def test_odd_code_is_read_without_being_run(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ARMED", "1")  # only now, since these objects outlive the test

    def fingerprint(value):
        (tmp_path / "odd.py").write_text(f"{TRAP}\n{ODD[name]}\nY = {value}\ndef reward(**_): return X, Y")
        return Rewards([f"{tmp_path}/odd.py:reward"]).fingerprint()

    assert fingerprint(1) != fingerprint(22)


def test_a_notebooks_helpers_count(monkeypatch):
    def fingerprint(value):
        cell, name = f"def helper():\n  return {value}\ndef reward(**_):\n  return helper()\n", f"<cell {value}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), space := {"__name__": "__main__"})
        return Rewards([space["reward"]]).fingerprint()

    assert fingerprint(1) == fingerprint(1) != fingerprint(2)
