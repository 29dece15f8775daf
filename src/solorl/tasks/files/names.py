"""Finds columns by name, however it is spelled."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

Column = tuple[str, ...]
"""A column's name, then the keys that lead into its value."""

_IGNORED = re.compile(r"[\s_\-:*\ufeff\u200b]")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """One spelling for `Final Answer`, `finalAnswer` and `final_answer`."""
    return _IGNORED.sub("", unicodedata.normalize("NFKC", name).casefold())


class Names:
    """The names of a row's columns."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._by_fold: dict[str, list[str]] = {}
        for name in self._names:
            self._by_fold.setdefault(fold(name), []).append(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def spelling(self, wanted: str) -> list[str]:
        """The names that spell `wanted`, the exact spelling first."""
        return sorted(self._by_fold.get(fold(wanted), ()), key=lambda name: name != wanted)

    def first(self, *wanted: str) -> str | None:
        return next((name for each in wanted for name in self.spelling(each)), None)

    def find(self, wanted: str) -> Column | None:
        root, *keys = wanted.split(".")
        if found := self.spelling(wanted):
            return (found[0],)
        return (found[0], *keys) if keys and (found := self.spelling(root)) else None
