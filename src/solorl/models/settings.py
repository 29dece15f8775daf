"""The [model] table of a recipe."""

from typing import Literal

from pydantic import Field

from solorl.settings import Settings


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    """A hub name, a folder, or a BitMamba `.pt` checkpoint."""
    tokenizer: str | None = None
    """A hub name or a folder, where the tokenizer is not the model's own."""
    lora_rank: int = Field(32, ge=0)
    """The rank of LoRA on all linear layers; 0 trains all weights."""
    lora_alpha: float = Field(32.0, gt=0)
    """LoRA's output is scaled by `lora_alpha / lora_rank`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` rounds the base weights, and products where that is faster. `auto` does so for LoRA on a GPU only."""
