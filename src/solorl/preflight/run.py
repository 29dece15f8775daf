"""Preflight: finds in seconds what would otherwise waste an experiment."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from solorl import progress
from solorl.errors import RunError
from solorl.preflight import pilot
from solorl.preflight.checks import Check, at_most
from solorl.preflight.numerics import Numerics
from solorl.records import Datum
from solorl.store.journal import Journal
from solorl.training.loop import Loop
from solorl.training.rollout_source import RolloutSource
from solorl.training.served import run_session
from solorl.training.session import closing
from solorl.training.setup import Setup
from solorl.training.starts import Starts, start_name
from solorl.training.stopping import Stop

logger = logging.getLogger(__name__)

PILOT_STEPS = 3
# A small sample can fail these by chance, so in the short form these only warn.
_STATISTICAL = {
    "update goes downhill",
    "share of a step filled",
    "rewards vary",
    "truncated share",
    "kernel has neighbours",
    "kernel differs from batch mean",
}


def preflight(setups: Mapping[str, Sequence[Setup]], starts: Starts, stop: Stop, short: bool) -> dict[str, Any]:
    """Check the first seed of each arm. The short form pilots one step, and checks saving once for like arms."""
    checks: list[Check] = []
    seconds: dict[str, float] = {}
    firsts: dict[str, tuple[list[Datum], np.ndarray]] = {}
    saving_checked: list[Any] = []
    for arm, (setup, *others) in setups.items():
        recipe, (blueprint, start) = setup.recipe, starts.checkpoint(setup)
        with (
            progress.phase(f"preflight of {arm}", counted=False),
            tempfile.TemporaryDirectory(prefix="solorl-preflight-") as scratch,
        ):
            journal = Journal(Path(scratch))
            session = run_session(setup, stop, journal, start, lambda restore: None, blueprint=blueprint)
            with closing(session), setup.teacher.opened(stop) if setup.teacher else nullcontext() as teacher:
                found = list(pilot.check_grader(setup))
                numerics = Numerics(setup, session, firsts.get(setup.start_id, (None,))[0])
                found += [*_check_start(numerics, firsts), numerics.agreement(), *numerics.loss()]
                alike = [start_name(setup), recipe.optimizer.type, recipe.backend]
                if not short or alike not in saving_checked:
                    saving_checked.append(alike)
                    found += numerics.saved_state(Path(scratch) / "saved")
                session.call(lambda learner: learner.load(start))  # noqa: B023
                loop, rows = Loop(RolloutSource(setup, journal, session, teacher), journal, session), []
                for step in range(1, 2 if short else PILOT_STEPS + 1):
                    stop.check()
                    rows.append(loop.step(step)["metrics"])
            batches = [journal.batch(row["step"]) for row in rows]
        found += [*pilot.check_advantages(setup, batches[0]), *pilot.check_steps(setup, batches, rows)]
        if setup.teacher or not recipe.steps:  # it learns from something else than rewards
            found = [check for check in found if check.name not in ("advantages", "rewards vary")]
        checks += [_labelled(check, arm, short) for check in found]
        seconds[arm] = pilot.estimate_seconds(setup, rows) * (1 + len(others))
    for check in checks:
        if check.status == "warn":
            logger.warning("Preflight, %s", describe(check))
    logger.info("All runs should take about %.1f minutes.", sum(seconds.values()) / 60)
    passed = all(check.status != "fail" for check in checks)
    return {"passed": passed, "checks": [check.to_json() for check in checks], "estimated_seconds": seconds}


def _check_start(numerics: Numerics, firsts: dict[str, tuple[list[Datum], np.ndarray]]) -> Iterator[Check]:
    outputs, name = numerics.outputs(), numerics.setup.start_id
    if name in firsts:
        advice = "This arm does not start from the weights of the arm before it. Give them the same backend settings."
        yield at_most("same starting weights", abs(outputs - firsts[name][1]).mean(), numerics.tolerance / 10, advice)
    firsts.setdefault(name, (numerics.fixed, outputs))


def _labelled(check: Check, arm: str, short: bool) -> Check:
    lenient = short and check.status == "fail" and check.name in _STATISTICAL
    return replace(check, arm=arm, status="warn" if lenient else check.status)


def describe(check: Check) -> str:
    value = "not finite" if check.value is None else f"{check.value:.3g}"
    detail = f" ({check.detail})" if check.detail else ""
    return f"{check.arm}: '{check.name}' is {value}, and should be {check.threshold}{detail}. {check.advice}"


def require_passed(result: Mapping[str, Any], way_out: str = "") -> None:
    if failed := [Check.from_json(check) for check in result["checks"] if check["status"] == "fail"]:
        raise RunError(f"Preflight failed.{way_out}\n  " + "\n  ".join(map(describe, failed)))
