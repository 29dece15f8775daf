"""The difference between any two arms, for the pairs that the plan did not name too."""

from itertools import combinations

from solorl.errors import InputError
from solorl.reporting.reading import RunFiles, Study, mean
from solorl.reporting.tables import Table

_MOST_ARMS = 6


def pair_table(study: Study) -> Table | None:
    """Of the best arms, the best first. All pairs share the error rate, so it holds whichever pair one looks at."""
    if not study.verdict or len(study.arms) < 3:
        return None
    from solorl.experiments.scores import Scores  # NumPy would slow every other report's start
    from solorl.experiments.verdict import decide

    def scores(run: RunFiles) -> Scores:
        ungraded = frozenset(row["item_id"] for row in run.final_rows if row.get("ungraded"))
        return Scores(run.name, {row["item_id"]: row["value"] for row in run.final_rows}, ungraded=ungraded)

    planned, count = study.verdict["comparisons"], len(study.arms)
    shared = {
        "alpha": planned[0]["alpha"] * len(planned),
        "comparisons": count * (count - 1) // 2,
        "margin": planned[0]["margin"],
        "bounds": tuple(planned[0]["bounds"]),
    }
    ranked = sorted(study.arms, key=lambda arm: -mean([run.summary["accuracy"] for run in study.arms[arm]]))
    arms = {arm: [scores(run) for run in study.arms[arm]] for arm in ranked[:_MOST_ARMS]}
    try:
        found = [decide(arms, {a: 1, b: -1}, treatment=a, control=b, **shared) for a, b in combinations(arms, 2)]
    except InputError:  # two arms may have no graded item in common
        return None

    def signed(value: float) -> str:
        return f"{100 * value:+.2f}" if study.fractions else f"{value:+.3g}"

    level = f"{100 * (1 - found[0].alpha):.4g}% interval"
    rows = [
        [
            each.treatment,
            each.control,
            signed(each.difference),
            f"{signed(each.low)} to {signed(each.high)}",
            each.verdict,
        ]
        for each in found
    ]
    return Table(["Arm", "Against", "Points" if study.fractions else "Difference", level, "Finding"], rows)
