"""The symbolic worker: when it is used, and how it lives and dies."""

import subprocess
import sys

import psutil
import pytest

from ponder.core.records import Problem, Reply
from ponder.verify import check_answer, judge, read_gold, symbolic

SUM = r"\sum_{k=1}^{10} k"

UNGUARDED_SCRIPT = r"""
import os, signal, sys
from ponder.verify import check_answer, symbolic

assert check_answer(r"\boxed{(x+1)^2}", "x^2+2x+1") and not check_answer(r"\boxed{\int_0^1 2x dx}", "1")
assert symbolic.worker().process is None
assert check_answer("55", r"\sum_{k=1}^{10} k")
assert not {"torch", "transformers", "sympy", "math_verify"} & set(sys.modules)
pid = symbolic.worker().process.pid
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)
assert check_answer("10", r"\sum_{k=1}^{4} k") and symbolic.worker().process.pid == pid
print(pid, flush=True)
sys.stdin.read()
"""


def correct(text, gold=SUM):
    return judge(Reply(Problem("p", [], gold), text)).correct


def test_notation_beyond_our_grammar_goes_to_sympy():
    assert check_answer(r"\boxed{55}", SUM) and not check_answer(r"\boxed{56}", SUM)
    assert check_answer(r"\boxed{6}", r"\gcd(12, 18)")


def test_a_tower_is_wrong_and_the_worker_lives_on():
    assert correct(r"\boxed{54}") is False
    process = symbolic.worker().process
    assert correct(r"\boxed{9^{9^{9^9}}}") is False
    assert correct(r"\boxed{\sum_{k=1}^{3} k^{9^{9^9}}}") is False
    assert correct(r"\boxed{50+5}") and symbolic.worker().process is process


def test_the_worker_starts_when_a_gold_that_needs_it_is_read():
    symbolic.worker().close()
    read_gold(r"\begin{pmatrix} 31 \\ 41 \end{pmatrix}")
    assert symbolic.worker().process is None
    read_gold(r"\sum_{k=1}^{31} k")
    assert (process := symbolic.worker().process) is not None
    assert correct(r"\boxed{496}", r"\sum_{k=1}^{31} k") and symbolic.worker().process is process


def test_a_plain_tower_does_not_wait_for_the_worker(monkeypatch):
    monkeypatch.setattr(symbolic, "equal", None)
    assert correct(r"\boxed{8^{8^{8^8}}}") is False


def test_model_text_is_never_executed(tmp_path):
    planted = tmp_path / "planted"
    for gold in (SUM, "1"):
        assert correct(rf"\boxed{{open('{planted}','w')}}", gold) is False
    assert not planted.exists()


def test_a_broken_worker_is_not_a_wrong_answer_and_is_replaced(monkeypatch, tmp_path):
    symbolic.worker().close()
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "_SCRIPT", tmp_path / "missing.py")
        assert correct(r"\boxed{5 \cdot 11}") is None
    assert correct(r"\boxed{5 \cdot 11}") is True


def test_the_worker_serves_an_unguarded_script_survives_ctrl_c_and_dies_with_it(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], start_new_session=True, **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    for _ in range(600):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
            worker.wait(0.1)
        except psutil.TimeoutExpired:
            continue
        except psutil.NoSuchProcess:
            return
    pytest.fail("the worker outlived its parent")
