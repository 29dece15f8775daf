"""Problems held compactly in memory."""

import hashlib
import json
import marshal
import operator
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import zstandard

from solorl.records import Message, Problem
from solorl.tasks.files.reading import listed

BLOCK = 32
"""Problems compressed together: more would compress better, and make a random look-up slower."""
_LARGE = 1 << 20
"""Bytes from which a problem is also compressed alone, so that a block of such never stands unpacked."""
Fields = tuple[str, str | tuple[Message, ...], str | None, dict[str, Any]]
"""A `Problem`'s fields in order."""


def prompt_key(prompt: str | tuple[Message, ...]) -> int:
    """A hash that ignores spacing, and is the same for a text and for one user message with that text."""
    if not isinstance(prompt, str):
        prompt = " \0 ".join(m["content"] if m["role"] == "user" else f"{m['role']}\0 {m['content']}" for m in prompt)
    text = prompt.replace("\n", " ").replace("  ", " ").strip()
    if "  " in text or not text.isprintable():  # The lines above are a short cut to this for most prompts.
        text = " ".join(text.split())
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


class ProblemSet(Sequence[Problem]):
    """Problems in reading order, in compressed blocks. `load_problems` fills it."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        """Anything doubtful: duplicates, skipped rows and guesses."""
        self.skipped = 0
        self.layouts: dict[str, str] = {}
        """For each file, the columns that were chosen, in words."""
        self.adaptations: set[str] = set()
        """The `ADAPTATIONS` that apply to some row."""
        self.unseen: dict[str, str] = {}
        """A note for each column whose text is not in the prompt."""
        self.digest = ""
        """A hash of all that reaches training, whatever the files' names and formats."""
        self._blocks: list[bytes] = []
        self._pending: list[bytes] = []
        self._hash = hashlib.sha256()
        self._unpacked: tuple[int, list[bytes]] = (-1, [])
        self._keys = array("Q")
        self._references = array("I")
        self._rows = array("q")
        self._starts: list[int] = []
        self._origins: list[str] = []
        self._id_counts: dict[str, int] = {}

    @property
    def keys(self) -> np.ndarray:
        """The `prompt_key` of each problem."""
        return np.frombuffer(memoryview(self._keys).toreadonly(), np.uint64)

    def where(self, index: int) -> str:
        """The file and row that a problem came from."""
        index = range(len(self))[index]
        return f"{self._origins[bisect_right(self._starts, index) - 1]}, row {self._rows[index]}"

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        block, offset = divmod(range(len(self))[operator.index(index)], BLOCK)
        unpacked = self._unpacked
        if unpacked[0] != block:
            unpacked = self._unpacked = (block, _unpack(self._blocks[block]))
        return _problem(unpacked[1][offset])

    def __iter__(self) -> Iterator[Problem]:
        for block in self._blocks:
            yield from map(_problem, _unpack(block))

    def add(self, fields: Fields, origin: str, row: int) -> None:
        """Append a problem. An empty id is derived from the prompt, and a repeated one gets a suffix."""
        name, prompt, reference, columns = fields
        key = prompt_key(prompt)
        if not self._origins or self._origins[-1] != origin:
            self._origins.append(origin)
            self._starts.append(len(self))
        fields = self._unique(name or key.to_bytes(8).hex()), prompt, reference, columns
        self._hash.update(b"\1" + _content(fields))
        # marshal is several times faster than JSON, and reads back only what this process wrote.
        stored = marshal.dumps(fields)
        self._pending.append(stored if len(stored) < _LARGE else marshal.dumps(zstandard.compress(stored, 1)))
        self._keys.append(key)
        self._references.append(zlib.crc32((reference or "").encode()))
        self._rows.append(row)
        if len(self._pending) == BLOCK:
            self._pack()

    def finish(self, *, named_ids: bool) -> None:
        """Store the last problems and report the duplicates. Nothing may be added afterwards."""
        if self._pending:
            self._pack()
        if named_ids and (repeated := [name for name, count in self._id_counts.items() if count > 1]):
            self.notes.append(f"Repeats of the ids {listed(repeated, 3)} end in #2, #3 and so on.")
        self._id_counts = {}
        del self._hash  # It cannot be copied to another process.
        self._note_duplicates()

    def _unique(self, name: str) -> str:
        counts, unique = self._id_counts, name
        while unique in counts:
            counts[name] += 1
            unique = f"{name}#{counts[name]}"
        counts[unique] = 1
        return unique

    def _pack(self) -> None:
        self.digest = self._hash.hexdigest()[:16]
        self._hash = hashlib.sha256(self.digest.encode())
        packed = zstandard.compress(marshal.dumps(self._pending), 1)
        self._blocks.append(bytes(memoryview(packed)))  # The compressor's own buffer keeps its worst-case size.
        self._pending.clear()

    def _note_duplicates(self) -> None:
        _, firsts, groups = np.unique(self.keys, return_index=True, return_inverse=True)
        first = firsts[groups]
        references = np.asarray(self._references)
        for flagged, what in (
            (first != np.arange(len(self)), "Duplicates of an earlier prompt, all kept"),
            (references != references[first], "Duplicates with another answer"),
        ):
            if flagged.any():
                index = int(flagged.argmax())
                example = f"{self.where(index)} repeats {self.where(int(first[index]))}"
                self.notes.append(f"{what}: {int(flagged.sum()):,}. For example, {example}.")


def _problem(stored: bytes) -> Problem:
    fields = marshal.loads(stored)
    return Problem(*(marshal.loads(zstandard.decompress(fields)) if isinstance(fields, bytes) else fields))


def _unpack(block: bytes) -> list[bytes]:
    return marshal.loads(zstandard.decompress(block))


def _content(fields: Fields) -> bytes:
    """A problem for hashing. 18 and "18" are alike here, as are null and "", because CSV cannot tell them apart."""
    name, prompt, reference, columns = fields
    parts = [name, prompt if isinstance(prompt, str) else _as_text(prompt), reference or ""]
    for key in sorted(columns):
        if (value := columns[key]) not in (None, ""):
            parts += key, value if isinstance(value, str) else _as_text(value)
    return "\0".join(parts).encode(errors="surrogatepass")


_as_text = json.JSONEncoder(sort_keys=True, check_circular=False).encode
