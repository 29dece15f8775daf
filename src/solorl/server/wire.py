"""The server's side of the two messages that travel as protobuf: `forward_backward`, and the result of a sample."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as pb

from solorl.backends.protocol import Sample
from solorl.backends.tinker import dialect
from solorl.errors import InputError
from solorl.records import Loss
from solorl.server.jobs import Example, ForwardRequest

_DTYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}
_CLIPS = ("clip_low_threshold", "clip_high_threshold")
_ADDRESS_BYTES = 128


def read_address(body: bytes) -> tuple[str, int] | None:
    """The model id and `seq_id`. They come first, so they can be read from a request that is too large or damaged."""
    for end in range(min(len(body), _ADDRESS_BYTES) + 1):
        with suppress(DecodeError):
            head = pb.ForwardBackwardRequest.FromString(body[:end])
            if head.seq_id > 0:
                return head.model_id, head.seq_id
    return None


def read_scoring(body: bytes, bounds: Mapping[str, tuple[float, float]]) -> ForwardRequest:
    """`bounds` holds the default clip of each loss that has one."""
    try:
        request = pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("The body is not a ForwardBackwardRequest in protobuf. Use version 0.43 of the SDK.") from None
    name = request.loss_fn
    if name not in dialect.LOSS_INPUTS:
        raise InputError(
            f"loss_fn {name!r:.80} is not supported. Use {', '.join(dialect.LOSS_INPUTS)}, or a custom loss."
        )
    if request.head_losses or not request.data:
        raise InputError("Give at least one datum, and no head_losses.")
    config = _config(request, _CLIPS if name in ("ppo", "cispo") else ())
    low, high = (config.get(key, default) for key, default in zip(_CLIPS, bounds.get(name, (0, 0)), strict=True))
    if low > high:
        raise InputError(f"clip_low_threshold is {low:g}, above clip_high_threshold. They are bounds on the ratio.")
    examples = [
        _example(datum, dialect.LOSS_INPUTS[name], f"data[{index}]") for index, datum in enumerate(request.data)
    ]
    temperature, skips_idle = config.get(dialect.TEMPERATURE, 1.0), dialect.SAMPLED_MAX_TOKENS in config
    return ForwardRequest(examples, Loss(name, low, high), not request.forward_only, temperature, skips_idle)


def _config(request: Any, known: Sequence[str]) -> dict[str, float]:
    config = dict(request.loss_fn_config)
    config |= {key: math.nan if value.text else value.number for key, value in request.loss_fn_config_v2.items()}
    for key, value in config.items():
        if key not in (*known, dialect.TEMPERATURE, dialect.SAMPLED_MAX_TOKENS):
            raise InputError(f"loss_fn_config: {request.loss_fn} has no {key!r:.80}. Remove it.")
        if not 0 <= value < math.inf:
            raise InputError(f"loss_fn_config: {key} must be a finite number of at least 0.")
    return config


def _example(datum: Any, needed: Sequence[str], where: str) -> Example:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise InputError(f"{where}: only text tokens are supported, not images or audio.")
    inputs = _array(b"".join(chunk.encoded_text.tokens for chunk in datum.model_input), "<i4", where)
    given = {key: _vector(tensor, f"{where}, {key!r:.80}") for key, tensor in datum.loss_fn_inputs.items()}
    prompt = given.pop(dialect.PROMPT_LENGTH, [1])
    if given.keys() != {"target_tokens", *needed}:
        raise InputError(f"{where}: loss_fn_inputs must be target_tokens, {', '.join(needed)}; not {[*given]!r:.200}.")
    for key, values in given.items():
        if len(values) != len(inputs) or not inputs:
            raise InputError(f"{where}: {key} has {len(values)} values for {len(inputs)} tokens. Give one for each.")
    if len(prompt) != 1 or not 1 <= prompt[0] <= len(inputs):
        raise InputError(f"{where}: {dialect.PROMPT_LENGTH} must be one number from 1 to {len(inputs)}.")
    scored = {key: tuple(values[int(prompt[0]) - 1 :]) for key, values in given.items()}
    if not isinstance(scored["target_tokens"][0], int):
        raise InputError(f"{where}: target_tokens must be integers.")
    return Example(tuple(inputs), scored.pop("target_tokens"), scored)


def _vector(tensor: Any, where: str) -> list[Any]:
    if tensor.HasField("sparse_csr") or len(tensor.shape) > 1 or tensor.dtype not in _DTYPES:
        raise InputError(f"{where}: only dense, one-dimensional tensors of float32 or integers are supported.")
    return _array(tensor.dense, _DTYPES[tensor.dtype], where)


def _array(data: bytes, dtype: str, where: str) -> list[Any]:
    if len(data) % np.dtype(dtype).itemsize:
        raise InputError(f"{where}: {len(data)} bytes are not a whole number of values.")
    return np.frombuffer(data, dtype).tolist()


def write_scores(examples: Sequence[Example], logprobs: Sequence[Sequence[float]], loss: float) -> bytes:
    """Each row gets a value for every input. Those that were not scored are 0."""
    rows = [np.zeros(len(example.inputs), "<f4") for example in examples]
    for row, values in zip(rows, logprobs, strict=True):
        row[len(row) - len(values) :] = values
    offsets = np.cumsum([0, *(row.nbytes for row in rows)], dtype="<i8")
    batched = pb.BatchedTensor(data=np.concatenate(rows).tobytes(), offsets=offsets.tobytes(), dtype=pb.DTYPE_FLOAT32)
    record = pb.ArrayRecord(fields={"logprobs": batched}, num_datums=len(rows))
    return pb.ForwardBackwardOutput(loss_fn_outputs=[record], metrics={"loss:sum": loss}).SerializeToString()


def write_samples(samples: Sequence[Sample], prompt_logprobs: Sequence[float]) -> bytes:
    """In `prompt_logprobs`, NaN stands for None."""
    sequences = [
        pb.SampledSequence(
            stop_reason=pb.STOP_REASON_STOP if sample.stop_reason == "stop" else pb.STOP_REASON_LENGTH,
            tokens=np.array(sample.sampled_ids, "<i4").tobytes(),
            logprobs=np.array(sample.logprobs, "<f4").tobytes(),
        )
        for sample in samples
    ]
    prompt = np.array(prompt_logprobs, "<f4").tobytes()
    return pb.SampleResponse(sequences=sequences, prompt_logprobs=prompt).SerializeToString()
