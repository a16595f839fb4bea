"""Units, currencies and percentages: taking them off a value, and converting between them."""

import functools
import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from ponder.verify.latex import plain

# dimension: "names=size in the dimension's first unit"
_TABLE = {
    "length": "m,meter,metre=1 cm,centimeter,centimetre=1/100 mm,millimeter,millimetre=1/1000 nm=1e-9"
    " km,kilometer,kilometre=1000 in,inch,inche=0.0254 ft,foot,feet=0.3048 yd,yard=0.9144 mi,mile=1609.344",
    "mass": "g,gram=1 kg,kilogram=1000 mg,milligram=1/1000 lb,pound=453.59237 oz,ounce=28.349523125",
    "time": "s,sec,second=1 ms,millisecond=1/1000 min,minute=60 h,hr,hour=3600 day=86400 week=604800",
    "calendar": "month=1 yr,year=12",
    "volume": "L,l,liter,litre=1 mL,ml,milliliter,millilitre=1/1000 gal,gallon=3.785411784",
    "dollar": "¤,dollar,usd=1 ¢,cent=1/100",
    "euro": "€,euro,eur=1",
    "sterling": "£,gbp=1",
    "yen": "¥,yen,yuan=1",
    "rupee": "₹,rupee=1",
    "degree": "°,deg,degree=1",
    "radian": "rad,radian=1",
    "percent": "%,percent=1",
    "force": "N,newton=1 kN=1000",
    "energy": "J,joule=1 kJ,kilojoule=1000",
    "power": "W,watt=1 kW,kilowatt=1000",
    "voltage": "V,volt=1",
    "frequency": "Hz,hertz=1 kHz=1000",
    "pressure": "Pa,pascal=1 kPa=1000",
    "temperature": "kelvin=1",
    "current": "amp,ampere=1",
    "amount": "mol,mole=1",
    "morning": "am=1",
    "afternoon": "pm=1",
    "": "dozen=12 hundred=100 thousand=1e3 million=1e6 billion,bn=1e9 trillion=1e12 lakh=1e5 crore=1e7"
    " halve=1/2 third=1/3 fourth=1/4 fifth=1/5 tenth=1/10 hundredth=1/100 thousandth=1/1000",
}
_KNOWN = {
    name: (dimension, Fraction(entry.partition("=")[2]))
    for dimension, entries in _TABLE.items()
    for entry in entries.split()
    for name in entry.partition("=")[0].split(",")
}
_SPELT_OUT = {"mph": "mi/h", "kph": "km/h", "per cent": "%", "celsius": "C", "fahrenheit": "F"}
_SCALES = {"k": "thousand", "K": "thousand", "M": "million", "B": "billion"}  # after a price: $5k
_POWERS = {"square": 2, "sq": 2, "cubic": 3}
_FILLERS = {"unit", "st", "nd", "rd", "th", "of", "total"}
# These change or qualify the number, so they cannot be dropped as a unit can.
_NOT_A_UNIT = re.compile(
    r"(?i)\b(?:or|and|not|no|nor|but|if|is|than|least|most|plus|minus|maybe|perhaps|wrong|half|factorial|over"
    r"|one|two|three|four|five|six|seven|eight|nine|ten)\b|^(?:squared|cubed)"
)
_PIECE = re.compile(r"([^\W\d_]+|[°%¤€£¥₹¢])(?: ?\^ ?\{? ?(-?\d) ?\}?)?|/")
_START = re.compile(r"\\text\b|[°%¤€£¥₹¢]|(?<![\\A-Za-z])[^\W\d_]")


class Unit(NamedTuple):
    size: Fraction
    dimensions: frozenset[tuple[str, int]]
    nouns: frozenset[str]  # words that the table lacks: apples


class Quantity(NamedTuple):
    amount: str
    unit: Unit | None = None

    def is_in(self, dimension: str) -> bool:
        return self.unit is not None and self.unit.dimensions == {(dimension, 1)}


def is_unit(word: str) -> bool:
    return _look_up(word) is not None or word in _SPELT_OUT or word in _POWERS


def _look_up(word: str) -> tuple[str, Fraction] | None:
    if word in _KNOWN or len(word) < 3:
        return _KNOWN.get(word)
    return _KNOWN.get(word.lower()) or _KNOWN.get(word.lower().removesuffix("s"))


@functools.lru_cache(maxsize=4096)
def quantity(text: str, eager: bool = False) -> Quantity:
    """Splits off the unit. Only if `eager` are the letters of 5m or 2mg a unit and not variables."""
    if base := re.fullmatch(r"([0-9][0-9A-F.]*) ?_ ?\{? ?(\d+) ?\}?", plain(text)):
        return Quantity(base[1], Unit(Fraction(1), frozenset({(f"base {base[2]}", 1)}), frozenset()))
    currency = ""
    if money := re.fullmatch(r"(-?) ?(?:US ?)?([¤€£¥₹]|USD|EUR) ?(.+)", text):
        text, currency = money[1] + money[3], money[2] + " "
    for start in _START.finditer(text, max(1, len(text) - 80)):
        amount, rest = text[: start.start()], text[start.start() :]
        if _begins_unit(amount, rest, eager) and (read := _read(currency + plain(rest))):
            return _with_unit(amount.strip(), read)
    return _with_unit(text, _read(currency))


def _begins_unit(amount: str, rest: str, eager: bool) -> bool:
    if not re.search(r"(?:[\d})\].]|\\pi) ?$", amount) or amount.count("{") != amount.count("}"):
        return False
    if not (word := re.match(r"[A-Za-z]+", rest)):
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc) ?[\d.]+ ?$", amount) or rest[0] != "°"
    if re.match(r"(?i)(?:st|nd|rd|th|[ap]\.?m)\b", rest):
        return True
    compound = len(word[0]) == 2 or rest.startswith("m/s")
    if amount.endswith(" ") and (len(word[0]) > 2 or (compound and is_unit(word[0]))):
        return True
    return eager and is_unit(word[0])


def _with_unit(amount: str, read: tuple[Fraction, Unit] | None) -> Quantity:
    if read is None:
        return Quantity(amount)
    multiple, unit = read
    amount = amount if multiple == 1 else f"({amount})*({multiple})"
    return Quantity(amount, unit if unit.dimensions or unit.nouns else None)


def _read(text: str) -> tuple[Fraction, Unit] | None:
    """What the phrase multiplies its number by (a million), and its unit. None if it is not a unit."""
    text = re.sub(r"(?i)\b([ap])\.?m\b", lambda m: m[1].lower() + "m", text)
    text = re.sub(f"(?i){'|'.join(_SPELT_OUT)}", lambda m: _SPELT_OUT.get(m[0].lower(), m[0]), text)
    text = re.sub(r"(?<=[¤€£¥₹] )[kKMB]\b|^k$", lambda m: _SCALES[m[0]], text)
    if _NOT_A_UNIT.search(text) or _PIECE.sub("", text).strip(" *.,'(){}"):
        return None
    multiple = size = Fraction(1)
    dimensions: Counter[str] = Counter()
    nouns, sign, power = set(), 1, 1
    text = {"K": "kelvin", "A": "ampere"}.get(text, text)  # too often variables to be in the table
    text = re.sub(r" squared\b", "^2", re.sub(r" cubed\b", "^3", text))
    for word, exponent in _PIECE.findall(text):
        noun = re.sub(r"(?:ie|e|y)?s?$", "", word.lower()) if len(word) > 2 else word
        if word in ("", "per"):
            sign = -1
        elif word in _POWERS:
            power = _POWERS[word]
        elif known := _look_up(word):
            dimension, scale = known
            power *= sign * int(exponent or 1)
            if not dimension:
                multiple *= scale**power
            elif dimensions[dimension] != power or dimension == "length":  # "$5 dollars" says it once
                dimensions[dimension] += power
                size *= scale**power
            power = 1
        elif noun not in _FILLERS:
            nouns.add(noun)
    return multiple, Unit(size, frozenset(dimensions.items()), frozenset(nouns))


def conversion(source: Unit, target: Unit) -> Fraction | None:
    """How many of the target make one of the source. None if they measure different things."""
    money = {("dollar", 1), ("euro", 1), ("sterling", 1)} & source.dimensions & target.dimensions
    if money and 1 in (source.size, target.size) and (len(source.dimensions) == 1) != (len(target.dimensions) == 1):
        return Fraction(1)  # $45 a week, where the question has already said "a week"
    if source.dimensions != target.dimensions or not (source.nouns <= target.nouns or source.nouns > target.nouns):
        return None
    return source.size / target.size
