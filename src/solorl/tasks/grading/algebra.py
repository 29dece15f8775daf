"""Compares symbolic answers. This runs only in the worker process, as it may take any amount of time and memory.

math-verify's parser reads the LaTeX. Its own comparison rounds numbers and accepts unrelated equations, so it is asked
only about what has no numerical value.
"""

import functools
import re
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify

from solorl.tasks.grading.stored import is_rounded, rounds_to

_CONVERSION = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d+)")
_SCIENTIFIC = re.compile(r"(?<![\w.])([\d.]+)[eE](\+?\d{2,}|-\d{2,}|\d)\b")
_DEGREES = re.compile(r"(?<![\d.])([\d.]+) ?\^\\circ")
_LETTER = re.compile(r"(\\[A-Za-z]+|_\{[^{}]*\})|([A-Za-z])(?![_'])")


def equivalent(answer: str, reference: str) -> bool:
    try:
        if is_rounded(reference):
            return rounds_to(Fraction(str(_evaluated(_parse(answer)).evalf(80))), reference)
        return _equivalent(_parse(answer), _parse(reference))
    except MemoryError:
        raise
    except Exception:  # The parser raises plain Exception, and SymPy nearly anything, on text that is not mathematics.
        return False


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    text = _DEGREES.sub(r"(\1*\\pi/180)", _SCIENTIFIC.sub(r"(\1*10^{\2})", text))
    text = _DECIMAL.sub(lambda number: rf"(\frac{{{int(number[1] + number[2])}}}{{{10 ** len(number[2])}}})", text)
    # The parser would take `d x` for a differential.
    text = _LETTER.sub(lambda letter: "d_{0} " if letter[2] == "d" else letter[0], text)
    parsed = latex2sympy(text, normalization_config=None, conversion_config=_CONVERSION)
    return parsed.xreplace({sympy.Symbol("i"): sympy.I, sympy.Symbol("e"): sympy.E})


def _equivalent(answer: Any, reference: Any) -> bool:
    if isinstance(answer, sympy.And) and isinstance(reference, sympy.And):
        return all(
            any(_equivalent(part, other) for other in others.args)
            for parts, others in ((answer, reference), (reference, answer))
            for part in parts.args
        )
    if answer.is_Relational and reference.is_Relational:
        return _same_relation(answer, reference)
    if isinstance(answer, sympy.Expr) and isinstance(reference, sympy.Expr):
        return _same_function(_evaluated(answer), _evaluated(reference))
    return type(answer) is type(reference) and verify(reference, answer, timeout_seconds=None)


def _evaluated(expression: Any) -> Any:
    return expression.doit().replace(
        lambda part: part.is_Pow and part.base.is_negative and part.exp.is_Rational and part.exp.q % 2 == 1,
        lambda root: (-1) ** root.exp.p * (-root.base) ** root.exp,  # In school, odd roots are real.
    )


def _same_relation(answer: Any, reference: Any) -> bool:
    """Two relations are the same if, with all terms on one side, one is a constant multiple of the other."""
    (sign, ours), (expected_sign, theirs) = _one_sided(answer), _one_sided(reference)
    point = _points(ours, theirs)[0]
    scale = ours.xreplace(point) / theirs.xreplace(point)
    if sign != expected_sign or not scale.is_finite or _is_zero(scale):
        return False
    return (sign in ("==", "!=") or bool(scale.evalf() > 0)) and _same_function(ours, scale * theirs)


def _one_sided(relation: Any) -> tuple[str, Any]:
    if relation.rel_op in (">", ">="):
        return relation.rel_op.replace(">", "<"), _evaluated(relation.rhs - relation.lhs)
    return relation.rel_op, _evaluated(relation.lhs - relation.rhs)


def _same_function(answer: Any, reference: Any) -> bool:
    if answer.has(sympy.nan, sympy.zoo):
        return False
    if answer == reference:
        return True
    if answer.is_infinite or reference.is_infinite:
        return False
    if (answer - reference).atoms(sympy.core.function.AppliedUndef):
        return verify(reference, answer, timeout_seconds=None)
    for number, point in enumerate(_points(answer, reference)):
        ours, theirs = answer.xreplace(point), reference.xreplace(point)
        # Beyond the first points, a side that leaves the reals is outside its domain: ln(x^2) is 2 ln(x).
        if number > 1 and not (ours.evalf().is_real and theirs.evalf().is_real):
            continue
        if not _is_zero(ours - theirs):
            return False
    return True


def _points(*expressions: Any) -> list[dict[Any, Any]]:
    """Fixed values for the variables: small, middling and large, then with each one negative in turn."""
    symbols = sorted(set().union(*(expression.free_symbols for expression in expressions)), key=str)
    if not symbols:
        return [{}]
    base = {symbol: sympy.Rational(sympy.prime(40 + 7 * place), 419) for place, symbol in enumerate(symbols)}
    points = [{symbol: scale * value for symbol, value in base.items()} for scale in (1, 2, 7, 311)]
    return points + [points[2] | {symbol: -points[2][symbol]} for symbol in symbols]


def _is_zero(number: Any) -> bool:
    """Rounding noise shrinks as precision grows, and a true difference, however tiny, stays the same."""
    if number.is_Rational:
        return bool(number == 0)
    bits = max((max(abs(part.p), part.q).bit_length() for part in number.atoms(sympy.Rational)), default=0)
    digits = 50 + min(bits, 3000)
    rough, fine = (abs(number.evalf(n, maxn=2 * n)) for n in (digits, 3 * digits))
    return bool(fine.is_finite and (fine.is_zero or rough.is_zero or abs(rough - fine) > fine / 1000))
