"""Computes the exact value of normalized arithmetic, within a fixed amount of work."""

import functools
import math
import re
from decimal import Decimal
from fractions import Fraction

PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(?:\.[0-9]{1,100})?")
"""Most answers are this simple, and skip the rules for the others."""

_MAX_BITS = 40_000
_MAX_TOTAL_BITS = 400_000
_MAX_DEPTH = 40

_TOKEN = re.compile(r"\d*\.\d*\\overline\{\d+\}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\\[a-z]+|\S", re.ASCII)
_LITERAL = re.compile(r"\.?\d|\.\\", re.ASCII)
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


class TooLarge(ArithmeticError):
    """The value is a number that would take too long to write out."""


class _NotRational(Exception):
    pass


@functools.lru_cache(maxsize=1024)
def exact_value(text: str) -> Fraction | None:
    """The value of `text`, or None if it is more than rational arithmetic. Raises `ArithmeticError` if it has none."""
    try:
        return _Parser(text).parse()
    except _NotRational:
        return None


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = ["", *reversed(_TOKEN.findall(text))]
        self.depth = 0
        self.bits = 0

    def parse(self) -> Fraction:
        value = self._sum()
        if self.tokens != [""]:
            raise _NotRational
        return value

    def _take(self, *wanted: str) -> str | None:
        return self.tokens.pop() if self.tokens[-1] in wanted else None

    def _spend(self, value: Fraction) -> Fraction:
        bits = _bits(value)
        self.bits += bits
        if bits > _MAX_BITS or self.bits > _MAX_TOTAL_BITS:
            raise TooLarge
        return value

    def _sum(self) -> Fraction:
        value = self._product()
        while sign := self._take("+", "-"):
            value = self._spend(value + self._product() if sign == "+" else value - self._product())
        return value

    def _product(self) -> Fraction:
        value = self._factor()
        while (sign := self._take("*", "/")) or self.tokens[-1] in ("(", r"\frac", r"\sqrt", r"\binom"):
            value = self._spend(value / self._factor() if sign == "/" else value * self._factor())
        return value

    def _factor(self) -> Fraction:
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            raise TooLarge
        if sign := self._take("+", "-"):
            value = self._factor() if sign == "+" else -self._factor()
        else:
            value = self._atom()
            if self._take("!"):
                value = Fraction(math.factorial(_count(value)))
            if self._take("^"):
                value = _power(value, self._factor())
        self.depth -= 1
        return self._spend(value)

    def _atom(self) -> Fraction:
        if _LITERAL.match(self.tokens[-1]):
            return _literal(self.tokens.pop())
        if self._take(r"\frac"):
            return self._group() / self._group()
        if self._take(r"\binom"):
            return Fraction(math.comb(_count(self._group()), _count(self._group())))
        if self._take(r"\sqrt"):
            degree = self._group() if self.tokens[-1] == "[" else Fraction(2)
            return _power(self._group(), 1 / degree)
        return self._group()

    def _group(self) -> Fraction:
        if opener := self._take(*_CLOSERS):
            value = self._sum()
            if self._take(_CLOSERS[opener]):
                return value
        raise _NotRational


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _literal(text: str) -> Fraction:
    fixed, _, repeating = text.removesuffix("}").partition(r"\overline{")
    if repeating:
        places = len(fixed.partition(".")[2])
        return _literal(f"0{fixed}") + _literal(repeating) / (10**places * (10 ** len(repeating) - 1))
    if len(text.lower().partition("e")[2].lstrip("+-0")) > 4:
        raise TooLarge
    return Fraction(Decimal(text))


def _count(value: Fraction) -> int:
    if value.denominator != 1 or value < 0:
        raise _NotRational
    if value > 3500:
        raise TooLarge
    return value.numerator


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        base = Fraction(_root(base.numerator, exponent.denominator), _root(base.denominator, exponent.denominator))
    if (_bits(base) - 1) * abs(exponent.numerator) > _MAX_BITS:
        raise TooLarge
    return base**exponent.numerator


def _root(number: int, degree: int) -> int:
    if degree > 64 or (number < 0 and degree % 2 == 0) or (degree > 2 and number.bit_length() > 100):
        raise _NotRational
    root = math.isqrt(number) if degree == 2 else round(math.copysign(abs(number) ** (1 / degree), number))
    if root**degree != number:
        raise _NotRational
    return root
