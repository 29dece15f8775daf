"""The names of what a folder holds. Reports read this too, so it imports nothing."""

from pathlib import Path

# Of a run, and in part of an evaluation.
MANIFEST = "manifest.json"
JOURNAL = "journal"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
EVALUATION = "eval.jsonl"
SAMPLED_EVALUATION = "eval-sampled.jsonl"
SUMMARY = "summary.json"
FINAL = "final"
BEST = "best"
BEST_STEP = "step.json"
WARM_START = "warm-start"
WARM_WEIGHTS = "weights"
# Of an experiment.
PLAN = "plan.json"
PREFLIGHT = "preflight.json"
STARTS = ".starts"
VERDICT = "verdict.json"
PACE = "time-to-accuracy.json"
# Of a sweep, beside its plan.
SWEEP = "sweep.json"
# Of all.
FAILURE = "failure.json"
REPORT = "report.html"

_EVALUATIONS, _VALIDATIONS, _WEIGHTS = "evaluations", "validations", "weights"


def evaluation_path(run: Path, step: int) -> Path:
    return run / _EVALUATIONS / f"{step:06d}.jsonl"


def sampled_path(run: Path, step: int) -> Path:
    return run / _EVALUATIONS / "sampled" / f"{step:06d}.jsonl"


def untrained_path(run: Path) -> Path:
    """The evaluation before a warm start."""
    return run / _EVALUATIONS / "untrained.jsonl"


def warm_weights(run: Path) -> Path:
    return run / WARM_START / WARM_WEIGHTS


def set_path(folder: Path, name: str, step: int | None) -> Path:
    """The rows of a named set, in a run or, without a step, in an evaluation."""
    return folder / _EVALUATIONS / "sets" / name / (EVALUATION if step is None else f"{step:06d}.jsonl")


def validation_path(run: Path, step: int) -> Path:
    return run / _VALIDATIONS / f"{step:06d}.jsonl"


def weights_path(run: Path, step: int) -> Path:
    """Where the weights that another run starts from are kept."""
    return run / _WEIGHTS / f"{step:06d}"


def run_around(weights: Path) -> Path | None:
    """The folder that would be their run, if these are named as a run's weights are."""
    if weights.name in (FINAL, BEST):
        return weights.parent
    return (
        weights.parent.parent if weights.parent.name in (CHECKPOINTS, _WEIGHTS) and weights.name.isdecimal() else None
    )


def terms_path(evaluation: Path) -> Path:
    """Where each reward term's value stands, for the rows of an evaluation."""
    if evaluation.name == EVALUATION:
        return evaluation.with_name("eval-terms.jsonl")
    return evaluation.parent / "terms" / evaluation.name


def evaluated_steps(run: Path) -> list[int]:
    """In order, whether their evaluations are whole or not."""
    return _steps_in(run / _EVALUATIONS)


def validated_steps(run: Path) -> list[int]:
    return _steps_in(run / _VALIDATIONS)


def _steps_in(folder: Path) -> list[int]:
    return sorted(int(file.stem) for file in folder.glob("*.jsonl") if file.stem.isdecimal())


def record_path(run: Path, step: int, kind: str) -> Path:
    return run / JOURNAL / f"{step:06d}.{kind}"


def run_folder(experiment: Path, arm: str, seed: int) -> Path:
    return experiment / arm / f"seed-{seed}"


def run_folders(experiment: Path) -> list[Path]:
    """Those that exist."""
    return sorted(experiment.glob("*/seed-*"))
