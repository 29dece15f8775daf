"""The [model] table of a recipe."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from solorl.settings import Settings


class ModelSettings(Settings):
    name: str = Field(min_length=1)
    """A hub name, a folder, or a BitMamba `.pt` checkpoint. An adapter or a run stands for itself and its base."""
    adapter: str | None = Field(None, min_length=1)
    """Go on training this: a PEFT LoRA adapter's folder, a run or a checkpoint. It keeps its own rank and layers."""
    tokenizer: str | None = None
    """A hub name or a folder, where the tokenizer is not the model's own."""
    revision: str | None = Field(None, min_length=1, max_length=256)
    """The branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, with all your rights."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja file, or its text, in place of the tokenizer's template. It is saved with the weights."""
    chat_template_kwargs: dict[str, str | bool | int | float] = Field(default={}, max_length=100)
    """Variables of the chat template, such as `{ reasoning_effort = "low" }`. They are saved in it as its defaults."""
    lora_rank: int = Field(32, ge=0)
    """The rank of LoRA; 0 trains all weights."""
    lora_alpha: float = Field(32.0, gt=0)
    """LoRA's output is scaled by `lora_alpha / lora_rank`."""
    lora_targets: list[str] | None = Field(None, min_length=1, max_length=10_000)
    """The linear layers that LoRA adapts, such as `["q_proj", "v_proj"]`; by default all but the head."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` rounds the base weights, and products where that is faster. `auto` does so for LoRA on a GPU only."""

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _in_one_form(cls, targets: Any) -> Any:
        targets = [targets] if isinstance(targets, str) else targets
        if isinstance(targets, list | tuple | set) and all(isinstance(name, str) for name in targets):
            return None if "all-linear" in targets else sorted(set(targets))  # their order must change no hash
        return targets

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if not (name.isascii() and name.isidentifier()) or name in ("messages", "add_generation_prompt"):
                raise ValueError(f"{name!r:.60} is no option of a template. Remove it")
        return options

    @model_validator(mode="after")
    def _targets_have_an_adapter(self) -> Self:
        if self.lora_targets and not self.lora_rank:
            raise ValueError("lora_rank = 0 trains all weights, so lora_targets has no effect. Remove one of them")
        return self

    @model_validator(mode="before")
    @classmethod
    def _adapter_names_its_base(cls, table: Any) -> Any:
        return {"name": table["adapter"]} | table if isinstance(table, dict) and table.get("adapter") else table
