"""Runs the voting rules on published samples: 80 answers to each problem, with their token counts.

python benchmarks/votes.py FILE...

The files are those of Komiyama et al. (Best-of-Infinity), with `gold_answer` and `all_answers`.
"""

import json
import sys
from collections import Counter
from functools import cache
from pathlib import Path

from ponder import check_answer
from ponder.evaluate.outcomes import Setting, outcomes
from ponder.thinking import voting


def measure(path: Path) -> dict[str, float]:
    """How many problems each rule gets right; for single samples, how many samples."""
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    is_right = cache(lambda answer, gold: check_answer(rf"\boxed{{{answer}}}", gold))
    figures: Counter[str] = Counter(problems=len(rows))
    problems = {}
    for row in rows:
        gold, answers = row["gold_answer"], [answer for answer, _ in row["all_answers"]]
        figures["single by string"] += answers.count(gold)
        # In the published majority an empty answer does not abstain.
        figures["majority by string"] += answers[voting.majority([voting.Ballot(a, repr(a)) for a in answers])] == gold
        problems["", str(row["problem_num"])] = [
            {"answer": answer, "correct": is_right(answer, gold), "completion_tokens": tokens}
            for answer, tokens in row["all_answers"]
        ]
    found, size = outcomes({None: problems}), len(answers)
    figures["single"] = round(size * sum(each.score for each in found[Setting(None)].values()))
    full, early = (found[Setting(None, method, size)].values() for method in ("majority", "settled"))
    figures["majority"], figures["settled"] = (round(sum(each.score for each in rule)) for rule in (full, early))
    return {**figures, "settled tokens": sum(e.tokens for e in early) / sum(e.tokens for e in full)}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(Path(name).name, measure(Path(name)))
