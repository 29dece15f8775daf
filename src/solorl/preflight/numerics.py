"""Preflight checks of a backend's arithmetic and of its saved state, on a small fixed batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from solorl.algorithms.losses import BOUNDS, reference_loss
from solorl.backends.protocol import Decoding, Request, Update, UpdateResult
from solorl.preflight.checks import Check, at_least, at_most
from solorl.records import Datum
from solorl.store.checkpoints import write_checkpoint
from solorl.training.session import Session
from solorl.training.setup import Setup

_ROWS, _TOKENS = 2, 6
# Large enough that a lost optimizer state shows far above rounding, whatever the recipe's own rate.
_PROBE_LR = 1e-4
# Log-ratios on both sides of every clip. The rows' advantages differ in sign, so no loss clips them all.
_LOG_RATIOS = (1.5, -0.4, 0.1, -0.1)


def _flat(rows: Sequence[Sequence[float] | None]) -> np.ndarray:
    return np.concatenate([np.asarray(row, np.float64) for row in rows if row is not None])


def _length(vector: np.ndarray) -> float:
    return float(np.linalg.norm(vector))


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    lengths = _length(first), _length(second)
    return float(first @ second) / lengths[0] / lengths[1] if all(lengths) else float(not any(lengths))


class Numerics:
    """The checks change the session's weights. `fixed` is sampled here, unless it comes from another arm."""

    def __init__(self, setup: Setup, session: Session, fixed: list[Datum] | None = None) -> None:
        self.setup, self.session = setup, session
        self.temperature = setup.decoding.temperature
        self.described = session.call(lambda learner: learner.describe())
        self.exact = self.described.get("dtype") == "float32" and not self.described.get("quantized")
        self.tolerance = 1e-3 if self.exact else 0.05
        self.sampled = self._sample()
        self.fixed = fixed or self.sampled

    def _sample(self) -> list[Datum]:
        task = self.setup.task
        prompts = [task.prompt(task.train[row % len(task.train)]).ids for row in range(_ROWS)]
        decoding = Decoding(min(_TOKENS, self.setup.decoding.max_tokens), self.temperature, ())
        requests = [Request(ids, seed) for seed, ids in enumerate(prompts)]
        samples = self.session.call(lambda learner: learner.sample(requests, decoding))
        return [
            Datum(ids, s.sampled_ids, (1,) * len(s.logprobs), s.logprobs, (1 - 1.5 * row,) * len(s.logprobs))
            for row, (ids, s) in enumerate(zip(prompts, samples, strict=True))
        ]

    def outputs(self) -> np.ndarray:
        return _flat(self.session.call(lambda learner: learner.logprobs(self.fixed, 1.0)))

    def _learned(self) -> np.ndarray:
        return _flat(self.session.call(lambda learner: learner.logprobs(self.sampled, self.temperature)))

    def _update(self, datums: list[Datum], lr: float = _PROBE_LR) -> UpdateResult:
        update = Update(datums, self.setup.recipe.loss.spec, self.temperature, lr)
        return self.session.call(lambda learner: learner.update(update))

    def agreement(self) -> Check:
        gaps = abs(self._learned() - _flat([datum.sampler_logprobs for datum in self.sampled]))
        advice = (
            "The sampler and the learner give other log-probabilities for the same tokens. One may ignore the "
            'temperature: try sampling.temperature=1, or model.dtype="float32".'
        )
        return at_most("sampler and learner agree", gaps.mean(), self.tolerance, advice, f"largest {gaps.max():.2g}")

    def loss(self) -> Iterator[Check]:
        """One update, with the sampler's log-probabilities shifted as if it were an older policy."""
        spec = self.setup.recipe.loss.spec
        datums = [
            replace(d, sampler_logprobs=(*(d.sampler_logprobs - np.resize(_LOG_RATIOS, len(d.advantages))).tolist(),))
            for d in self.sampled
        ]
        before = self._learned()
        result = self._update(datums)
        if spec.type not in BOUNDS:
            return
        pairs = list(zip(datums, result.logprobs, strict=True))
        losses, gradients = zip(*(reference_loss(spec, d, np.array(values)) for d, values in pairs), strict=True)
        error = abs(result.loss - sum(losses)) / max(sum(map(abs, losses)), 1e-12)
        advice = "The backend's loss is not the sum over tokens that solorl asks for. Use another backend or loss.type."
        yield at_most("loss", error, self.tolerance, advice, f"{result.loss:.6g} against {sum(losses):.6g} in float64")
        # Only a learner in this process can show its gradient.
        if derive := self.session.call(lambda learner: getattr(learner, "loss_gradient", None)):
            found = _flat([derive(spec, datum, values) for datum, values in pairs])
            yield compare_vectors("gradient", found, _flat(gradients), 1e-4, advice)
        # In a quantized model, rounding moves the outputs more than one step does.
        if not self.described.get("quantized"):
            descent = _cosine(self._learned() - before, -_flat(gradients))
            advice = "An update does not make rewarded tokens likelier. Check the sign of the optimizer's step."
            yield at_least("update goes downhill", descent, 0.01, advice, "cosine of the change in log-probabilities")

    def saved_state(self, folder: Path) -> Iterator[Check]:
        """Call this after an update, so that the optimizer has a state to lose."""
        session = self.session
        write_checkpoint(folder, lambda path: session.call(lambda learner: learner.save(path)))
        # The signs are turned, so that the next step goes another way with momentum than without.
        turned = [replace(datum, advantages=tuple(-value for value in datum.advantages)) for datum in self.sampled]
        saved = self.outputs()
        self._update(turned)
        following = self.outputs()
        session.call(lambda learner: learner.load(folder))
        advice = (
            "A restored model would not be the one that was saved, so a resumed run would differ. Mend the backend."
        )
        yield at_most("restored outputs", abs(self.outputs() - saved).mean(), self.tolerance / 10, advice)
        self._update(turned)
        drift = _length(self.outputs() - following) / max(_length(following - saved), self.tolerance / 100)
        source = "reported by the backend" if "reported" in self.described.get("optimizer", {}) else "only declared"
        advice = "The optimizer's state does not survive saving and restoring. Mend the backend."
        check = at_most("restored next update", float(drift), 0.05, advice, f"optimizer settings {source}")
        if check.status == "fail" and not self._repeats(turned):
            advice = "The backend's gradients differ from one try to the next, so a resumed run will differ a little."
            check = replace(check, status="warn", advice=advice)
        yield check

    def _repeats(self, datums: list[Datum]) -> bool:
        """Whether equal updates have equal gradients. Where they are not reported, only float32 is held to that."""
        norms = {self._update(datums, 0.0).gradient_norm for _ in range(3)}
        return self.exact if None in norms else len(norms) == 1


def compare_vectors(name: str, found: np.ndarray, expected: np.ndarray, limit: float, advice: str) -> Check:
    error, cosine = _length(found - expected) / max(_length(expected), 1e-9), _cosine(found, expected)
    detail = f"largest error {abs(found - expected).max():.2g}, relative L2 error {error:.2g}, cosine {cosine:.6f}"
    return at_most(name, float(error), limit, advice, detail)
