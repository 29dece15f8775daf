"""The work that Tinker requests ask of a model, in plain tokens and numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

from solorl.backends.protocol import Decoding
from solorl.records import Loss, Tokens


@dataclass(frozen=True, slots=True)
class Example:
    """`targets[i]` is predicted at the i-th of the last `len(targets)` inputs, and has one of each of `values`."""

    inputs: Tokens
    targets: Tokens
    values: Mapping[str, tuple[float, ...]]


@dataclass(frozen=True, slots=True)
class ForwardRequest:
    examples: list[Example]
    loss: Loss
    backward: bool
    temperature: float = 1.0
    skips_idle: bool = False
    """Whether examples whose advantages or weights are all 0 are left out."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """What samples must share to be decoded together."""

    decoding: Decoding
    top_k: int = -1
    top_p: float = 1.0
