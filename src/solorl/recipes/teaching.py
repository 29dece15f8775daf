"""The [warm_start] and [teacher] tables of a recipe."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from solorl.settings import Settings


class WarmStartSettings(Settings):
    data: Any = None
    """Demonstrations to train on before RL: a file, folder, glob or hub data set, or a run, for its right episodes."""
    completion_column: str | None = None
    """The column of replies, if it has no usual name."""
    epochs: int = Field(1, ge=0, le=10**6)
    """Passes over the demonstrations; 0 switches the warm start off."""
    batch_size: int = Field(8, ge=1, le=2**20)
    """Demonstrations per step."""
    lr: float = Field(1e-4, ge=0)
    """The learning rate. The optimizer's type and other constants are those of `[optimizer]`."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How that rate falls toward 0."""

    @field_validator("data")
    @classmethod
    def _can_hold_rows(cls, source: Any) -> Any:
        if isinstance(source, int | float) or (isinstance(source, str) and not source.strip()):
            raise ValueError(f"give a file, a folder or a glob, not {source!r}")
        return source

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if self.epochs and self.model_fields_set and "data" not in self.model_fields_set:
            raise ValueError("there are no demonstrations. Set warm_start.data to a file of them")
        return self

    @property
    def on(self) -> bool:
        return self.data is not None and self.epochs > 0


class TeacherSettings(Settings):
    name: str | None = Field(None, min_length=1)
    """A model with the student's tokenizer, to distil from: a hub name, a folder, an adapter or a run."""
    revision: str | None = Field(None, min_length=1, max_length=256)
    """The branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the teacher, with all your rights."""
    weight: float = Field(1.0, ge=0)
    """Multiplies a token's log-probability under the teacher less that under the student; 0 switches it off."""
    device: str | None = Field(None, pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda` or `cuda:N`, in this process; by default that of a local backend, or else `auto`."""

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.weight and self.model_fields_set and "name" not in self.model_fields_set:
            raise ValueError("no model is named. Set teacher.name")
        return self

    @property
    def on(self) -> bool:
        return self.name is not None and self.weight > 0
