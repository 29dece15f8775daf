"""What each arm of a finished `solorl compare study` spent to reach the control's final accuracy.

Usage: python benchmarks/study_table.py FOLDER
Curves are means over seeds, read between evaluations along straight lines.
"""

import json
import sys
from pathlib import Path

import numpy as np


def rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def curve(run: Path) -> np.ndarray:
    """[evaluations, 3]: the accuracy, and the rollouts and processor seconds spent before it."""
    spent = np.cumsum([[0, 0], *([row["rollouts"], row["cpu_seconds"]] for row in rows(run / "metrics.jsonl"))], 0)
    files = sorted((run / "evaluations").glob("*.jsonl"))
    return np.array([[np.mean([row["value"] for row in rows(file)]), *spent[int(file.stem)]] for file in files])


def cost_of(target: float, points: np.ndarray) -> str:
    reached = np.flatnonzero(points[:, 0] >= target)
    if not len(reached):
        return "not reached | "
    pair = points[max(0, reached[0] - 1) : reached[0] + 1]
    return " | ".join(f"{np.interp(target, pair[:, 0], pair[:, column]):.0f}" for column in (1, 2))


def main(folder: Path) -> None:
    comparisons = json.loads((folder / "verdict.json").read_text())["comparisons"]
    arms = [arm for arm in sorted(folder.iterdir()) if any(arm.glob("seed-*"))]
    runs = {arm.name: sorted(arm.glob("seed-*"), key=lambda run: int(run.name.removeprefix("seed-"))) for arm in arms}
    curves = {arm: np.array([curve(run) for run in seeds]) for arm, seeds in runs.items()}
    target = curves[comparisons[0]["control"]].mean(0)[-1, 0]
    print(f"| arm | final accuracy by seed | mean | rollouts to {target:.1%} | CPU s to it | CPU s in all | variance |")
    print("|---" * 7 + "|")
    for arm, points in curves.items():
        ratios = [row["advantage_variance_ratio"] for run in runs[arm] for row in rows(run / "metrics.jsonl")[2:]]
        mean, finals = points.mean(0), ", ".join(f"{100 * value:.1f}" for value in points[:, -1, 0])
        variance = np.median([ratio for ratio in ratios if ratio is not None])
        print(
            f"| {arm} | {finals} | {mean[-1, 0]:.1%} | {cost_of(target, mean)} | {mean[-1, 2]:.0f} | {variance:.2f} |"
        )
    for row in comparisons:
        interval = f"{100 * row['difference']:+.1f} [{100 * row['low']:+.1f}, {100 * row['high']:+.1f}]"
        print(f"{row['treatment']} against {row['control']}: {interval} points, {row['verdict']}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
