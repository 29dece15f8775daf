"""The file that stands in a checkpoint or in `final/` for weights that a server keeps."""

from pathlib import Path

from solorl import durable
from solorl.errors import InputError

# A folder's digest covers the files that end in config.json, so evaluations tell two runs apart by this one.
FILE = "tinker_config.json"


def write_paths(folder: Path, **paths: str) -> None:
    durable.write_json(folder / FILE, paths)


def read_path(folder: Path, key: str) -> str:
    paths = durable.read_json(folder / FILE) if (folder / FILE).is_file() else None
    if not isinstance(paths, dict) or not isinstance(paths.get(key), str):
        raise InputError(
            f'{folder} names no weights on a Tinker server. Give a tinker:// path, or set backend.type="local".'
        )
    return paths[key]


def path_of(weights: str, trains: bool) -> str:
    """`weights` is a tinker:// path, or a folder that a run on Tinker exported."""
    if weights.startswith("tinker://"):
        return weights
    return read_path(Path(weights), "state_path" if trains else "sampler_path")
