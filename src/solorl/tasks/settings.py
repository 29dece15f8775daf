"""The [task] table of a recipe."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from solorl.settings import Settings, intact_text
from solorl.tasks.agents.options import AgentOptions
from solorl.tasks.files import FileOptions
from solorl.tasks.rewards import RewardOptions

_GENERATED = {"system": "", "prefill": "The answer is", "rewards": ["first_integer"]}
_GYM = "reasoning_gym:"
_GYM_DEFAULTS = {"instruction": "Put your final answer between <answer> and </answer>."}
_DEFAULTS: dict[str | None, dict[str, Any]] = {"largest": _GENERATED, "arithmetic": _GENERATED}


class Example(Settings):
    question: str
    answer: str

    _texts = field_validator("question", "answer")(intact_text)


class TaskSettings(AgentOptions, FileOptions, RewardOptions):
    name: str | None = None
    """A built-in task: `largest`, `arithmetic`, `gsm8k` or `reasoning_gym:NAME`, with defaults for other keys."""
    type: Any = None
    """Your own `solorl.Task`, as `file.py:Name`."""
    train: Any = None
    """The training problems: a file, folder, glob or hub data set."""
    eval: Any = None
    """The evaluation problems; without it, a seeded split of `train`."""
    eval_sets: dict[str, Any] = Field(default={}, max_length=64)
    """More evaluation problems by name, each scored apart, as in `{ hard = "hard.jsonl" }`."""
    validation: Any = None
    """The problems that `sweep`, `evaluation.keep_best` and `evaluation.patience` choose by."""
    validation_size: int | None = Field(None, ge=1)
    """Use this many of `validation`; without that key, cut this many from `train`."""
    train_size: int | None = Field(None, ge=1)
    """Train on a seeded choice of this many problems; without it, on all."""
    eval_size: int | None = Field(None, ge=1)
    """Evaluate on this many problems; without it, on all of `eval`, or on a tenth of `train` (1,000 at most)."""
    system: str | None = None
    """The system prompt. An empty one also removes the one that the chat template would add."""
    examples: list[Example] = Field(default=[])
    """Worked examples, each with a `question` and an `answer`, shown as earlier turns."""
    instruction: str | None = None
    """Added after each question. By default, `math` and `think` ask plain questions for a boxed answer."""
    prefill: str = ""
    """The start of the reply, written for the model."""
    thinking: bool | None = None
    """Turns thinking on or off, in a chat template that has `enable_thinking`."""

    _texts = field_validator("system", "instruction", "prefill", "reward_regex")(intact_text)

    @field_validator("name")
    @classmethod
    def _is_built_in(cls, name: str | None) -> str | None:
        if name not in (None, "largest", "arithmetic", "gsm8k") and not str(name).startswith(_GYM):
            raise ValueError(f"give 'largest', 'arithmetic', 'gsm8k' or '{_GYM}NAME', not {name!r:.60}")
        return name

    @property
    def from_gym(self) -> bool:
        return str(self.name).startswith(_GYM)

    @field_validator("train", "eval", "validation")
    @classmethod
    def _can_hold_problems(cls, source: Any) -> Any:
        if isinstance(source, int | float) or (isinstance(source, str) and not source.strip()):
            raise ValueError(f"give a file, a folder or a glob, not {source!r}")
        return source

    @field_validator("eval_sets")
    @classmethod
    def _can_name_folders(cls, sets: dict[str, Any]) -> dict[str, Any]:
        for name, source in sets.items():
            if not re.fullmatch(r"\w[\w-]{0,63}", name) or [other.lower() for other in sets].count(name.lower()) > 1:
                raise ValueError(f"{name!r:.100} cannot name a folder of its own. Use letters, digits, - and _")
            cls._can_hold_problems(source)
        return {name: source for name, source in sets.items() if source is not None}

    @property
    def can_train(self) -> bool:
        return not (self.name is None and self.type is None and self.train is None and self.environment is None)

    @model_validator(mode="after")
    def _has_problems(self) -> Self:
        if not self.can_train and self.eval is None:
            raise ValueError('there are no problems. Set task.train to a file, or task.name to "largest" or "gsm8k"')
        return self

    def resolved(self) -> Self:
        """With a built-in task's defaults in the keys that were not set."""
        defaults: dict[str, Any] = _GYM_DEFAULTS if self.from_gym else _DEFAULTS.get(self.name, {})
        defaults = defaults | ({} if self.environment is None else {"rewards": []})
        return self.model_copy(update={key: defaults[key] for key in defaults.keys() - self.model_fields_set})
