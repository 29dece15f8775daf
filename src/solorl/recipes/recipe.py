"""The typed recipe: everything that a run or an experiment is told."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationInfo, field_validator, model_validator

from solorl import plugins
from solorl.algorithms.baselines import BASELINES, BaselineSettings, OwnBaselineSettings
from solorl.algorithms.curricula import CURRICULA, CurriculumSettings, OwnCurriculumSettings
from solorl.algorithms.losses import LossSettings
from solorl.backends.registry import BACKENDS
from solorl.backends.settings import BackendSettings, OptimizerSettings
from solorl.backends.vllm.settings import SamplerSettings
from solorl.models.settings import ModelSettings
from solorl.recipes import limits
from solorl.recipes.teaching import TeacherSettings, WarmStartSettings
from solorl.settings import UNREAD_LINE_BREAK, Settings, intact_text
from solorl.tasks.settings import TaskSettings

TYPED: dict[str, dict[str, Any]] = {"baseline": BASELINES, "curriculum": CURRICULA, "backend": BACKENDS}
"""The tables whose keys depend on their `type`, with the settings of each built-in type. The first is the default."""
MANY_RUNS = ("arms", "experiment", "sweep")
"""The tables that are no part of one run."""
_OWN: dict[str, Any] = {"baseline": OwnBaselineSettings, "curriculum": OwnCurriculumSettings}
_SOURCES = ("train", "eval", "validation", "data")
_SEEDS = 2**63
_MOST_STOPS, _LONGEST_STOP = 64, 256
_ARM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.=+-]{0,63}")

NOTHING_TO_TRAIN = "steps is 0, and there is no warm_start.data, so nothing would train. Give at least 1"


class SamplingSettings(Settings):
    max_tokens: int = Field(512, ge=1)
    """The most tokens in a reply, in training and in evaluation."""
    temperature: float = Field(1.0, ge=0)
    """Of the full softmax, in the sampler and the learner alike; 0 takes the argmax."""
    target_entropy: float | None = Field(None, gt=0)
    """Train at the temperature, up to `temperature`, that gives a token this entropy. The defaults choose 0.3."""
    min_temperature: float | None = Field(None, gt=0)
    """The least that `target_entropy` cools to; unset, 0.4 of `temperature`. The defaults choose 0.6."""
    stratified: bool = False
    """Spread a group's rollouts evenly over the policy's distribution. The defaults choose it."""
    stop: list[str] = Field(default=[])
    """A reply ends with the token that completes one of these strings, in training and in evaluation."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, value: Any) -> Any:
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple | set) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f'give strings in quotes, such as ["</answer>"], not {value!r:.60}')
        return sorted(set(texts))  # their order changes no result, so it must change no hash

    @field_validator("stop")
    @classmethod
    def _can_be_met(cls, texts: list[str]) -> list[str]:
        if len(texts) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in texts):
            raise ValueError(f"give at most {_MOST_STOPS} strings, of at most {_LONGEST_STOP} characters each")
        if "" in texts:
            raise ValueError("an empty string would end every reply at once. Remove it, or give [] for no stop string")
        for text in texts:
            intact_text(text)
            if "\ufffd" in text:
                raise ValueError(f"{text!r:.60} holds the mark of a broken character. Type it again")
            if UNREAD_LINE_BREAK.search(text):
                raise ValueError(
                    f"'{text:.60}' holds a backslash and an n, not a line break. Put it in double quotes: "
                    """stop = ["\\n"] in a recipe, or 'sampling.stop=["\\n"]' in a shell"""
                )
        return texts


class EvaluationSettings(Settings):
    every: int = Field(0, ge=0)
    """Also evaluate every this many steps, for a learning curve; 0 is only before and after."""
    samples: int = Field(0, ge=0)
    """Also sample each item this many times at the end, for pass@k."""
    by: list[str] = Field(default=[])
    """Columns by whose values the summary breaks accuracy down."""
    keep_best: bool = False
    """Keep in `best/` the weights that score highest on validation, tried at `every` or else at each checkpoint."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many validations without a new best."""

    @property
    def validates(self) -> bool:
        return self.keep_best or self.patience is not None


class BudgetSettings(Settings):
    unit: Literal["rollouts", "tokens", "seconds"] = "rollouts"
    """What arms get equally: `rollouts`, computed `tokens`, or `seconds` of training."""
    amount: float | None = Field(None, gt=0)
    """Train until this much is spent, in place of `steps`. In `compare`, by default `steps` times `rollouts`."""

    @model_validator(mode="after")
    def _has_amount(self) -> Self:
        if self.unit != "rollouts" and self.amount is None:
            raise ValueError(f"a budget in {self.unit} needs budget.amount")
        if self.unit != "seconds" and (self.amount or 0) % 1:
            raise ValueError(f"give a whole number of {self.unit} in budget.amount")
        return self


class ExperimentSettings(Settings):
    seeds: list[int] | None = Field(None, min_length=1)
    """Each arm trains once with each; by default only `seed`."""
    max_seeds: int | None = Field(None, ge=1)
    """Add seeds at planned looks, up to this many, until no comparison is inconclusive."""
    control: str | None = None
    """The arm that the others are compared with; by default the first."""
    margin: float = Field(0.01, ge=0)
    """The largest difference that counts as none."""
    alpha: float = Field(0.05, gt=0, le=0.5)
    """The error rate, which all comparisons share."""
    metric: Literal["accuracy", "area"] = "accuracy"
    """The final `accuracy`, or the `area` under the learning curve."""
    method: Literal["auto", "tango", "betting", "hoeffding", "seeds"] = "auto"
    """The interval: `auto`, `tango`, `betting`, `hoeffding` or `seeds`."""
    bounds: tuple[float, float] = (0.0, 1.0)
    """The lowest and the highest score that an item can get."""
    contrasts: dict[str, dict[str, float]] = Field(default={})
    """Further comparisons by name, each as weights over arms that sum to 0."""
    preflight: bool = True
    """Run the short form of `solorl check` first."""

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int] | None) -> list[int] | None:
        if seeds and (len(set(seeds)) < len(seeds) or not 0 <= min(seeds) <= max(seeds) < _SEEDS):
            raise ValueError(f"give distinct whole numbers from 0 to {_SEEDS - 1:,}, not {seeds!r:.60}")
        return seeds

    @model_validator(mode="after")
    def _has_room_for_seeds(self) -> Self:
        if self.max_seeds and self.max_seeds < len(self.seeds or ()):
            raise ValueError(f"max_seeds = {self.max_seeds} is fewer than experiment.seeds holds. Raise it")
        return self


class Recipe(Settings):
    """Only `model` and `task` are required. Tables are given as dicts."""

    seed: int = Field(0, ge=0, lt=_SEEDS)
    """Decides the adapter's start, the order of problems and every sample."""
    steps: int = Field(40, ge=0)
    """Steps of RL, or 0 for a warm start alone. Raising it extends a finished run."""
    epochs: float | None = Field(None, gt=0, le=10**6)
    """In place of `steps`: as many as draw each training problem this often."""
    rollouts: int = Field(64, ge=1)
    """Rollouts per step. It is 32 where the method is left open too."""
    group_size: int = Field(1, ge=1)
    """Rollouts per prompt. Where neither this nor `[baseline]` is set, it is 8, with `group` and `mean_scaling`."""
    defaults: Literal[1, 2, 3, 4, 5] = 5
    """Their [edition](algorithms.md#the-defaults). A folder keeps its own."""
    checkpoint_every: int = Field(10, ge=1)
    """Steps between checkpoints. A resumed run replays the updates since the last one."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints are kept."""
    max_seconds: float | None = Field(None, gt=0)
    """Wall time after which the command stops at a safe point, with exit status 75."""
    strict: bool = False
    """Stop, and do not sample again, if rollouts were lost before they reached the journal."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default=[])
    """Where metrics go besides `metrics.jsonl`: `tensorboard`, `wandb`."""
    callbacks: list[str | Callable[..., Any]] = Field(default=[], max_length=100)
    """Your own functions, as `file.py:function`, that are told of each step and evaluation."""

    model: ModelSettings
    task: TaskSettings
    warm_start: WarmStartSettings = Field(default_factory=WarmStartSettings)
    teacher: TeacherSettings = Field(default_factory=TeacherSettings)
    sampling: SamplingSettings = Field(default_factory=SamplingSettings)
    baseline: BaselineSettings = Field(default={}, validate_default=True)
    curriculum: CurriculumSettings = Field(default={}, validate_default=True)
    loss: LossSettings = Field(default_factory=LossSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    backend: BackendSettings = Field(default={}, validate_default=True)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    budget: BudgetSettings = Field(default_factory=BudgetSettings)
    experiment: ExperimentSettings = Field(default_factory=ExperimentSettings)
    arms: dict[str, dict[str, Any]] = Field(default={})
    """For `compare`: a table `[arms.NAME]` for each arm, with the keys that it overrides."""
    sweep: dict[str, list[Any]] = Field(default={})
    """For `sweep`: the values to try, by dotted key. Every combination is a trial."""

    @field_validator(*TYPED, mode="before")
    @classmethod
    def _of_its_type(cls, table: Any, info: ValidationInfo) -> Any:
        assert info.field_name
        return settings_class(info.field_name, table).model_validate(table) if isinstance(table, dict) else table

    @field_validator("arms")
    @classmethod
    def _can_name_folders(cls, arms: dict[str, Any]) -> dict[str, Any]:
        for name in arms:
            if not _ARM_NAME.fullmatch(name) or name.lower().endswith((".", ".json", ".html", ".partial")):
                raise ValueError(f"{name!r:.100} cannot name an arm's folder. Use letters, digits, - and _")
        if len({name.lower() for name in arms}) < len(arms):
            raise ValueError("two names differ only in letter case, and would share a folder. Rename one")
        return arms

    @field_validator("sweep")
    @classmethod
    def _can_be_tried(cls, sweep: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for key, values in sweep.items():
            if not values:
                raise ValueError(f"{key:.100} has no values. Give some, or remove the key")
        if math.prod(map(len, sweep.values())) > limits.MOST_RUNS:
            raise ValueError(f"its values combine to over {limits.MOST_RUNS:,} trials. Give fewer")
        return sweep

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        limits.check_numbers(self)
        most, seeds = self.experiment.max_seeds, self.experiment.seeds or [self.seed]
        if (runs := max(len(self.arms), 1) * (most or len(seeds))) > limits.MOST_RUNS:
            key = "experiment.max_seeds" if most else "experiment.seeds"
            raise ValueError(
                f"arms times {key} is {runs:,} runs, and an experiment has at most {limits.MOST_RUNS:,}. Give fewer"
            )
        return self

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("epochs stands in place of steps. Remove one of them")
        if self.optimizer.warmup_ratio and self.optimizer.warmup_steps:
            raise ValueError("optimizer.warmup_ratio stands in place of optimizer.warmup_steps. Remove one of them")
        if not (self.steps or self.warm_start.on or self.arms or self.sweep):
            raise ValueError(NOTHING_TO_TRAIN)
        if self.curriculum.drop_uniform_groups and self.teacher.on and not self.task.rewards:
            raise ValueError("curriculum.drop_uniform_groups without task.rewards drops everything. Remove it")
        if self.rollouts % self.group_size:
            raise ValueError(f"rollouts = {self.rollouts} is no multiple of group_size = {self.group_size}. Change one")
        if self.group_size == 1 and self.baseline.type == "group":
            raise ValueError(
                f'baseline.type = "{self.baseline.type}" at group_size = 1 makes every advantage zero. '
                'Set group_size = 8, or baseline.type = "kernel"'
            )
        if self.group_size == 1 and self.curriculum.drop_uniform_groups:
            raise ValueError("curriculum.drop_uniform_groups at group_size = 1 drops everything. Raise group_size")
        if self.rollouts == 1 and self.baseline.type in ("batch_mean", "tfidf"):
            raise ValueError(f"the {self.baseline.type} baseline needs other rollouts in the step. Raise rollouts")
        return self

    @property
    def own_sampler(self) -> bool:
        return self.backend.type in ("local", "ray") and self.sampler.type == "learner"

    def to_json(self) -> dict[str, Any]:
        """Every key with its value. Python objects are given by name."""
        return plain(self.model_copy(update={"task": self.task.resolved()}))


def settings_class(table_name: str, table: dict[str, Any]) -> Any:
    built_in = TYPED[table_name]
    kind = table.get("type", next(iter(built_in)))
    if isinstance(kind, int | float | list | dict | None):
        raise ValueError(f"type is {kind!r:.60}. Choose {', '.join(built_in)}, or your own as file.py:Name")
    if isinstance(kind, str):
        plugins.check_type(kind, built_in)
        if kind in built_in:
            return built_in[kind]
    if table_name in _OWN:
        return _OWN[table_name]
    own = plugins.load(kind) if isinstance(kind, str) else kind
    if not (isinstance(own, type) and issubclass(own, BackendSettings)):
        raise ValueError(f"{kind} must extend solorl.backends.settings.BackendSettings")
    return own


def plain(value: Any, key: str = "") -> Any:
    if isinstance(value, BaseModel | dict):
        items = dict(value).items()
        return {str(name): plain(item, "eval" if key == "eval_sets" else name) for name, item in items}
    if isinstance(value, list | tuple):
        in_memory = key in _SOURCES and not all(isinstance(item, str | Path) for item in value)
        return f"<{len(value)} rows>" if in_memory else [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, bool | int | float | str | None) else f"<{plugins.name_of(value)}>"
