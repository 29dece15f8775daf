"""Sums gradients across a group with torch.distributed: Gloo on CPUs, NCCL on GPUs."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from solorl.errors import ModelLost

_BUCKET_VALUES = 1 << 24


class Collective:
    def __init__(self, rank: int, size: int, ip: str, deadline: float) -> None:
        self.rank, self.size, self.ip, self.timeout = rank, size, ip, timedelta(seconds=deadline)
        self._store: dist.TCPStore | None = None

    def host(self) -> tuple[str, int]:
        """Open the place where the group meets, on this node's address alone, where torch would listen on all."""
        listener = socket.create_server((self.ip, 0), family=socket.AF_INET6 if ":" in self.ip else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self.ip, port, self.size, True, self.timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return self.ip, port

    def join(self, ip: str, port: int, gpus: bool) -> None:
        # Gloo would use the address of the host's name, which on many systems is a loopback that no peer can reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == self.ip for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        with self._with_peers():
            store = self._store or dist.TCPStore(ip, port, self.size, False, self.timeout)
            dist.init_process_group(
                "nccl" if gpus else "gloo", store=store, rank=self.rank, world_size=self.size, timeout=self.timeout
            )

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """Every worker gives the same weights in the same order. One that has no gradient for a weight adds zeros."""
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        for bucket in _buckets([weight.grad for weight in weights if weight.grad is not None]):
            flat = torch.cat([gradient.reshape(-1).float() for gradient in bucket])
            with self._with_peers():
                dist.all_reduce(flat)
            for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(total.view(gradient.shape))

    @contextmanager
    def _with_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self._cut_off(error) from None

    def lost(self, error: Exception) -> ModelLost | None:
        """FSDP talks to the others from inside the model. Gloo's errors there have no type of their own."""
        by_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
        return self._cut_off(error) if by_gloo or isinstance(error, dist.DistError) else None

    def _cut_off(self, error: Exception) -> ModelLost:
        reason = str(error).strip().partition("\n")[0][:200]
        return ModelLost(f"worker {self.rank} cannot reach the others ({reason}).")


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Large enough that latency does not count, and small enough that a whole model's gradient is never copied."""
    bucket, values = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        values += tensor.numel()
        if values >= _BUCKET_VALUES or tensor is tensors[-1]:
            yield bucket
            bucket, values = [], 0
