"""Small runs on a server, and the weights that it keeps for them."""

import json

from safetensors.numpy import load_file

from tests import runs


def on_tinker(model, proxy, **overrides):
    backend = {"type": "tinker", "base_url": proxy.url, "busy_waits": [0.01] * 3}
    return runs.recipe(model, backend=backend, **overrides)


def served_weights(run, state):
    path = json.loads((run / "final/tinker_config.json").read_text())["sampler_path"]
    return load_file(state / path.removeprefix("tinker://").replace(":", "_") / "adapter_model.safetensors")
