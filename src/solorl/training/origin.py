"""Where a run starts: what `model.name` and `model.adapter` stand for, when either is an adapter or an earlier run."""

from pathlib import Path, PurePosixPath
from typing import Any

from solorl import durable
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.recipes.recipe import Recipe
from solorl.store import layout
from solorl.training.weights import manifest_of, to_start_from

_CONFIG = "adapter_config.json"


def resolved(recipe: Recipe) -> Recipe:
    """With a whole model as `model.name`, and as `model.adapter` the folder of one that fits it, or none."""
    model = recipe.model
    named, adapter = to_start_from(model.name), model.adapter and to_start_from(model.adapter)
    changes: dict[str, Any] = {"name": named}
    if (Path(named) / _CONFIG).is_file():
        if adapter and adapter != named:
            raise InputError(f"model.name: {model.name} is an adapter, and so is model.adapter. Name its base model.")
        adapter, changes = named, _base_of(Path(named), model)
    elif adapter and not (Path(adapter) / _CONFIG).is_file():
        if adapter != named and not manifest_of(Path(adapter)):
            raise InputError(
                f"model.adapter: there is no {Path(adapter) / _CONFIG}. Give a PEFT adapter's folder or a "
                "run's. Fetch one from the hub with `hf download NAME --local-dir FOLDER`."
            )
        adapter, changes["name"] = None, adapter  # a run that trained all weights
    if adapter:
        changes |= _settings_of(Path(adapter), model)
        _check_base(Path(adapter), changes["name"], changes.get("revision", model.revision))
    return recipe.model_copy(update={"model": model.model_copy(update=changes | {"adapter": adapter})})


def _config(adapter: Path) -> dict[str, Any]:
    try:
        config = durable.read_json(adapter / _CONFIG)
    except durable.Damaged as error:
        raise InputError(f"model.adapter: {error}") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise InputError(
            f"model.adapter: {adapter} is no LoRA adapter. Merge it with PEFT's merge_and_unload(), save the model and "
            "its tokenizer, and give that folder as model.name."
        )
    if not any(adapter.glob("adapter_model.*")):
        raise InputError(f"model.adapter: {adapter} has no adapter_model.safetensors. Copy the whole folder.")
    return config


def _base_of(adapter: Path, model: ModelSettings) -> dict[str, Any]:
    run = manifest_of(adapter)
    base = run["recipe"]["model"]["name"] if run else _config(adapter).get("base_model_name_or_path")
    if not isinstance(base, str) or not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise InputError(
            f"{adapter} is an adapter, and its base model ({base or 'not named'}) is not to be found. "
            "Give the base as model.name, and this folder as model.adapter."
        )
    revision = run and run["recipe"]["model"].get("revision")
    return {"name": base, "revision": model.revision or revision}


def _settings_of(adapter: Path, model: ModelSettings) -> dict[str, Any]:
    """The adapter itself goes on training, so its shape holds. So does a tokenizer that was saved beside it."""
    config = _config(adapter)
    settings: dict[str, Any] = {}
    if model.lora_rank:
        if pretrained.replaces_weights(str(adapter)):
            raise InputError(
                f"model.adapter: {adapter} also holds embeddings, which final/ would lack. Merge it with PEFT's "
                "merge_and_unload() and give that model as model.name, or set model.lora_rank = 0."
            )
        settings |= {"lora_rank": config.get("r", 8), "lora_alpha": float(config.get("lora_alpha", 8))}
    if not model.tokenizer and (adapter / "tokenizer_config.json").is_file():
        settings["tokenizer"] = str(adapter)
    return settings


def _check_base(adapter: Path, name: str, revision: str | None) -> None:
    """On other weights of the same shapes, an adapter would load, and be wrong."""
    if run := manifest_of(adapter):
        if run["origin"]["digest"] != pretrained.weights_digest(name, revision):
            raise InputError(
                f"model.adapter: {layout.run_around(adapter)} was trained on {run['origin']['model']}, and {name} "
                "has other weights. Set model.name to the model that it was trained on."
            )
        return
    base = str(_config(adapter).get("base_model_name_or_path") or name)
    if Path(base).exists() and Path(name).exists():
        same = pretrained.weights_digest(base) == pretrained.weights_digest(name)
    else:
        # A folder's name says little of what it holds, and a hub model may have a copy under another owner.
        in_folder = Path(base).is_absolute() or Path(name).exists()
        same = in_folder or PurePosixPath(base).name.casefold() == PurePosixPath(name).name.casefold()
    if not same:
        raise InputError(
            f"model.adapter: {adapter} was made for {base}, and model.name is {name}. Set model.name to the former. "
            f"If they are the same model, correct base_model_name_or_path in its {_CONFIG}."
        )
