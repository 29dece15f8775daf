"""Between solorl's records and the SDK's, checking that a server's answers have the shape that was asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tinker

from solorl.backends.protocol import Decoding, Request, Sample
from solorl.backends.tinker import dialect
from solorl.errors import BackendError
from solorl.records import Datum, Features

_DIFFERS = "This server does not follow the Tinker API as solorl knows it. Use another."


def to_tinker(datum: Datum, hinted: bool, **values: Sequence[float]) -> tinker.Datum:
    """Each of `values` has one number per sampled id. The prompt's positions get zeros."""
    tokens, zeros = datum.prompt_ids + datum.sampled_ids, (0.0,) * (len(datum.prompt_ids) - 1)
    inputs: dict[str, Any] = {key: np.array([*zeros, *row], np.float32) for key, row in values.items()}
    inputs["target_tokens"] = np.array(tokens[1:], np.int64)
    if hinted:
        inputs[dialect.PROMPT_LENGTH] = np.array([len(datum.prompt_ids)], np.int64)
    return tinker.Datum(tinker.ModelInput.from_ints(list(tokens[:-1])), inputs)


def read_logprobs(output: tinker.ForwardBackwardOutput, datums: Sequence[Datum]) -> list[list[float]]:
    """Of each datum's sampled ids."""
    rows = [row["logprobs"].to_numpy() if "logprobs" in row else np.empty(0) for row in output.loss_fn_outputs]
    if [len(row) for row in rows] != [len(datum.prompt_ids + datum.sampled_ids) - 1 for datum in datums]:
        raise BackendError(f"The learner's log-probabilities are not one for each target. {_DIFFERS}")
    return [row[len(datum.prompt_ids) - 1 :].tolist() for row, datum in zip(rows, datums, strict=True)]


def read_loss(output: tinker.ForwardBackwardOutput) -> float:
    if "loss:sum" not in output.metrics:
        raise BackendError(f"The server reports no loss:sum, so it may be averaging what should be summed. {_DIFFERS}")
    return output.metrics["loss:sum"]


def read_sample(response: tinker.SampleResponse, request: Request, decoding: Decoding) -> Sample:
    sequence, mean = response.sequences[0], None
    tokens, logprobs = tuple(sequence.tokens), tuple(sequence.logprobs or ())
    if not 0 < len(tokens) <= decoding.max_tokens or len(logprobs) != len(tokens) or not np.isfinite(logprobs).all():
        raise BackendError(f"A sample has {len(tokens)} tokens, and not a finite log-probability for each. {_DIFFERS}")
    if decoding.prompt_logprob:
        values = np.array(response.prompt_logprobs or (), np.float64)
        if len(values) != len(request.prompt_ids) or not np.isfinite(values[1:]).all():
            raise BackendError(
                f"A prompt of {len(request.prompt_ids)} tokens got {len(values)} log-probabilities, where the API has "
                'None and then one for each later token. Use another server, or baseline.type = "tfidf".'
            )
        mean = float(values[1:].mean()) if len(values) > 1 else 0.0
    return Sample(tokens, logprobs, sequence.stop_reason, Features(mean))
