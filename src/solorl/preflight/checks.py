"""A preflight check: a measured value against a threshold, and what to change if it fails."""

import math
from dataclasses import dataclass
from typing import Literal

from solorl.records import Record


@dataclass(frozen=True, slots=True)
class Check(Record):
    name: str
    arm: str
    value: float | None
    """None where it was not finite."""
    threshold: str
    status: Literal["pass", "warn", "fail"]
    advice: str
    detail: str = ""


def at_most(name: str, value: float, limit: float, advice: str, detail: str = "") -> Check:
    return _check(name, value, f"<= {limit:g}", value <= limit, advice, detail)


def at_least(name: str, value: float, limit: float, advice: str, detail: str = "") -> Check:
    return _check(name, value, f">= {limit:g}", value >= limit, advice, detail)


def _check(name: str, value: float, threshold: str, passed: bool, advice: str, detail: str) -> Check:
    number = float(value) if math.isfinite(value) else None
    return Check(name, "", number, threshold, "pass" if passed else "fail", "" if passed else advice, detail)
