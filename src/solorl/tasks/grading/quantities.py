"""Separates a value from its unit and from the words around it."""

import itertools
import re
from typing import NamedTuple

QUALIFIER = re.compile(
    r"\b(?:not|no|never|n?or|either|neither|than|least|most|between|over|under|above|below|except"
    r"|up to|one of|any of|maybe|perhaps|plus|minus|negative|squared|cubed|factorial|half|halves|thirds?"
    r"|quarters? of|twice|double|root|hundreds|wrong|incorrect)\b|n't\b",
    re.IGNORECASE,
)
"""Words that change a value, and so cannot be dropped as a unit is."""

_UNITS = {
    spelling: spellings.split()[0]
    for spellings in [
        "mm millimeter millimetre",
        "cm centimeter centimetre",
        "m meter metre",
        "km kilometer kilometre",
        "in inch inche",
        "ft foot feet",
        "yd yard",
        "mi mile",
        "mg milligram",
        "g gram",
        "kg kilogram",
        "lb pound",
        "oz ounce",
        "ml milliliter millilitre",
        "l liter litre",
        "ms millisecond",
        "s sec second",
        "min minute",
        "h hr hour",
        "day",
        "week",
        "month",
        "yr year",
        "degree deg circ",
        "radian rad",
        "dollar usd",
        "cent",
        "am",
        "pm",
        "%",
    ]
    for spelling in spellings.split()
}
_ABBREVIATIONS = {"sq", "cu", "st", "nd", "rd", "th", "hz", "pa", "kw", "kj", "mph", "kph", "N", "J", "W", "V", "K"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905

_LEAD = re.compile(r"(?:(?:[A-Za-z][A-Za-z']+|I(?= [a-z]{2}))[.,:]? )+(?=[-+(.]?[\d\\])")
_UNIT = re.compile(r"(?:%|\^\\circ|\^\{ ?(?:st|nd|rd|th) ?\}|\(?[^\W\d_])(?:[^\W\d_]|[ ./'()%-]|\^\{-?[123]\})*")
_VALUE_END = re.compile(r"(?:[\d)}]|\\pi) ?(?=[%^]|[^\W\d_]|\([A-Za-z]{2})")
_IN_BASE = re.compile(r"([0-9][0-9A-F]*)_\{(\d+)\}")


class Quantity(NamedTuple):
    value: str
    unit: str | None = None
    """The short name of a unit that is known here. Other units, such as "marbles", are dropped."""


def read_quantity(text: str) -> Quantity:
    """Read normalized text such as "about 36 cm^{2}". What is not plainly a unit stays in the value."""
    if text.lower() in _SMALL_NUMBERS:
        return Quantity(str(_SMALL_NUMBERS.index(text.lower())))
    if based := _IN_BASE.fullmatch(text):
        return Quantity(based[1], f"base {based[2]}")
    if (lead := _LEAD.match(text)) and not QUALIFIER.search(lead[0]) and _is_word(_words(lead[0])[-1]):
        text = text[lead.end() :]
    for end in itertools.islice(_VALUE_END.finditer(text), 50):
        value, unit = text[: end.end()], text[end.end() :]
        if _UNIT.fullmatch(unit) and _is_unit(value, unit):
            return _with_unit(value.strip(), _words(unit))
    return Quantity(text)


def _words(unit: str) -> list[str]:
    return re.findall(r"%|[^\W\d_]+", re.sub(r"(?i)\b([ap])\. ?m\b", r"\1m", unit))


def _short_name(word: str) -> str | None:
    return _UNITS.get(word.lower()) or _UNITS.get(word.lower().removesuffix("s"))


def _is_unit(value: str, unit: str) -> bool:
    word, spaced = _words(unit.replace("-", ""))[0], value.endswith(" ")
    if QUALIFIER.search(re.sub(r"\b(?:did|do|does|will|can) ?n[o']t\b|\bleft over\b", "", unit)) or unit.count(
        "("
    ) != unit.count(")"):
        return False
    if unit[0] in "%^":
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value)
    known = _short_name(word) is not None or word in _ABBREVIATIONS or word.lower() in _ABBREVIATIONS
    if len(word) == 1 and word.isascii():
        # `5 m` is a length, but `5m` and `x + 5 m` are algebra.
        return known and spaced and not re.search(r"(?<![\\a-z])[a-z]", value)
    return known or (spaced and _is_word(word)) or word >= "\u0400"  # The scripts past Greek name no variables.


def _is_word(word: str) -> bool:
    """As against a product of variables, such as `xy` or `abc`."""
    return re.fullmatch(r"(?i)(?!abcd?$)(?=.*[aeiou]).{3,}|.{5,}|is|be|of|to|so|rs", word) is not None


def _with_unit(value: str, words: list[str]) -> Quantity:
    while words and (scale := _SCALES.get(words[0].lower())):
        value, words = f"({value.replace(',', '')})*{scale}", words[1:]
    return Quantity(value, next(filter(None, map(_short_name, words[:2])), None))
