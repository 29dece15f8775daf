"""Writes the stored run beside this file: `python -m tests.training.format1.write`.

Once format 1 is released, the run is never written again: it stands for the folders that users have.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

from solorl.training.session import RunSession
from tests import runs, tiny
from tests.training.folders import Killed, train

HERE = Path(__file__).resolve().parent


def main():
    for name in ("model", "run"):
        shutil.rmtree(HERE / name, ignore_errors=True)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=4)
    tiny.save(
        HERE / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, tie_word_embeddings=True, **heads
    )
    runs.write_problems(HERE / "problems.jsonl", runs.problems(12))

    def update(session, batch, real=RunSession.update):
        if batch.step == 4:
            raise Killed
        return real(session, batch)

    with mock.patch.object(RunSession, "update", update), suppress(Killed):
        train(HERE / "recipe.toml", HERE / "run")
    manifest = HERE / "run/manifest.json"
    manifest.write_text(manifest.read_text().replace(f"{HERE}/", ""))
    (HERE / "run/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
