"""Whether an answer equals the gold answer. The gold's form decides how both are read."""

import functools
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from ponder.verify import arithmetic, structure, symbolic, units, words
from ponder.verify.expression import Apply, parse, variables
from ponder.verify.latex import plain, split, tidy, ungroup

MAX_ANSWER = 600  # characters; a longer answer is right only if it is the gold, letter for letter
MAX_NESTING = 6

T = TypeVar("T")


def same(answer: str, gold: str, *, deep: bool = True) -> bool:
    """With `deep`, a gold beyond our own arithmetic goes to the symbolic worker, which may raise."""
    if answer == gold or max(len(answer), len(gold)) > MAX_ANSWER:
        return answer == gold
    answer, gold = tidy(answer), ungroup(tidy(gold))
    match = _Comparison(deep).match
    try:  # against a list, 100,200 may be two numbers
        return match(ungroup(answer), gold) or (answer != ungroup(answer) and "," in gold and match(answer, gold))
    except symbolic.TooExpensive:
        return False


@functools.lru_cache(maxsize=4096)
def squeeze(text: str) -> str:
    """Tidy text without the spaces and braces that change nothing."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"([_^])\{(\w)\}", r"\1\2", plain(text)))


def _in_order(answers: Sequence[T], golds: Sequence[T], match: Callable[[T, T], bool]) -> bool:
    return len(answers) == len(golds) and all(map(match, answers, golds))


def _in_any_order(answers: Sequence[T], golds: Sequence[T], match: Callable[[T, T], bool]) -> bool:
    if len(answers) != len(golds):
        return False
    left = list(golds)
    for answer in answers:
        if (partner := next((gold for gold in left if match(answer, gold)), None)) is None:
            return False
        left.remove(partner)
    return True


def _assigns_several(items: list[str]) -> bool:
    """Whether a list is like x = 1, y = 2, and so stands for a tuple."""
    names = {item.partition("=")[0].strip() for item in items if "=" in item}
    return len(names) == len(items) > 1 and len({name.partition("_")[0] for name in names}) > 1


def _constant(text: str) -> bool:
    tree = parse(text)
    return tree is not None and not variables(tree)


class _Comparison:
    def __init__(self, deep: bool) -> None:
        self.deep = deep
        self.nesting = 0

    def match(self, answer: str, gold: str) -> bool:
        if not answer or self.nesting > MAX_NESTING:
            return False
        if squeeze(answer) == squeeze(gold):
            return True
        self.nesting += 1
        rules = (self.worded, self.regions, self.lists, self.equations, self.arrays, self.ratios)
        verdict = next((v for rule in rules if (v := rule(answer, gold)) is not None), None)
        verdict = self.quantities(answer, gold) if verdict is None else verdict
        self.nesting -= 1
        return verdict

    # Each rule returns None if it does not apply.

    def worded(self, answer: str, gold: str) -> bool | None:
        if (option := words.label(gold)) and not plain(gold).islower():
            if picked := words.choice(answer):
                return picked == option[0]
            return self.match(answer, option[1]) if option[1] else None
        if (option := words.label(answer)) and option[1] and plain(answer)[:2].isupper():
            return self.match(option[1], gold)
        if not (words.is_words(gold) or words.is_words(answer)):
            return None
        if words.same_words(answer, gold):
            return True
        if (number := words.number(answer)) is not None:
            return self.match(str(number), gold)
        if (number := words.number(gold)) is not None:
            return self.match(answer, str(number))
        if structure.members(plain(gold)):
            return self.lists(plain(answer), plain(gold))
        return False if words.is_words(gold) and words.is_words(answer) else None

    def regions(self, answer: str, gold: str) -> bool | None:
        if not re.search(r"[<>≤≥≠∈∪]|\\mathbb", answer + gold):
            return None
        if (a := structure.region(answer)) and (g := structure.region(gold)):
            agree = a.variable == g.variable or None in (a.variable, g.variable)
            return agree and _in_any_order(a.intervals, g.intervals, self.bracketed)
        if (said := structure.ascending(answer)) and (meant := structure.ascending(gold)):
            if said[1] != meant[1]:
                return False
            x, y = (parse(f"({terms[0]})-({terms[1]})") for terms in (said[0], meant[0]))
            if len(said[1]) == 1 and x and y and variables(y):
                return arithmetic.proportional(x, y, positively=True)
            return _in_order(said[0], meant[0], self.match)
        return None

    def lists(self, answer: str, gold: str) -> bool | None:
        answer, gold = (re.sub(r"^(?:[a-z] ?∈|[A-Za-z] ?=) ?(?=\\\{)", "", text) for text in (answer, gold))
        answers, golds = structure.members(answer), structure.members(gold)
        if answers is None and golds is None:
            return None
        if answers and _assigns_several(answers) and (pair := structure.bracketed(split(gold, "=")[-1])):
            return pair.brackets == "()" and _in_order(sorted(answers), pair.parts, self.match)
        if golds and _assigns_several(golds) and not (answers and _assigns_several(answers)):
            pair = structure.bracketed(split(answer, "=")[-1])
            return _in_order(pair.parts if pair else answers or [], golds, self.match)
        if golds is None and answers and " or " in answer:  # one value in two forms: 1/2 or 0.5
            return all(self.match(item, gold) for item in answers)
        answers = [answer] if answers is None else answers
        return _in_any_order(answers, [gold] if golds is None else golds, self.match)

    def equations(self, answer: str, gold: str) -> bool | None:
        said, meant = split(answer, "[=≈]"), split(gold, "[=≈]")
        if len(said) == len(meant) == 1:
            return None
        if len(said) > 1 and "≈" in answer and self.rounds(*said[-2:]):
            return self.match(answer.rpartition("≈")[0].strip(), gold) or self.match(said[-1], gold)
        worked = [side for side in said if _constant(side)]
        if "≈" not in answer and not all(self.match(side, worked[0]) for side in worked[1:]):
            return False  # 1 = 2 = 3
        if len(said) == 1:
            return structure.is_name(meant[0]) and self.match(answer, meant[-1])
        if len(meant) == 1:
            # The left may name what was asked for (a + b) or work it out (5 + 7), but 2x + 1 = 7 is unsolved.
            unsolved = re.search(r"\d ?[a-z]\b|\b[a-z] ?(?:\^|[-+*/] ?\d)", said[0]) or (
                said[-1] == "0" and not _constant(said[0])
            )
            return (structure.is_name(said[0]) or not unsolved) and self.match(said[-1], gold)
        if len({squeeze(sides[0]).replace("f(x)", "y") for sides in (said, meant)}) == 1:
            return self.match(said[-1], meant[-1])
        a, g = (parse(f"({sides[0]})-({sides[-1]})") for sides in (said, meant))
        if a is None or g is None or not variables(g):
            return self.match(said[0], meant[0]) and self.match(said[-1], meant[-1])
        return arithmetic.proportional(a, g)

    def rounds(self, exact: str, rounded: str) -> bool:
        """Whether the second is the first to its last digit, as in √2 ≈ 1.41. 100 ≈ 104 is two guesses."""
        a, b = (units.quantity(text).amount for text in (exact, rounded))
        error = parse(f"|({a})/({b})-1|")
        size = None if error is None else arithmetic.value(error)
        digits = re.fullmatch(r"-?(\d*)\.?(\d+)(?:(?: ?\* ?10\^|[eE])[-+{}\d]+)?", b)
        return bool(size is not None and digits and size * max(20, int(digits[1] + digits[2])) < 1)

    def arrays(self, answer: str, gold: str) -> bool | None:
        if rows := structure.matrix(gold) or structure.matrix(answer):
            a, g = structure.as_matrix(answer, rows), structure.as_matrix(gold, rows)
            return bool(a and g and _in_order(a, g, lambda x, y: _in_order(x, y, self.match)))
        said, meant = (structure.bracketed(re.sub(r"^[A-Z] ?(?=\()", "", text)) for text in (answer, gold))  # P(1, 2)
        return bool(said and meant and self.bracketed(said, meant)) if said or meant else None

    def bracketed(self, answer: structure.Bracketed, gold: structure.Bracketed) -> bool:
        alike = answer.brackets == gold.brackets or len(gold.parts) > 2
        return alike and _in_order(answer.parts, gold.parts, self.match)

    def ratios(self, answer: str, gold: str) -> bool | None:
        said, meant = split(plain(answer), ":"), split(plain(gold), ":")
        if len(said) == len(meant):  # part by part, since 4:30 is not 2:15
            return _in_order(said, meant, self.match) if len(said) > 1 else None
        a, g = ("/".join(f"({part})" for part in parts) for parts in (said, meant))
        return len(said) + len(meant) == 3 and "/" in (answer + gold).replace(r"\frac", "/") and self.values(a, g)

    def quantities(self, answer: str, gold: str) -> bool:
        """Units must agree where both give one. A unit on one side alone is presentation."""
        g = units.quantity(gold)
        a = units.quantity(answer, eager=_constant(g.amount))
        if a.unit and not g.unit:
            g = units.quantity(gold, eager=True)
        if a.unit and g.unit:
            if a.is_in("degree") and g.is_in("radian"):
                return self.values(f"({a.amount})°", g.amount)
            if a.is_in("radian") and g.is_in("degree"):
                return self.values(a.amount, f"({g.amount})°")
            factor = units.conversion(a.unit, g.unit)
            return factor is not None and self.values(a.amount, g.amount, factor)
        if a.is_in("percent"):
            # 25% answers "what percentage?" with gold 25, but 0.5% is never a probability of 0.5.
            tree = parse(f"|{g.amount}|")
            whole = tree is not None and (arithmetic.value(tree) or 0) >= 1
            return self.values(a.amount, g.amount, Fraction(1, 100)) or (whole and self.values(a.amount, g.amount))
        if g.is_in("percent") and self.values(a.amount, g.amount, Fraction(100)):
            return True
        if a.is_in("degree") and r"\pi" in gold:
            return self.values(f"({a.amount})°", g.amount)
        if g.is_in("degree") and r"\pi" in answer and r"\pi" not in gold:
            return self.values(a.amount, f"({g.amount})°")
        return self.values(a.amount, g.amount)

    def values(self, answer: str, gold: str, factor: Fraction = Fraction(1)) -> bool:
        """Whether factor times the answer is the gold."""
        if factor == 1 and squeeze(answer) == squeeze(gold):
            return True
        a, g = parse(answer), parse(gold)
        if g is None:
            if a is not None and not variables(a) and arithmetic.value(a) is None:
                return False  # a tower: the worker would only run to its deadline
            # Only the gold can call for the worker. A reply that is an unevaluated integral is no answer.
            return self.deep and factor == 1 and symbolic.suits(gold) and symbolic.equal(answer, gold)
        return a is not None and arithmetic.equal(a if factor == 1 else Apply("*", (factor, a)), g)
