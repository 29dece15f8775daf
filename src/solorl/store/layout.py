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

_EVALUATIONS = "evaluations"


def evaluation_path(run: Path, step: int) -> Path:
    return run / _EVALUATIONS / f"{step:06d}.jsonl"


def sampled_path(run: Path, step: int) -> Path:
    return run / _EVALUATIONS / "sampled" / f"{step:06d}.jsonl"


def terms_path(evaluation: Path) -> Path:
    """Where each reward term's value stands, for the rows of an evaluation."""
    if evaluation.name == EVALUATION:
        return evaluation.with_name("eval-terms.jsonl")
    return evaluation.parent / "terms" / evaluation.name


def evaluated_steps(run: Path) -> list[int]:
    """In order, whether their evaluations are whole or not."""
    return sorted(int(file.stem) for file in (run / _EVALUATIONS).glob("*.jsonl") if file.stem.isdecimal())


def record_path(run: Path, step: int, kind: str) -> Path:
    return run / JOURNAL / f"{step:06d}.{kind}"


def run_folder(experiment: Path, arm: str, seed: int) -> Path:
    return experiment / arm / f"seed-{seed}"


def run_folders(experiment: Path) -> list[Path]:
    """Those that exist."""
    return sorted(experiment.glob("*/seed-*"))
