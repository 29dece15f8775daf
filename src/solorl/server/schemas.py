"""The JSON requests, with the bounds that this server sets. Fields that change nothing here are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Seconds = Annotated[int, Field(gt=0, lt=1 << 40)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


class InSession(Body):
    session_id: str


class Reason(Body):
    type: Literal["success", "errored", "interrupted"]


class Finish(Body):
    reason: Reason


class Optimizer(Body):
    type: Literal["adamw"] = "adamw"


class Lora(Body):
    rank: int = Field(ge=1, le=256)
    seed: int | None = None
    train_mlp: Literal[True] = True
    train_attn: Literal[True] = True


class NewModel(InSession):
    model_seq_id: Count
    base_model: str | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewModel):
    base_model: str
    lora_config: Lora


class LoadWeights(NewModel):
    path: str
    optimizer: bool


class OfModel(Body):
    model_id: str


class Operation(OfModel):
    seq_id: int = Field(ge=1)


class Adam(Body):
    learning_rate: float = Field(1e-4, ge=0)
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    eps: float = Field(1e-12, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    grad_clip_norm: float = Field(0.0, ge=0)


class OptimStep(Operation):
    adam_params: Adam


class SaveWeights(Operation):
    path: str
    ttl_seconds: Seconds | None = None
    overwrite: bool = False


class SaveExternal(SaveWeights):
    age_encryption_recipients: None = None


class SaveForSampler(Operation):
    path: str | None = None
    ttl_seconds: Seconds | None = None
    kind: Literal["snapshot"] = "snapshot"


class CreateSampler(InSession):
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


class Chunk(Body):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[int]


class Prompt(Body):
    chunks: list[Chunk]


class SamplingParams(Body):
    max_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: str | list[int] | list[str] | None = Field(None, max_length=1024)
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(-1, lt=1 << 31)
    top_p: float = Field(1.0, gt=0, le=1)


class Sample(Body):
    sampling_session_id: str
    seq_id: Count
    prompt: Prompt
    sampling_params: SamplingParams
    num_samples: int = Field(1, ge=1)
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: int | None = Field(None, ge=1)
    topk_prompt_logprobs: Literal[0] = 0
    topk_sample_logprobs: Literal[0] = 0
    prompt_alt_tokens_k: Literal[0] = 0
    target_prompt_logprobs: None = None


class Retrieve(Body):
    request_id: str


def explain(errors: list[Any]) -> str:
    """pydantic's first complaint, without the input."""
    where = ".".join(map(str, errors[0]["loc"])) or "the body"
    return f"{where:.200}: missing, invalid or not supported by this server ({errors[0]['msg']:.200})."
