"""A model's operations start in the order of their numbers and once each, however they arrive."""

import time
from collections.abc import Callable


class Order:
    def __init__(self) -> None:
        self.next = 0
        self.held: dict[int, Callable[[], None]] = {}
        self.stalled_since: float | None = None

    def seen(self, number: int) -> bool:
        return number < self.next or number in self.held

    def add(self, number: int, start: Callable[[], None]) -> None:
        """Add a number that was not seen, and start all whose turn has come."""
        self.held[number] = start
        while self.next in self.held:
            self.next += 1
            self.held.pop(self.next - 1)()
        self.stalled_since = time.monotonic() if self.held else None
