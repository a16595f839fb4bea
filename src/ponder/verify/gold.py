"""Reading the gold answer out of a stored value."""

from ponder.verify.extract import committed


def read_gold(raw: str) -> str:
    """The gold answer inside a stored value. Raises ValueError if there is none."""
    gold = (committed(raw) or "") if "\\boxed" in raw else raw.split("####")[-1].split("A: ")[-1]
    if not gold.strip():
        raise ValueError("the answer is empty")
    return gold.strip().strip("$")
