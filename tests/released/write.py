"""Wrote `files/`, under solorl 0.1.0 (commit 7125d5d) and Python 3.11: `python -m tests.released.write`.

They stand for the folders that users have, and are never written again.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import tinker

import solorl
from solorl.training.session import RunSession
from tests import runs, tiny
from tests.server import client, serving
from tests.training.folders import Killed

FILES = Path(__file__).resolve().with_name("files")


def stop_before_update(arm, step, recipe, out):
    def update(session, batch, real=RunSession.update):
        if session.journal.folder.match(f"{out}/{arm}/seed-0/journal") and batch.step == step:
            raise Killed
        return real(session, batch)

    with mock.patch.object(RunSession, "update", update), suppress(Killed):
        solorl.compare(recipe, out, quiet=True)


def write_server_state():
    with (
        serving.in_thread("model", Path("state")) as server,
        tinker.ServiceClient(base_url=server.url, api_key="tml-dummy") as sdk,
    ):
        trainer = sdk.create_lora_training_client("model", 2, seed=0, train_unembed=False).result()
        client.train_once(trainer)
        record = {
            "state_path": trainer.save_state("saved").result().path,
            "sampler_path": trainer.save_weights_for_sampler("saved").result().path,
            "logprobs": client.outputs(trainer).tolist(),
            "logprobs_after_a_step": client.outputs(client.train_once(trainer)).tolist(),
        }
    Path("state.json").write_text(json.dumps(record, indent=2) + "\n")


def make_portable():
    for path in [*FILES.rglob("report.html"), *FILES.rglob(".lock")]:
        path.unlink()
    for path in FILES.rglob("*.json"):
        path.write_text(path.read_text().replace(f"{FILES}/", ""))


def main():
    os.environ["TINKER_TELEMETRY"] = "0"
    os.chdir(FILES)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    tiny.save("model", hidden_size=16, intermediate_size=16, num_hidden_layers=1, tie_word_embeddings=True, **heads)
    runs.write_problems("problems.jsonl", runs.problems(12))

    solorl.train("recipe.toml", "run", quiet=True)
    make_portable()  # now, since the evaluation hashes the adapter's files
    solorl.evaluate("recipe.toml", "evaluation", weights="run", quiet=True)
    # The first arm is finished, and the third has not begun. The second has a checkpoint, a later commit and a batch.
    stop_before_update("kernel", 4, "recipe.toml", "half-experiment")
    solorl.compare("recipe.toml", shutil.copytree("half-experiment", "experiment"), quiet=True)
    stop_before_update("mean", 1, "dataclass.toml", "dataclass-experiment")
    solorl.evaluate("dataclass.toml", "dataclass-evaluation", quiet=True)
    write_server_state()
    make_portable()


if __name__ == "__main__":
    main()
