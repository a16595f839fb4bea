import importlib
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
        STARTED, calls = time.time(), []
        result = "shadowed"

        def logged(function):
            def wrapper(*args, **kwargs):
                return "decorator" and function(*args, **kwargs)
            return wrapper

        @functools.cache
        def helper(depth):
            return "helper" if depth else helper(1)

        class Base:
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


@pytest.mark.parametrize("word", ["helper", "weight", "deep", "unused"])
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
