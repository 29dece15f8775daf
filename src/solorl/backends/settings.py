"""The [optimizer] table of a recipe, and what the [backend] tables of all backends share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from solorl import plugins
from solorl.backends.protocol import Decoding, Learner
from solorl.models.settings import ModelSettings
from solorl.settings import Settings


class OptimizerSettings(Settings):
    type: str = "adamw"
    """`adamw`, `muon`, or a `torch.optim.Optimizer` class as `module:Name`, which gets the weights and `lr`."""
    lr: float | Literal["auto"] = 4e-5
    """The peak learning rate, or `auto`, which sets it by how far updates move the policy. Unset, AdamW's is `auto`."""
    betas: tuple[float, float] = (0.9, 0.95)
    """Adam's decay rates. The first is 0.3 where the defaults choose `sampling.target_entropy` too."""
    eps: float = Field(1e-8, gt=0)
    """Adam's epsilon."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decoupled decay."""
    max_gradient_norm: float = Field(0.0, ge=0)
    """The gradient is scaled down to this norm; 0 leaves it. It is 1 where AdamW's `lr` is left open too."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises to `lr`."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """In place of `warmup_steps`: their share of all steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the rate falls toward 0 after the warm-up."""
    decay_steps: int | None = Field(None, ge=1)
    """The last step of the decay; by default `steps`."""
    evidence: int | None = Field(None, ge=1)
    """A step with fewer rollouts of negative advantage takes that share of the rate. The defaults choose 6."""
    target_kl: float | None = Field(None, gt=0)
    """For `auto`: the KL divergence that an update should cause in a reply. The defaults choose 1."""

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        plugins.check_type(name, ["adamw", "muon"])
        return name

    @field_validator("lr", mode="wrap")
    @classmethod
    def _a_rate(cls, value: Any, parse: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            if not isinstance(value, bool) and ((rate := parse(value)) == "auto" or rate >= 0):
                return rate
        raise PydanticCustomError("rate", 'Give a number of 0 or more, or "auto"')

    @field_validator("betas")
    @classmethod
    def _below_one(cls, betas: tuple[float, float]) -> tuple[float, float]:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError("give two numbers from 0 to below 1")
        return betas

    @property
    def nominal_lr(self) -> float:
        """For an optimizer's constructor. Each update brings its own rate."""
        return 1e-4 if self.lr == "auto" else self.lr


@dataclass(frozen=True)
class Blueprint:
    """What a backend needs to open a learner."""

    model: ModelSettings
    optimizer: OptimizerSettings
    seed: int
    weights: str | None = None
    """Exported weights to evaluate, or to start training from, in place of the model's own."""
    longest: int = 0
    """The tokens of the longest prompt and reply, where that is known."""
    trains: bool = True
    """False if it is only evaluated."""


class BackendSettings(Settings):
    """Backend keys say where and how fast a run goes. They change nothing but rounding, so a resume may have others."""

    checkpoints: ClassVar[str] = "local"
    """The kind of checkpoint that it writes. A run can move between backends of one kind."""
    remote: ClassVar[bool] = False
    """Whether calls leave this process, and so can hang and need a deadline."""
    seeded: ClassVar[bool] = True
    """Whether the seed alone gives the starting weights. If not, a run saves them before its first step."""

    type: Any
    deadline_seconds: float = Field(300.0, gt=0)
    """A remote call that takes longer counts as a lost model."""
    busy_waits: tuple[float, ...] = (60.0, 120.0, 240.0)
    """Seconds to wait before each new try when the backend is busy."""

    def open(self, blueprint: Blueprint) -> Learner:
        raise NotImplementedError

    def check(self, blueprint: Blueprint, decoding: Decoding) -> None:
        """Raise `InputError`, naming the nearest thing that works, if this backend cannot do what the run needs."""

    def held(self) -> AbstractContextManager[None]:
        """Keep what is slow to start up from one learner to the next, for the length of the block."""
        return nullcontext()

    def side_by_side(self, runs: int) -> int:
        """How many of an experiment's runs to train at once, each from a thread of its own."""
        return 1
