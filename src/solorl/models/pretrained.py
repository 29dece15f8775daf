"""Configurations, tokenizers and weights from the hub or a folder. A model's own code runs only when asked."""

import functools
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from solorl import process
from solorl.durable import file_digest, read_json
from solorl.errors import InputError, SolorlError
from solorl.models import checksums
from solorl.models.settings import ModelSettings
from solorl.models.templates import own_template
from solorl.records import fingerprint

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt"}
# transformers patches its own classes while it loads weights. Two threads at once would leave them patched for good.
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def _loading(key: str, name: str) -> Iterator[Any]:
    """Yield the transformers module, and turn its failures into a message about the recipe."""
    if name.endswith(".pt") and not Path(name).exists():
        raise InputError(f"{key}: there is no file {name}. Set model.name to your checkpoint, and model.tokenizer.")
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise InputError(f"{key}: there is no folder {name}. Give a model's folder, or a hub name like owner/model.")
    process.before_torch()
    import transformers

    from solorl.models.bitmamba.configuration_bitmamba import BitMambaConfig

    # With a class of our own registered, transformers leaves the code in a saved BitMamba's folder alone.
    transformers.AutoConfig.register(BitMambaConfig.model_type, BitMambaConfig, exist_ok=True)
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except SolorlError:
        raise
    except Exception as error:
        if pointer := _lfs_pointer(Path(name)):
            advice = "Run `git lfs install` and `git lfs pull` in its folder, or download the model again."
            raise InputError(f"{key}: {pointer} is a Git LFS pointer and not the file itself. {advice}") from error
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {name} needs Python code of its own. If you trust it, set model.trust_remote_code = true."
            ) from error
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"{key}: cannot load '{name}' as a folder or a hub model ({reason}) "
            "Check the spelling, the files and, for a private model, HF_TOKEN."
        ) from error


def _revision(settings: ModelSettings, name: str) -> str | None:
    return settings.revision if name == settings.name else None


def _source(settings: ModelSettings, name: str) -> dict[str, Any]:
    return {"revision": _revision(settings, name), "trust_remote_code": settings.trust_remote_code}


def _lfs_pointer(path: Path) -> Path | None:
    """A file that a model needs, of which a clone without Git LFS has left only the address."""
    order = (".json", ".model", ".txt", ".safetensors", ".bin", ".pt")
    with suppress(OSError):
        for file in [file for end in order for file in sorted(path.glob(f"*{end}"))] or [path]:
            if file.stat().st_size < 1024 and file.read_bytes().startswith(b"version https://git-lfs"):
                return file
    return None


def load_config(settings: ModelSettings) -> Any:
    if ((folder := Path(settings.name)) / "adapter_config.json").is_file():
        of_a_run = folder.name == "final" and (folder.parent / "manifest.json").is_file()
        how = "`solorl export`" if of_a_run else "PEFT's merge_and_unload(), save the model and its tokenizer"
        raise InputError(f"model.name: {settings.name} is an adapter. Merge it with {how}, and name that folder.")
    with _loading("model.name", settings.name) as transformers:
        if _is_checkpoint(settings):
            from solorl.models.bitmamba.checkpoint import read_config

            return _fitted_to_tokenizer(read_config(settings.name), settings)
        return transformers.AutoConfig.from_pretrained(settings.name, **_source(settings, settings.name))


def _is_checkpoint(settings: ModelSettings) -> bool:
    return Path(settings.name).is_file()


def _fitted_to_tokenizer(config: Any, settings: ModelSettings) -> Any:
    """A checkpoint names no special tokens, and without an end its saved model would never stop generating."""
    tokenizer = load_tokenizer(settings)
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"model.tokenizer: {settings.tokenizer} has {len(tokenizer):,} tokens, and {settings.name} only "
            f"{config.vocab_size:,}. Give the tokenizer that the checkpoint was trained with."
        )
    config.update({key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")})
    return config


def _tokenizer_source(settings: ModelSettings) -> tuple[str, str]:
    """The recipe's key, and its value."""
    return ("model.tokenizer", settings.tokenizer) if settings.tokenizer else ("model.name", settings.name)


def load_tokenizer(settings: ModelSettings) -> Any:
    if not settings.tokenizer and _is_checkpoint(settings):
        raise InputError(
            f"model.name: {settings.name} holds only weights. Set model.tokenizer to its tokenizer's folder."
        )
    key, name = _tokenizer_source(settings)
    with _loading(key, name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_source(settings, name))
    # Given a folder with no tokenizer files, transformers builds a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {name} has no tokenizer files. Save them there, or set model.tokenizer.")
    if settings.chat_template or settings.chat_template_kwargs:
        tokenizer.chat_template = own_template(settings, tokenizer)
    return tokenizer


def processor_template(settings: ModelSettings) -> str | None:
    """The chat template that a checkpoint keeps for its processor, where the tokenizer does not look."""
    key, name = _tokenizer_source(settings)
    with _loading(key, name) as transformers:
        for file in ("chat_template.json", "processor_config.json"):
            with suppress(OSError):
                path = Path(transformers.utils.cached_file(name, file, revision=_revision(settings, name)))
                if isinstance(template := json.loads(path.read_bytes()).get("chat_template"), str):
                    return template
    return None


@contextmanager
def _building(settings: ModelSettings) -> Iterator[Any]:
    with _ONE_AT_A_TIME, _loading("model.name", settings.name) as transformers:
        from solorl.models.bitmamba.modeling_bitmamba import BitMambaForCausalLM

        transformers.AutoModelForCausalLM.register(BitMambaForCausalLM.config_class, BitMambaForCausalLM, exist_ok=True)
        yield transformers


def load_skeleton(settings: ModelSettings) -> Any:
    """The model's modules, with weights that have a shape and take no memory. Its `config.dtype` is the stored one."""
    config = load_config(settings)
    with _building(settings) as transformers:
        import torch

        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)


def load_wrapper_skeleton(settings: ModelSettings, loaded: Any) -> Any:
    """That of the class which the checkpoint names, if the config that was `loaded` is only a part of its own."""
    if _is_checkpoint(settings) or type(config := load_config(settings)) is type(loaded):
        return None
    with _building(settings) as transformers:
        import torch

        kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        with torch.device("meta"):
            return kind and kind(config)


def load_model(settings: ModelSettings, dtype: Any, hold: Callable[[Any], Any] | None = None) -> Any:
    """`hold` makes of each tensor in safetensors files, as it is stored, what the model is to keep."""
    with _building(settings) as transformers:
        from solorl.models.bitmamba.checkpoint import read_model

        if _is_checkpoint(settings):
            model = read_model(settings.name, dtype)
            if settings.tokenizer:
                config = _fitted_to_tokenizer(model.config, settings)
                model.generation_config = transformers.GenerationConfig.from_model_config(config)
            return model
        load = transformers.AutoModelForCausalLM.from_pretrained
        options: dict[str, Any] = {"output_loading_info": True}
        # In their stored type, weights are only fetched and mapped, which takes no memory.
        model, info = load(
            settings.name, dtype="auto" if hold else dtype, **_source(settings, settings.name), **options
        )
        if hold and not getattr(model, "is_quantized", False) and (files := _safetensors_files(settings)):
            kind, config, generation = type(model), model.config, model.generation_config
            del model
            tensors = {key: tensor for file in files for key, tensor in _read_each(file, hold)}
            options |= {"config": config, "generation_config": generation, "state_dict": tensors}
            model, info = kind.from_pretrained(None, dtype=dtype, **options)
            model.name_or_path = model.config.name_or_path = settings.name
        elif hold:
            del model
            model, info = load(settings.name, dtype=dtype, **_source(settings, settings.name), **options)
    if missing := sorted(info["missing_keys"]):
        raise InputError(
            f"model.name: {settings.name} lacks {len(missing)} of a causal language model's weights, "
            f"such as {missing[0]}. They would start at random. Use a complete checkpoint."
        )
    return model


def _safetensors_files(settings: ModelSettings) -> list[Path]:
    import transformers

    folder = Path(transformers.utils.cached_file(settings.name, "config.json", revision=settings.revision)).parent
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    index = folder / "model.safetensors.index.json"
    return [folder / shard for shard in sorted({*read_json(index)["weight_map"].values()})] if index.is_file() else []


def _read_each(file: Path, hold: Callable[[Any], Any]) -> Iterator[tuple[str, Any]]:
    """The file is mapped anew for each tensor, or all that had been read of it would count as this process's memory."""
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        keys = opened.keys()
    for key in keys:
        with safe_open(file, "pt") as opened:
            yield key, hold(opened.get_tensor(key))


def replaces_weights(adapter: str) -> bool:
    """Whether an adapter brings its own copy of frozen weights, as PEFT saves one that adapts the embeddings."""
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(Path(adapter) / "adapter_model.safetensors", "np") as opened:
        keys = opened.keys()
        return any(".base_layer." in key for key in keys)
    return False


def stop_ids(settings: ModelSettings, config: Any, tokenizer: Any) -> tuple[int, ...]:
    """Every id that the model or its tokenizer calls an end. Nothing else of its generation settings is applied."""
    declared = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    if not _is_checkpoint(settings):
        with _loading("model.name", settings.name) as transformers:
            try:
                generation = transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
                declared.append(generation.eos_token_id)
            except (OSError, ValueError):
                declared.append(None)
    ids = {token for value in declared for token in (value if isinstance(value, list) else [value])}
    return tuple(sorted(token for token in ids if token is not None))


def context_length(config: Any) -> int | None:
    """The longest sequence that the model takes, or None if it has no limit."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, a token's rotation depends on the longest sequence beside it, so log-probabilities vary.
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "n_positions", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def weights_digest(name: str, revision: str | None = None) -> str:
    """Names a model's content, wherever it lies: a hash of its files, or its commit on the hub."""
    path = Path(name)
    if not path.exists():
        with _loading("model.name", name) as transformers:
            return Path(transformers.utils.cached_file(name, "config.json", revision=revision)).parent.name
    if (path / checksums.NAME).exists() and (damaged := checksums.first_damaged(path, _digest)):
        raise InputError(
            f"{damaged} is damaged: it is not as solorl wrote it. Restore it from a copy, or repeat the command that "
            f"wrote it. If you changed it on purpose, remove {path / checksums.NAME}."
        )
    files = sorted(path.iterdir()) if path.is_dir() else []
    kept = [file for file in files if file.suffix in _WEIGHT_SUFFIXES or file.name.endswith("config.json")]
    kept += [path] if path.is_file() else []
    return fingerprint([_digest(file) for file in kept])


def _digest(file: Path) -> str:
    return _cached_digest(file, file.stat().st_size, file.stat().st_ctime_ns)


@functools.cache
def _cached_digest(file: Path, size: int, changed: int) -> str:
    """Cached while the file stands unchanged, so that an experiment's runs hash a large model once."""
    return file_digest(file)
