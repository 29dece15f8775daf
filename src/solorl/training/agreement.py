"""Whether a vLLM server samples from the learner's distribution, and if not, what to change."""

from collections.abc import Sequence

import numpy as np

from solorl.backends.vllm.sampler import VllmSampler
from solorl.models import pretrained
from solorl.records import Datum, Request, Sample
from solorl.training.session import Session

ROWS = 16
_ROUNDING = 1e-3


def require_agreement(
    session: Session,
    server: VllmSampler,
    requests: Sequence[Request],
    samples: Sequence[Sample],
    temperature: float,
    tolerance: float,
) -> None:
    """The samples must be of the weights that the session has now."""
    pairs = list(zip(requests, samples, strict=True))[:: max(1, len(requests) // ROWS)]
    datums = [Datum(r.prompt_ids, s.sampled_ids, (1,) * len(s.logprobs), s.logprobs, ()) for r, s in pairs]
    highest = max(max(sample.sampled_ids) for sample in samples)
    config = pretrained.load_config(session.blueprint.model).get_text_config()
    if highest >= getattr(config, "vocab_size", highest + 1):
        raise server.other_model(f"it sampled the token {highest}, which that model lacks")
    served = np.concatenate([datum.sampler_logprobs for datum in datums])

    def gap_at(temperature: float) -> float:
        learned = session.call(lambda learner: learner.logprobs(datums, temperature))
        return float(abs(np.concatenate(learned) - served).mean())

    gap = gap_at(temperature or 1.0)
    if gap > _ROUNDING and temperature not in (0, 1) and gap_at(1.0) < min(gap / 2, tolerance):
        fault = f"gives log-probabilities that ignore sampling.temperature = {temperature:g} ({gap:.2g} off)"
        raise server.refusal(fault, "--logprobs-mode processed_logprobs")
    if not gap <= tolerance:
        raise server.other_model(
            f"its log-probabilities are a mean {gap:.2g} from the learner's, over sampler.tolerance = {tolerance:g}",
            " and --logprobs-mode processed_logprobs. If it is that model, quantized or rounded, raise the tolerance",
        )
