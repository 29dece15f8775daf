"""The [model] table of a recipe."""

from typing import Any, Literal

from pydantic import Field, model_validator

from solorl.settings import Settings


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    """A hub name, a folder, or a BitMamba `.pt` checkpoint. An adapter or a run stands for itself and its base."""
    adapter: str | None = Field(None, min_length=1)
    """Go on training this: a PEFT LoRA adapter's folder, or a finished run's. It keeps its own rank and layers."""
    tokenizer: str | None = None
    """A hub name or a folder, where the tokenizer is not the model's own."""
    lora_rank: int = Field(32, ge=0)
    """The rank of LoRA on all linear layers; 0 trains all weights."""
    lora_alpha: float = Field(32.0, gt=0)
    """LoRA's output is scaled by `lora_alpha / lora_rank`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` rounds the base weights, and products where that is faster. `auto` does so for LoRA on a GPU only."""

    @model_validator(mode="before")
    @classmethod
    def _adapter_names_its_base(cls, table: Any) -> Any:
        return {"name": table["adapter"]} | table if isinstance(table, dict) and table.get("adapter") else table
