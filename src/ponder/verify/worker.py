"""The symbolic worker, run as a script: a JSON line [answer, gold] in, one byte out (1, 0, or T for time).

Each comparison runs in a fork that the kernel kills at its deadline. That stops even one huge
multiplication, needs no signal handler, and leaves this process warm for the next question.
"""

import gc
import json
import os
import signal
import sys


def compare(answer: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

    # LaTeX only: math-verify's reader of plain expressions hands its text to eval.
    config = LatexExtractionConfig(normalization_config=LatexNormalizationConfig(units=False, boxed="none"))
    a, g = (parse(f"${text}$", [config], "no_fallback", "first_match", parsing_timeout=None) for text in (answer, gold))
    return bool(verify(g, a, float_rounding=30, numeric_precision=30, timeout_seconds=None))


def compare_within(seconds: float, answer: str, gold: str) -> bytes:
    if (child := os.fork()) == 0:
        code = 2
        try:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            code = int(compare(answer, gold))
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {1: b"1", 0: b"0", -signal.SIGPROF: b"T"}.get(code, b"?")


def main() -> None:
    gc.disable()  # it would take a third of the start-up, and the forks are too short-lived to need it
    compare(r"\frac{x^2}{2}+1", r"\sum_{k=1}^{2} (k+x)")  # fills caches that every fork then inherits
    for line in sys.stdin:
        os.write(1, compare_within(float(sys.argv[1]), *json.loads(line)))


if __name__ == "__main__":
    main()
