"""Gives each batch its learning rate: the recipe's or the one that sets itself, times the schedule."""

from dataclasses import asdict, replace

from solorl.algorithms.rate import AutoRate, first_rate, token_target
from solorl.algorithms.schedules import evidence_factor, rate_factor
from solorl.store.journal import Batch, Journal
from solorl.training.setup import Setup


def with_rate(batch: Batch, last: Batch | None, setup: Setup, journal: Journal) -> Batch:
    """`last` is the committed batch before it."""
    optimizer, model = setup.recipe.optimizer, setup.recipe.model
    factor = rate_factor(batch.step, optimizer.warmup_steps, optimizer.decay, setup.decay_steps)
    factor *= evidence_factor(batch.datums, optimizer.evidence)
    if optimizer.lr != "auto":
        return replace(batch, lr=optimizer.lr * factor)
    rate = AutoRate(**last.source_state["rate"]) if last else AutoRate(first_rate(model.lora_rank, model.lora_alpha))
    if last and (kl := journal.commitment(last.step)["metrics"].get("policy_kl")) is not None:
        cooled = last.temperature / setup.thermostat.highest if last.temperature else 1.0
        rate = rate.corrected(kl, last.lr, token_target(last.datums, last.measured, optimizer.target_kl), cooled)
    counts = batch.updates > 0 and batch.step >= optimizer.warmup_steps
    rate = replace(rate, updates=rate.updates + counts)
    measured = rate.to_measure(batch.datums) if counts else []
    state = batch.source_state | {"rate": asdict(rate)}
    return replace(batch, lr=rate.current * factor, measured=measured, source_state=state)
