"""Lists the data files that a path, folder or glob stands for."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from solorl.errors import InputError
from solorl.tasks.files.reading import Reading, listed, quoted
from solorl.terminal import one_line

DATA_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|pq|xls[xm]?|ods|arrow|feather)(\.(gz|bz2|xz|zst))?$", re.I)
_COMPANION = re.compile(r"(readme|licen[cs]e|citation)\b.*|(dataset_infos?|dataset_dict|state)\.json", re.I)
_LITTER = re.compile(r"\.|~\$|__MACOSX$|__pycache__$|(Thumbs\.db|desktop\.ini)$")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def is_glob(name: str) -> bool:
    return re.search(r"[*?]|\[.+\]", name) is not None


def data_files(path: Path, reading: Reading) -> list[Path]:
    """The files in sorted order, each once however many links lead to it."""
    name = one_line(str(path))
    if path.is_file():
        return [path]
    if path.is_dir():
        if (path / "dataset_dict.json").is_file():
            return data_files(_saved_split(path, reading.split), reading)
        matches = [path]
    elif path.exists():
        raise InputError(f"{name} is a pipe or a device, which cannot be read twice. Save the data to a file.")
    elif not (matches := _glob(path) if is_glob(str(path)) else []):
        raise no_such_path(path)

    found: dict[Path, Path] = {}
    others = []
    for match in matches:
        inside = [item for folder in _folders(match) for item in _entries(folder)] if match.is_dir() else [match]
        for file in inside:
            if file.is_dir() or _COMPANION.fullmatch(file.name):
                continue
            # A pattern that spells out a suffix asks for such files, whatever the suffix.
            if DATA_FILE.search(file.name) or (file is match and path.suffix and not is_glob(path.suffix)):
                if not file.is_file():
                    raise InputError(f"{one_line(str(file))} is a broken link or no ordinary file. Remove it.")
                found.setdefault(file.resolve(), file)
            else:
                others.append(file.name)
    if not found:
        instead = f", only {listed(others, 5)}" if others else ""
        raise InputError(f"{name} has no JSON, CSV, TSV, Parquet or xlsx files{instead}. Name the data file itself.")
    if others:
        reading.note(name, f"left out for their suffixes: {listed(dict.fromkeys(others), 5)}")
    files = sorted(found.values())
    splits = {word for file in files for word in _SPLIT.findall(str(file).lower())[-1:]}
    if "train" in splits and len(splits) > 1:
        reading.note(name, "its training and test files are all read as one set; a glob such as 'train*' picks some")
    return files


def no_such_path(path: Path) -> InputError:
    name = one_line(str(path))
    if is_glob(name):
        return InputError(f"{name} matches no file. Check the pattern.")
    for wrong in (path, *path.parents):
        if wrong.parent.is_dir():
            siblings = [entry.name for entry in _entries(wrong.parent)]
            if close := difflib.get_close_matches(wrong.name, siblings, n=1):
                meant = wrong.parent / close[0] / path.relative_to(wrong)
                return InputError(f"{name}: no such file or folder. Did you mean {quoted(meant, 200)}?")
            break
    return InputError(f"{name}: no such file or folder. Check the path.")


def _saved_split(folder: Path, split: str) -> Path:
    if not (folder / split).is_dir():
        splits = listed(entry.name for entry in _entries(folder) if entry.is_dir())
        raise InputError(f"{one_line(str(folder))} has no split {quoted(split)}. Name one of its folders: {splits}.")
    return folder / split


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _LITTER.match(entry.name))


def _folders(root: Path) -> Iterator[Path]:
    """`root` and the folders below it. A link is followed once, and never to a folder above `root`."""
    seen = set(root.resolve().parents)
    pending = [root]
    while pending:
        folder = pending.pop()
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            yield folder
            pending += [entry for entry in reversed(_entries(folder)) if entry.is_dir()]


def _glob(path: Path) -> list[Path]:
    """The pattern begins below the last folder that exists, so `data [v2]` is a name."""
    from wcmatch import glob

    root = next(folder for folder in path.parents if folder.is_dir())
    found = glob.glob(path.relative_to(root).as_posix(), root_dir=root, flags=glob.GLOBSTAR | glob.IGNORECASE)
    return sorted(root / name for name in found if not any(map(_LITTER.match, Path(name).parts)))
