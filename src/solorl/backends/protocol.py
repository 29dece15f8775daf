"""What a backend is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from solorl.records import Datum, Decoding, Loss, Request, Sample

__all__ = ["Decoding", "Learner", "Request", "Sample", "Sampler", "Status", "Update", "UpdateResult"]

Status = Literal["success", "errored", "interrupted"]


@dataclass(frozen=True, slots=True)
class Update:
    """One optimizer step on the sum of `loss` over the datums' tokens."""

    datums: Sequence[Datum]
    loss: Loss
    temperature: float
    lr: float
    sampled_with: Decoding | None = None
    """Never set. It stays for backends that read it."""
    token_budgets: tuple[int, ...] = ()
    """In a replay, those that the live update's result had."""


@dataclass(frozen=True, slots=True)
class UpdateResult:
    loss: float
    gradient_norm: float | None
    """Before clipping; None where the backend does not report it."""
    logprobs: Sequence[Sequence[float] | None]
    """The learner's, before the step, for each datum; None for one that zero advantages kept out."""
    finite: bool = True
    """False if the loss or the gradient was not finite. Weights and optimizer state are then unchanged."""
    token_budgets: tuple[int, ...] = ()
    """Each worker's tokens in a pass, where rounding depends on them."""
    policy_kl: float | None = None
    """How far the step moved the policy. The session fills it in, where a batch asks for it."""


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]: ...

    def logprobs(self, datums: Sequence[Datum], temperature: float, initial: bool = False) -> list[list[float]]:
        """The learner's log-probabilities of each datum's sampled ids; with `initial`, the starting model's."""


class Learner(Sampler, Protocol):
    """A model with its optimizer.

    Any call may raise `BackendBusy`, but only if it had no effect, or `ModelLost`, after which the learner is
    closed and a new one is opened, restored and replayed.
    """

    def update(self, update: Update) -> UpdateResult:
        """Backward pass and optimizer step. Where every advantage is zero, nothing changes."""

    def save(self, folder: Path) -> None:
        """Fill an empty folder with the weights and optimizer state, or with the names under which they are kept."""

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Fill an empty folder with the weights for use without solorl."""

    def describe(self) -> dict[str, Any]:
        """JSON for the manifest: at least `path` (how it computes) and `optimizer` (`reported` or `declared`)."""

    def close(self, status: Status) -> None: ...
