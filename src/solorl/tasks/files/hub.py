"""Reads data sets of the `datasets` library, from the Hugging Face hub or from memory."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from solorl.errors import InputError, missing_extra
from solorl.tasks.files.layout import needed_columns
from solorl.tasks.files.reading import Reading, Row, Table
from solorl.terminal import one_line

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[^@:/]+))?(?:@(?P<split>[^@/]+))?", re.ASCII)
MAX_DOWNLOAD = 2 << 30
"""Bytes. Of a larger Parquet data set only the needed columns are fetched, and nothing is cached."""


def hub_table(source: str, reading: Reading) -> Table:
    origin = one_line(source)
    address = HUB_NAME.fullmatch(re.sub("^hf://(datasets/(?=.+/))?", "", source))
    if not address:
        raise InputError(
            f"{origin} does not name a data set. Write hf://owner/name, with :config and @split if needed."
        )
    subject = origin if source.startswith("hf://") else f"{origin}: no such file or folder. As a hub data set, it"
    try:
        import datasets
        from huggingface_hub import HfApi
    except ImportError:
        raise missing_extra(subject, "hub") from None
    name, config, split = address["name"], address["config"], address["split"] or reading.split
    try:
        if not source.startswith("hf://") and not datasets.config.HF_HUB_OFFLINE:
            # This may be a mistyped path, so ask once: `datasets` retries an unreachable hub for half a minute.
            HfApi(endpoint=datasets.config.HF_ENDPOINT).dataset_info(name, timeout=5)
        builder = datasets.load_dataset_builder(name, config)
        splits = list(builder.info.splits or builder.config.data_files or ())
        if not address["split"] and len(splits) == 1 and splits != [split]:
            split = str(splits[0])
            reading.note(origin, f"its only split is '{split}', which is read")
        if (builder.info.download_size or 0) > MAX_DOWNLOAD and builder.name == "parquet" and builder.info.features:
            columns = needed_columns(list(builder.info.features), origin, reading)
            dataset = datasets.load_dataset(name, config, split=split, streaming=True, columns=columns)
        else:
            dataset = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # The library raises types of its own, of the hub's client and of each reader.
        raise InputError(
            f"{subject} cannot be loaded ({one_line(str(error).strip()[:400])}). Check the name and the connection; "
            f"a configuration and a split are written hf://{name}:config@split."
        ) from error
    return dataset_table(dataset, origin, reading)


def dataset_table(dataset: Any, origin: str, reading: Reading) -> Table:
    """A `datasets.Dataset` or `IterableDataset`."""
    if reading.options.adapt_prompts and getattr(dataset, "format", {}).get("type") == "custom":
        reading.adaptations.add("transform")
        return Table(origin, lambda: _transformed_rows(dataset, origin))

    def rows() -> Iterator[Row]:
        names = dataset.column_names
        chosen = dataset.select_columns(needed_columns(names, origin, reading)) if names else dataset
        narrow = [name for name, kind in (chosen.features or {}).items() if getattr(kind, "dtype", "") == "float32"]
        number = 0
        for batch in chosen.with_format(None).iter(batch_size=8 if reading.glancing else 256):
            batch |= {name: np.array(batch[name], np.float32) for name in narrow}  # So that 0.1 prints as 0.1.
            for values in zip(*batch.values(), strict=True):
                number += 1
                yield number, dict(zip(batch, values, strict=True))

    return Table(origin, rows, selective=hasattr(dataset, "format"))  # A stream is not started twice.


def _transformed_rows(dataset: Any, origin: str) -> Iterator[Row]:
    """Each as `dataset[index]` shows it. The transform may need any column, and add others."""
    for index in range(len(dataset)):
        try:
            row = dataset[index]
        except Exception as error:
            reason = f"{type(error).__name__}: {one_line(str(error)[:200])}"
            raise InputError(
                f"{origin}, row {index + 1}: its transform raised {reason}. Mend the transform."
            ) from error
        yield index + 1, row
