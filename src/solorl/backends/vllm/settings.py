"""The [sampler] table of a recipe."""

from typing import Literal, Self

from pydantic import Field, HttpUrl, ValidationError, field_validator, model_validator

from solorl.backends.protocol import Decoding
from solorl.backends.settings import BackendSettings, Blueprint
from solorl.errors import InputError
from solorl.settings import Settings

# vLLM silently raises a lower temperature to the first, and refuses one over the second.
_COLDEST, _HOTTEST = 0.01, 2.0


class SamplerSettings(Settings):
    type: Literal["learner", "vllm"] = "learner"
    """Who samples, in training and in a run's evaluations: the `learner`, or a `vllm` server."""
    base_url: str = "http://127.0.0.1:8000"
    """The server's address. Its key, if it has one, is read from `VLLM_API_KEY`."""
    lag: int = Field(0, ge=0)
    """Sample the next step during this one's update, from weights that are this many steps old."""
    folder: str | None = Field(None, min_length=1)
    """Where adapters are put for the server, which must see the same path; by default in the run's folder."""
    concurrency: int = Field(256, ge=1)
    """The most rollouts that the server is asked for at once."""
    tolerance: float = Field(0.05, gt=0)
    """A server is refused if its log-probabilities differ from the learner's by more, on average."""

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, text: str) -> str:
        try:
            url = HttpUrl(text.strip() if "://" in text else f"http://{text.strip()}")
        except ValidationError:
            raise ValueError("give an address such as http://127.0.0.1:8000") from None
        if url.username or url.password or url.query or url.fragment:
            raise ValueError("it is stored with the run, so give the address alone. A key goes in VLLM_API_KEY")
        return str(url).rstrip("/").removesuffix("/v1")

    @model_validator(mode="after")
    def _has_a_server(self) -> Self:
        given = [key for key in ("lag", "base_url") if getattr(self, key) != type(self).model_fields[key].default]
        if self.type == "learner" and (self.lag or (given and "type" not in self.model_fields_set)):
            raise ValueError(f'{given[0]} needs a sampler beside the learner. Set sampler.type = "vllm", or remove it')
        return self

    def check(self, backend: BackendSettings, blueprint: Blueprint, decoding: Decoding) -> None:
        """Raise `InputError` for what no vLLM server could do."""
        if self.type == "learner" or not blueprint.trains:
            return
        temperature = decoding.temperature
        refusals = [
            (backend.checkpoints != "local", "cannot read this backend's weights", 'backend.type = "local" or "ray"'),
            (not blueprint.model.lora_rank, "is sent LoRA adapters, not all weights", "model.lora_rank = 32"),
            (decoding.state_positions, "gives no hidden states for this baseline", 'baseline.type = "kernel"'),
            (
                temperature and not _COLDEST <= temperature <= _HOTTEST,
                f"cannot sample at a temperature of {temperature:g}",
                f"sampling.temperature from {_COLDEST:g} to {_HOTTEST:g}",
            ),
        ]
        for refused, reason, nearest in refusals:
            if refused:
                raise InputError(f"vLLM {reason}. Set {nearest}, or remove [sampler].")
