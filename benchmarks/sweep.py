"""Times a sweep of budgets against its largest alone, and checks it against separate greedy runs in float32.

python benchmarks/sweep.py MODEL [--data arithmetic --budgets 0,16,24,32,64]
"""

import argparse
import json
import tempfile
import time
from itertools import count
from pathlib import Path

import ponder
from ponder.engine import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", default="arithmetic")
    parser.add_argument("--budgets", default="0,16,24,32,64")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=2, help="timed pairs, in alternation")
    parser.add_argument("--compared", type=int, default=40, help="problems for the greedy comparison")
    shared = vars(parser.parse_args())
    budgets = sorted(map(int, shared.pop("budgets").split(",")))
    rounds, compared = shared.pop("rounds"), shared.pop("compared")
    sampling, run = [], Engine.run

    def timed_run(*arguments, **options):
        began = time.perf_counter()
        run(*arguments, **options)
        sampling.append(time.perf_counter() - began)

    Engine.run = timed_run
    with tempfile.TemporaryDirectory() as folder:
        outs = (Path(folder, str(number)) for number in count())

        def replies(**settings) -> dict:
            ponder.eval(out=(out := next(outs)), **shared | settings)
            rows = map(json.loads, (out / "samples.jsonl").read_text().splitlines())
            return {(row["id"], row["budget"]): row["samples"][0]["token_ids"] for row in rows}

        greedy = {"temperature": 0, "dtype": "float32", "limit": compared}
        swept = replies(budgets=budgets, **greedy)
        separate = {key: each for budget in budgets for key, each in replies(budget=budget, **greedy).items()}
        print(
            f"{sum(swept[key] == each for key, each in separate.items())} of {len(separate)} greedy replies are equal"
        )
        for _ in range(rounds):
            walls = []
            for each in (budgets[-1:], budgets):
                began = time.perf_counter()
                replies(budgets=each)
                walls.append(time.perf_counter() - began)
            for name, (alone, sweep) in {"whole call": walls, "sampling": sampling[-2:]}.items():
                print(f"{name}: {alone:.1f} s for the largest, {sweep:.1f} s for the sweep, {sweep / alone:.2f}x")


if __name__ == "__main__":
    main()
