"""Decides whether two answers are equal, and hands to `algebra` only what arithmetic and spelling cannot settle."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from solorl.tasks.grading.arithmetic import PLAIN_NUMBER, TooLarge, exact_value
from solorl.tasks.grading.choices import Labelled, read_labelled
from solorl.tasks.grading.notation import normalize
from solorl.tasks.grading.quantities import read_quantity
from solorl.tasks.grading.real_sets import SET_SIGN, read_real_set
from solorl.tasks.grading.stored import is_rounded, rounds_to, signed
from solorl.tasks.grading.structure import (
    Collection,
    read_collection,
    read_inequality,
    split,
    unwrapped,
    without_thousands,
)

_MAX_DEPTH = 8
_MAX_MEMBERS = 100
_MAX_STEPS = 8

_NAME = re.compile(
    r"(?:[A-Za-z]|\\[a-z]+)(?:_\{\w+\})?'?(?: ?\([a-z\d, ]+\))?|[A-Za-z ]{2,}|\([a-z](?:, ?[a-z])+\)"
    r"|[A-Z]\^\{(?:-1|T)\}|"
)
_SET_NAME = re.compile(r"^(?:[A-Z](?:_\{\w+\})?|[A-Za-z ]{4,20}) ?[=:] ?")
_RELATION = re.compile(r"[<>=]|\\(?:le|ge|ne)(?![a-z])")
_NOT_ALGEBRA = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{4}|[\d.] [\d.]|[:%?#&@;]|[^ -~]|^$|^[A-Z]+$")
_WORD = re.compile(r"[a-z]*[eiou][a-z]+|[a-z]+[eiou]|(?=.*a)[a-z]{3}", re.IGNORECASE)
_LETTER = re.compile(r"(?i:option |choice )?\(? ?([A-Z]) ?\)?")
_LETTERS = re.compile(r"[A-J](?:(?:,? ?(?:and |or )?)[A-J]){1,9}")
_UNKNOWN = re.compile(r"(?<![\\A-Za-z])(?![ei]\b)[A-Za-z]|\\(?:alpha|beta|gamma|theta|phi|lambda|mu|omega)")
_MULTIPLE = re.compile(r"-?[\d.]+ ?\*? ?[A-Za-z]")


@dataclass(frozen=True, slots=True)
class Comparison:
    algebra: Callable[[str, str], bool]
    """Compares two expressions, equations or inequalities."""

    def equal(self, answer: str, reference: str) -> bool:
        if PLAIN_NUMBER.fullmatch(answer) and PLAIN_NUMBER.fullmatch(reference):
            return Decimal(answer) == Decimal(reference) or _is_rounding_of(Fraction(answer), reference)
        if (debit := signed(reference)) != reference:
            # `(1,200)` may also be a pair, and nobody answers -1200 where a pair is asked for.
            if "," in reference and reference[0] == "(" and self._same(normalize(answer), normalize(reference), 0):
                return True
            answer, reference = signed(answer), debit
        answer, reference = normalize(answer), normalize(reference)
        ours, theirs = read_labelled(answer), read_labelled(reference)
        if (verdict := _same_options(answer, reference, ours, theirs)) is not None:
            return verdict
        answer, reference = ours.value if ours else answer, theirs.value if theirs else reference
        return self._same(without_thousands(answer), without_thousands(reference), 0)

    def _same(self, answer: str, reference: str, depth: int) -> bool:
        written = answer, reference
        answer, reference = map(unwrapped, written)
        if not answer or depth > _MAX_DEPTH:
            return False
        if _spelling(answer) == _spelling(reference):
            return True
        if depth == 0 and SET_SIGN.search(f"{answer} {reference}") and self._same_real_set(*written):
            return True
        if (values := self._without_names(answer, reference, depth)) != (answer, reference):
            return values is not None and self._same(*values, depth + 1)
        ours, theirs = read_collection(answer), read_collection(reference)
        if ours or theirs:
            ours, theirs = ours or _lone(answer, theirs), theirs or _lone(reference, ours)
            return self._same_members(ours, theirs, depth + 1)
        return self._same_quantity(answer, reference)

    def _same_real_set(self, answer: str, reference: str) -> bool:
        ours, theirs = (read_real_set(_SET_NAME.sub("", text)) for text in (answer, reference))
        if not ours or not theirs or ours.inside != theirs.inside:
            return False
        if ours.variable and theirs.variable and ours.variable != theirs.variable:
            return False
        return all(self._same(*pair, 1) for pair in zip(ours.boundaries, theirs.boundaries, strict=True))

    def _without_names(self, answer: str, reference: str, depth: int) -> tuple[str, str] | None:
        """Reduce `x = 3 + 4 = 7` to 7. None if the two name different things, or the answer's steps are false."""
        (name, steps), (expected_name, expected) = _named(answer), _named(reference)
        if len(expected) > 1 and not any(map(_has_unknown, expected)):
            expected = expected[-1:]
        if len(expected) > 1 or (
            expected_name and "=" in answer and _is_curve(expected[0]) and len(steps) + bool(name) == 2
        ):
            return answer, reference
        if name and expected_name and name.lower() != expected_name.lower():
            return None
        if len(steps) > 1:
            earlier = (step for step in dict.fromkeys(steps[:-1]) if not step.isalpha())
            if len(steps) > _MAX_STEPS or not all(self._same(step, expected[0], depth + 1) for step in earlier):
                return None
        return steps[-1], expected[0]

    def _same_members(self, ours: Collection, theirs: Collection, depth: int) -> bool:
        if max(len(ours.members), len(theirs.members)) > _MAX_MEMBERS:
            return False
        kinds = {ours.kind, theirs.kind}
        if ours.ordered or theirs.ordered:
            return (
                (len(kinds) == 1 or kinds == {"()", "list"})
                and len(ours.members) == len(theirs.members)
                and all(self._same(*pair, depth) for pair in zip(ours.members, theirs.members, strict=True))
            )
        if len(theirs.members) == 1 and ours.members:
            # One value said twice, as in "0.5 or 1/2", is not a second guess.
            return all(self._same(member, theirs.members[0], depth) for member in dict.fromkeys(ours.members))
        if len(ours.members) == 1 and len(set(theirs.members)) > 1:
            return all(self._same(ours.members[0], member, depth) for member in theirs.members)
        if len(ours.members) != len(theirs.members):
            return False
        unmatched = list(theirs.members)
        for member in ours.members:
            match = next((other for other in unmatched if self._same(member, other, depth)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_quantity(self, answer: str, reference: str) -> bool:
        (value, unit), (expected, expected_unit) = read_quantity(answer), read_quantity(reference)
        if unit and expected_unit and unit != expected_unit:
            return False
        if expected != reference and reference[0].isalpha() and answer[0].isalpha() and value != answer:
            # "Apollo 11" is not "Gemini 11".
            return False
        if self._same_value(value, expected):
            return True
        if unit == "%" and not expected_unit:
            return self._same_value(f"({value})/100", expected)
        return expected_unit == "%" and not unit and self._same_value(value, f"({expected})/100")

    def _same_value(self, answer: str, reference: str) -> bool:
        if _spelling(answer) == _spelling(reference):
            return True
        if _NOT_ALGEBRA.search(answer) or _NOT_ALGEBRA.search(reference):
            return _words(answer) == _words(reference)
        if (_WORD.fullmatch(answer) or _WORD.fullmatch(reference)) and (answer + reference).isalnum():
            return False
        values, too_large = [], 0
        for text in (answer, reference):
            try:
                values.append(exact_value(text))
            except TooLarge:
                too_large += 1
            except ArithmeticError:
                return False
        if too_large == 1:
            return False
        if not too_large and values[0] is not None and values[1] is not None:
            return values[0] == values[1] or _is_rounding_of(values[0], reference)
        return bool(_RELATION.search(answer)) == bool(_RELATION.search(reference)) and self.algebra(answer, reference)


def _same_options(answer: str, reference: str, ours: Labelled | None, theirs: Labelled | None) -> bool | None:
    """Whether both pick the same options of a multiple-choice question. None if letters do not settle it."""
    if ours and theirs and ours.letter != theirs.letter:
        return False
    if theirs and (letter := _LETTER.fullmatch(answer.upper())) and letter[1] == theirs.letter:
        return True
    if ours and not theirs and (letter := _LETTER.fullmatch(reference)):
        return ours.letter == letter[1] and not re.search(r"\bor\b", ours.value)
    if _LETTERS.fullmatch(answer) and _LETTERS.fullmatch(reference) and "or" not in reference:
        # `CA` may be an order, so only a list's letters may change places.
        return "or" not in answer and (re.findall("[A-J]", answer) == re.findall("[A-J]", reference) or None)
    return None


def _is_rounding_of(value: Fraction, reference: str) -> bool:
    return is_rounded(reference) and rounds_to(value, reference)


def _spelling(text: str) -> str:
    """Spaces matter only between digits, and letter case only in words."""
    text = re.sub(r"(?<![\d.]) | (?![\d.])", "", text)
    return text.lower() if text.isalpha() else text


def _words(text: str) -> str:
    return re.sub(r"^the |^0(?=\d:)|[.!]$", "", text.casefold())


def _named(text: str) -> tuple[str, list[str]]:
    """The name that `text` gives a value, if any, and the forms of that value."""
    if len(split(text, r"[,;]|\b(?:and|or)\b")) > 1:
        return "", [text]
    parts = split(text, r"=|\\approx|\\in(?![a-z])")
    name = ""
    if len(parts) > 1 and _NAME.fullmatch(parts[0]) and parts[0] != r"\pi":
        name, parts = parts[0].replace(" ", ""), parts[2:]
    # `p + q = 41 + 18 = 59` works out what was asked for, where `p + q = 59` and `2x = 4 + 6 = 10` are equations.
    while len(parts) > 3 and parts[1] == "=" and _is_expression(parts[0]) and not _has_unknown(parts[-3]):
        name, parts = name or parts[0].replace(" ", ""), parts[2:]
    if r"\approx" in parts[1::2]:
        parts = parts[: parts.index(r"\approx")]
    return name, parts[::2]


def _has_unknown(text: str) -> bool:
    return _UNKNOWN.search(read_quantity(text).value) is not None


def _is_expression(text: str) -> bool:
    return _has_unknown(text) and not _MULTIPLE.fullmatch(text) and not _RELATION.search(text)


def _is_curve(value: str) -> bool:
    """Whether a named value holds a variable, so that `y = 2x` may be written `2x - y = 0`."""
    return (
        "," not in value
        and re.search(r"(?<![\\A-Za-z])[a-df-hj-z](?![A-Za-z])", read_quantity(value).value) is not None
    )


def _lone(text: str, other: Collection | None) -> Collection:
    """A single value as a collection, to be compared with `other`."""
    inequality = read_inequality(text) if other and other.ordered else None
    return (inequality and read_collection(inequality.interval)) or Collection("list", [text])
