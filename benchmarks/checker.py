"""Measures the answer checker against published labels, and times it.

python benchmarks/checker.py DATA_FOLDER [--show]
"""

import argparse
import gzip
import itertools
import json
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ponder.verify import check_answer, read_gold, symbolic

Case = tuple[str, str, bool]  # response, gold, label

CASES = Path(__file__).parents[1] / "tests" / "verify"
R1 = "deepseek-reasoner (question)"
JUDGED = {  # GPT-4o's verdicts, where 1 is correct
    "graded/math_gpt4o.json": "gpt-4o (question)",
    "graded/math_phi3.json": "model_answer",
    "traces/math_deepseek_r1.json": R1,
    "traces/math_qwq_32b.json": "model_answer",
    "traces/math_s1.1_32b.json": "model_answer",
}
HOSTILE = [
    r"\boxed{9^{9^{9^9}}}",
    r"\boxed{(50!)!}",
    r"\boxed{\binom{20000}{10000}}",
    r"\boxed{\sum_{k=1}^{10^9} k^k}",
    r"\boxed{(x+y+z)^{100000}}",
    r"\boxed{" + "+".join(["3^{9999}/7^{6999}"] * 30) + "}",
    r"\boxed{" + "9" * 100_000 + "}",
    *(piece * 200_000 for piece in (r"\boxed{", "<answer>", "answer is ", "1, ", "$", " ", r"\(", "#### 1\n")),
]


def rows(path: Path) -> list[dict[str, Any]]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()] if ".jsonl" in path.name else json.loads(data)


def boxed(answer: str) -> str:
    return rf"\boxed{{{answer}}}"


def suites(data: Path) -> Iterator[tuple[str, Iterable[Case]]]:
    for path in sorted(CASES.glob("*.jsonl")):
        yield path.name, [(row["response"], row["gold"], row["correct"]) for row in rows(path)]
    yield (
        "GSM8K model solutions",
        [
            (output["solution"], row["ground_truth"], output["is_correct"])
            for row in rows(data / "graded/gsm8k_example_model_solutions.jsonl.gz")
            for output in row.values()
            if isinstance(output, dict)
        ],
    )
    math500 = rows(data / "benchmarks/math500.jsonl")
    yield "MATH-500 worked solutions", [(row["solution"], row["answer"], True) for row in math500]
    yield (
        "MATH-500, the next row's gold",
        [
            (row["solution"], other["answer"], row["answer"] == other["answer"])
            for row, other in itertools.pairwise(math500)
        ],
    )
    yield (
        "MATH, 8 samples each",
        [
            (response, row["answer"], score)
            for row in rows(data / "graded/math_cot_8_samples.jsonl.gz")
            for response, score in zip(row["response"], row["score"], strict=True)
        ],
    )
    yield (
        "OlympiadBench scoring examples",
        [
            (boxed(pair["answer"]), row["GT"], pair["equal"])
            for row in rows(data / "graded/olympiadbench_scoring_examples.json")
            for pair in row["Ans"]
        ],
    )
    for name, column in JUDGED.items():
        yield name, [(row[column], row["answer"], row["eval_result"] == 1) for row in rows(data / name)]
    # These have no labels: each is counted as right, so its "false rejects" include the model's own mistakes.
    for name, column in (("traces/gsm8k_deepseek_r1.json.gz", R1), ("traces/math_limo_32b.json", "model_answer")):
        yield name, [(row[column], row["answer"], True) for row in rows(data / name)]


def timed(response: str, gold: str) -> tuple[bool, float]:
    start = time.perf_counter()
    return check_answer(response, gold), 1000 * (time.perf_counter() - start)


def agreement(data: Path, show: bool) -> None:
    print(f"{'':32} cases  agree  false accepts  false rejects  median ms  max ms")
    for name, cases in suites(data):
        results = [(*timed(response, gold), label, response, gold) for response, gold, label in cases]
        wrong = [(verdict, response, gold) for verdict, _, label, response, gold in results if verdict != label]
        accepts = sum(verdict for verdict, *_ in wrong)
        times = [result[1] for result in results]
        print(
            f"{name:32}{len(results):6}{len(results) - len(wrong):7}{accepts:15}{len(wrong) - accepts:15}"
            f"{statistics.median(times):11.2f}{max(times):8.0f}"
        )
        for verdict, response, gold in wrong if show else ():
            print(f"    {'accepted' if verdict else 'rejected'} for {read_gold(gold)!r}: {response[-160:]!r}")


def golds(data: Path, show: bool) -> None:
    print(f"\n{'':32} golds  unreadable  unequal to itself")
    for path in sorted((data / "benchmarks").iterdir()):
        table = rows(path)
        if not (column := next((c for c in ("final_answer", "answer", "solution") if c in table[0]), None)):
            continue  # code is checked by its tests
        unreadable, unequal = [], []
        for row in table:
            raw = row[column]
            raw = ", ".join(map(str, raw)) if isinstance(raw, list) else "" if raw is None else str(raw)
            try:
                if not check_answer(boxed(read_gold(raw)), raw):
                    unequal.append(raw)
            except ValueError as error:
                unreadable.append(f"{raw[-80:]}: {error}")
        print(f"{path.name:32}{len(table):6}{len(unreadable):12}{len(unequal):19}")
        for line in unreadable + unequal if show else ():
            print(f"    {line[-200:]!r}")


def worst_cases() -> None:
    slowest = max(timed(reply, gold)[1] for reply in HOSTILE for gold in ("7", "x+y+z", "1, 2", "yes"))
    print(f"\nSlowest of {len(HOSTILE)} hostile replies: {slowest:.0f} ms")
    symbolic.worker().close()  # reading the golds has started it
    for name, answer in (("cold call", "55"), ("later call", "56"), ("deadline", r"\sum_{k=1}^{3} k^{9^{9^9}}")):
        _, milliseconds = timed(boxed(answer), r"\sum_{k=1}^{10} k")
        print(f"Symbolic worker, {name}: {milliseconds:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measures the answer checker against published labels.")
    parser.add_argument("data", type=Path, help="the folder that holds benchmarks/, graded/ and traces/")
    parser.add_argument("--show", action="store_true", help="print every disagreement")
    arguments = parser.parse_args()
    agreement(arguments.data, arguments.show)
    golds(arguments.data, arguments.show)
    worst_cases()
