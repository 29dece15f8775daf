"""Safetensors files as spans of bytes. A worker's rows of a tensor are one span, so no worker needs a whole file."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from solorl.backends.ray.files import PIECE_BYTES, Span
from solorl.backends.ray.fsdp.loading import as_sharded, own_rows

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_SMALLEST_BATCH = 1 << 20


class Stored(NamedTuple):
    """A tensor's place in a file. `like` has its shape and type, and no values."""

    file: str
    start: int
    like: Tensor


class Part(NamedTuple):
    span: Span
    data: Tensor
    """The span's bytes in this worker's memory."""
    cost: int
    """The most bytes that any worker has in this part."""

    def read(self) -> bytes:
        return self.data.cpu().numpy().tobytes()

    def fill(self, data: bytes) -> None:
        self.data.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def read_header(file: str, header: bytes) -> dict[str, Stored]:
    entries: dict[str, Any] = json.loads(header[8:])
    return {
        name: Stored(
            file,
            len(header) + entry["data_offsets"][0],
            torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta"),
        )
        for name, entry in entries.items()
        if name != "__metadata__"
    }


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    """The widest types come first, so that every tensor is aligned."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: (-pair[1].itemsize, pair[0])):
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Transfer:
    """Cuts tensors into parts, and parts into batches. Every worker gets equally many of both, so they stay in step."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.limit = mesh, max(_SMALLEST_BATCH, PIECE_BYTES // mesh.size())

    def outgoing(self, file: str, likes: Mapping[str, Tensor], values: Iterable[tuple[str, Tensor]]) -> Iterator[Part]:
        """This worker's share of a file. Each of `values` is sharded, or the same on all workers."""
        header = _header(likes)
        places, raw = read_header(file, header), torch.frombuffer(bytearray(header), dtype=torch.uint8)
        yield from self._rows(Stored(file, 0, raw), own_rows(raw, self.mesh))
        for name, value in values:
            if isinstance(value, DTensor) and value.dim():
                yield from self._rows(places[name], value.redistribute(self.mesh, [Shard(0)]).to_local().contiguous())
            else:
                flat = (value.full_tensor() if isinstance(value, DTensor) else value).flatten().contiguous()
                yield from self._rows(places[name]._replace(like=flat), own_rows(flat, self.mesh))

    def empty(self, like: Tensor) -> DTensor:
        return as_sharded(torch.empty_like(own_rows(like, self.mesh), device=self.mesh.device_type), like, self.mesh)

    def incoming(self, stored: Stored, target: Tensor) -> Iterator[Part]:
        """The parts to be filled. `target` is contiguous, and of the stored shape and type."""
        if isinstance(target, DTensor):
            return self._rows(stored, target.to_local())
        return self._cut(stored.file, stored.start, target, target.nbytes)

    def batches(self, parts: Iterable[Part | None]) -> Iterator[list[Part]]:
        """None ends a batch at once, for a caller that needs all parts before it to have arrived."""
        batch, size = [], 0
        for part in parts:
            if part:
                batch.append(part)
                size += part.cost
            if not part or size >= self.limit:
                yield batch
                batch, size = [], 0
        yield batch

    def _rows(self, stored: Stored, rows: Tensor) -> Iterator[Part]:
        most = stored.like[: -(-len(stored.like) // self.mesh.size())].nbytes
        return self._cut(stored.file, stored.start + most * self.mesh.get_rank(), rows, most)

    def _cut(self, file: str, start: int, tensor: Tensor, most: int) -> Iterator[Part]:
        raw = tensor.detach().view(-1).view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)
        for offset in range(0, most, self.limit):
            data = raw[offset : offset + self.limit]
            yield Part(Span(file, start + offset, len(data)), data, min(self.limit, most - offset))
