"""A run's final weights as a plain transformers model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig

from solorl.backends.local.policy import load_policy
from solorl.backends.settings import Blueprint
from solorl.errors import InputError, RunError

_LARGEST_GAP = 1e-2  # in log-probability; float32 rounding gives about 1e-5


def save_merged(blueprint: Blueprint, stop_ids: Sequence[int], folder: Path) -> None:
    """Write the model of `blueprint.weights`, with any adapter merged in."""
    try:
        model = load_policy(blueprint, torch.device("cpu"))
    except SafetensorError as error:
        raise InputError(f"{blueprint.weights} is damaged ({error}). Remove it, and resume the run.") from error
    if hasattr(model, "merge_and_unload"):
        # In bfloat16, most of a small adapter would be rounded away.
        model = _merged(model.float())
    # As in training: it stops on the same tokens, and no shipped penalty or cut-off changes its answers.
    shipped = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=shipped.bos_token_id,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=next((token for token in (shipped.pad_token_id, *stop_ids) if token is not None), None),
    )
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(str(error)) from error


@torch.no_grad()
def _merged(adapted: Any) -> Any:
    vocabulary = adapted.get_input_embeddings().num_embeddings
    probe = torch.randint(vocabulary, (1, 8), generator=torch.Generator().manual_seed(0))
    before = adapted(input_ids=probe).logits.log_softmax(-1)
    model = adapted.merge_and_unload()
    gap = (model(input_ids=probe).logits.log_softmax(-1) - before).abs().max().item()
    if not gap <= _LARGEST_GAP:
        raise RunError(
            f"Merging changes this model's log-probabilities by up to {gap:.2g}, as it does where weights are "
            "quantised. Load the run's final/ folder with PEFT instead."
        )
    return model
