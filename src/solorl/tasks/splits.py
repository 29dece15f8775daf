"""The training and evaluation problems that a [task] table describes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from solorl.errors import InputError
from solorl.records import Problem, fingerprint
from solorl.tasks.files import ProblemSet, load_problems
from solorl.tasks.files.sources import has_splits, split_named
from solorl.tasks.generators import GENERATORS, generate
from solorl.tasks.settings import TaskSettings
from solorl.tasks.task import Task, blaming, checked_prompt

_GSM8K = "hf://openai/gsm8k:main"
_LARGEST_SPLIT, _SMALL_SPLIT = 1000, 20


class Split(Sequence[Problem]):
    """Some of a set's problems, in their order."""

    def __init__(self, source: ProblemSet, indices: np.ndarray | None = None) -> None:
        self.source = source
        self.indices = np.arange(len(source)) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.source[int(place)] for place in self.indices[index]]
        return self.source[int(self.indices[index])]

    def __iter__(self) -> Iterator[Problem]:
        return (self.source[place] for place in self.indices.tolist())

    @property
    def keys(self) -> np.ndarray:
        return self.source.keys[self.indices]

    @property
    def digest(self) -> str:
        return f"{len(self)} problems, {fingerprint([self.source.digest, self.indices.tolist()])}"

    def where(self, index: int) -> str:
        return self.source.where(int(self.indices[index]))

    def keep(self, wanted: np.ndarray) -> "Split":
        return Split(self.source, self.indices[wanted])

    def sample(self, count: int | None) -> "Split":
        """Those with the lowest hashes: a fixed choice, as good as random, that owes nothing to a run's seed."""
        return self.keep(np.sort(np.argsort(self.keys, kind="stable")[:count]))


class Splits(NamedTuple):
    train: Split
    eval: Split
    validation: Split | None
    eval_sets: dict[str, Split]
    notes: list[str]
    """On anything doubtful in them."""


def load_splits(
    settings: TaskSettings,
    task: Task | None,
    need_reference: bool,
    columns: Collection[str] | None,
    needs_validation: bool = False,
) -> Splits:
    """With `needs_validation`, a recipe that names no validation problems has some cut from `train`."""

    def read(source: Any, split: str) -> ProblemSet:
        if isinstance(source, ProblemSet):
            return source
        return load_problems(source, settings, split=split, need_reference=need_reference, columns=columns)

    sets = {name: Split(read(source, "test")).sample(settings.eval_size) for name, source in settings.eval_sets.items()}
    set_notes = [note for split in sets.values() for note in split.source.notes]
    if isinstance(settings.eval, dict) and all(isinstance(each, str | Path) for each in settings.eval.values()):
        raise InputError("task.eval is one set of problems. Give it the main one, and the others in [task.eval_sets].")
    if not settings.can_train:
        held_out = Split(read(settings.eval, "test")).sample(settings.eval_size)
        return Splits(held_out, held_out, None, sets, [*held_out.source.notes, *set_notes])
    train_source, eval_source = _sources(settings, task)
    train = Split(read(train_source, "train"))
    notes = [] if settings.name in GENERATORS and settings.train is None else list(train.source.notes)
    if eval_source is None:
        train, held_out = _hold_out(train, settings.eval_size)
        if settings.eval_size is None and len(held_out) < _SMALL_SPLIT:
            notes.append(
                f"A tenth of the problems is held out, which is only {len(held_out)}, so accuracy moves in steps of "
                f"{100 / len(held_out):.0f} points. Add problems, raise task.eval_size, or name a file in task.eval."
            )
    else:
        held_out = Split(read(eval_source, "test")).sample(settings.eval_size)
        notes += held_out.source.notes
    validation = None
    if settings.validation is not None:
        validation = Split(read(settings.validation, "validation")).sample(settings.validation_size)
        notes += validation.source.notes
    elif settings.validation_size or needs_validation:
        train, validation = _hold_out(train, settings.validation_size, "validation")
        if not settings.validation_size:
            notes.append(
                f"The recipe has no validation problems, so {len(validation):,} were cut from task.train. "
                "To choose them yourself, set task.validation or task.validation_size."
            )
    train = train.sample(settings.train_size)
    if validation:
        notes += _overlap(validation, "validation", train, "training", "That biases a choice")
        notes += _overlap(validation, "validation", held_out, "evaluation", "That biases a choice")
    for name, split in [("evaluation", held_out), *sets.items()]:
        notes += _overlap(split, name, train, "training", "A score on them may be memory")
    return Splits(train, held_out, validation, sets, notes + set_notes)


def _overlap(split: Split, name: str, other: Split, other_name: str, harm: str) -> Iterator[str]:
    if (shared := np.isin(split.keys, other.keys)).any():
        yield (
            f"{shared.sum():,} of {len(split):,} {name} problems are also {other_name} problems, such as "
            f"{split.where(int(shared.argmax()))}. {harm}; remove them from one side."
        )


def _sources(settings: TaskSettings, task: Task | None) -> tuple[Any, Any]:
    train, held_out = settings.train, settings.eval
    if task and type(task).problems is not Task.problems:
        train = _own_problems(task, task.problems)
        if not train:
            raise InputError(f"{type(task).__name__} gives no problems. Have `problems` return some.")
    if task and (own := _own_problems(task, task.eval_problems)):
        held_out = own
    if train is None and settings.name is None:
        raise InputError(f"task.type: {type(task).__name__} has no problems. Override `problems`, or set task.train.")
    if train is None and settings.name:
        hub = settings.name not in GENERATORS
        train, built_in = (_GSM8K, _GSM8K) if hub else generate(settings.name, settings.train_size, settings.eval_size)
        return train, built_in if held_out is None else held_out
    if held_out is None and has_splits(train) and "train" in train and split_named(train, "test"):
        return train, train
    if settings.name == "gsm8k":
        test_files = _files_of(train if held_out is None else held_out, "test")
        return _files_of(train, "train") or train, test_files or held_out
    return train, held_out


def _files_of(source: Any, split: str) -> list[Path]:
    """In a folder, files such as `test.jsonl` or `test-00000-of-00001.parquet`."""
    return sorted(Path(source).glob(f"{split}[.-]*")) if isinstance(source, str | Path) else []


def _own_problems(task: Task, method: Callable[[], Iterable[Problem] | None]) -> ProblemSet:
    name, collected = type(task).__name__, ProblemSet()
    with blaming(f"{name}.{method.__name__}"):
        problems = list(method() or ())
    for row, problem in enumerate(problems, 1):
        if not isinstance(problem, Problem):
            raise InputError(f"{name}, row {row}: a task gives solorl.Problem objects, not {type(problem).__name__}.")
        prompt = checked_prompt(problem.prompt, f"{name}, row {row}")
        reference = None if problem.reference is None else str(problem.reference)
        try:
            columns = json.loads(json.dumps(dict(problem.columns)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}, row {row}: a problem's columns must be JSON values ({error}).") from None
        collected.add((str(problem.id), prompt, reference, columns), name, row)
    collected.finish(named_ids=True)
    return collected


def _hold_out(problems: Split, size: int | None, key: str = "eval") -> tuple[Split, Split]:
    """Split by prompt, so that no copy of an evaluation problem stays behind in training."""
    keys, firsts = np.unique(problems.keys, return_index=True)
    size = size or min(max(1, len(keys) // 10), _LARGEST_SPLIT)
    if size >= len(keys):
        raise InputError(
            f"task.train has {len(keys):,} distinct problems, too few to hold out {size:,} and train on the rest. "
            f"Lower task.{key}_size, add problems, or name a file in task.{key}."
        )
    return problems.keep(problems.keys > keys[size - 1]), problems.keep(np.sort(firsts[:size]))
