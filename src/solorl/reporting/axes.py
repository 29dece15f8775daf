"""A chart's axis: round ticks, their labels, and the place of a value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    step: float
    start: float
    """The pixel of `low`, as `end` is that of `high`."""
    end: float

    @classmethod
    def around(cls, title: str, values: Iterable[float], start: float, end: float, ticks: int = 5) -> "Axis":
        known = list(values)
        low, high = min(known), max(known)
        if (size := max(-low, high)) < 1e-100:
            low, high = 0, 1
        elif high - low <= 1e-4 * size:  # too narrow for its labels to differ
            low, high = min(low, 0), max(high, 0)
        rough = (high - low) / ticks
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.85)
        return cls(title, step * math.floor(low / step + 1e-9), step * math.ceil(high / step - 1e-9), step, start, end)

    def place(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        first, last = round(self.low / self.step), round(self.high / self.step)
        return [(self.place(index * self.step), self._label(index * self.step)) for index in range(first, last + 1)]

    def _label(self, value: float) -> str:
        for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if value and size <= 2 * self.step < 1e12 and self.high >= 5 * size:
                return f"{value / size:g}{suffix}"
        return f"{value:g}".replace("e-0", "e-")
