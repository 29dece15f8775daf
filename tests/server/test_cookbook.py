"""A client that we did not write: tinker-cookbook's `math_rl` recipe."""

import os
import subprocess
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests import runs, tiny
from tests.server.client import folder_of
from tests.server.serving import in_thread

COOKBOOK = "tinker-cookbook[math-rl]==0.6.1"
DATA_CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: train.jsonl}
  - {split: test, path: test.jsonl}
---
"""


@pytest.fixture
def cookbook_python(pytestconfig):
    """An environment that sees this one's packages, torch among them, and gets only what they lack."""
    folder = pytestconfig.cache.mkdir("tinker-cookbook")
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    Path(packages, "outer.pth").write_text(sysconfig.get_path("purelib"))
    python, pins = folder / "bin/python", [f"{name}=={version(name)}" for name in ("torch", "tinker", "transformers")]
    install = ["install", "--quiet", "--no-compile", "--disable-pip-version-check", COOKBOOK, *pins]
    subprocess.run([python, "-m", "pip", *install], check=True)
    return python


@pytest.mark.slow
def test_math_rl_trains_and_resumes_after_a_restart(cookbook_python, shared, tmp_path):
    (data := tmp_path / "openai/gsm8k").mkdir(parents=True)
    (data / "README.md").write_text(DATA_CARD)
    for name in ("train.jsonl", "test.jsonl"):
        (data / name).symlink_to(shared / "data/gsm8k" / name)
    # Some tokens are a whole box and some end a turn, so that a random model's rewards differ and give a gradient.
    model, tokenizer = tmp_path / "model", tiny.tokenizer()
    tokenizer.add_tokens([f"\\boxed{{{number}}}" for number in range(40)])
    tokenizer.add_tokens([f"{number}\n\nUser:" for number in range(40)])
    tiny.save(model, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)

    def train(steps):
        with in_thread(str(model), tmp_path / "state") as server:
            options = (
                f"env=gsm8k model_name={model} renderer_name=role_colon base_url={server.url} log_path=log lora_rank=4 "
                "loss_fn=importance_sampling learning_rate=1e-2 groups_per_batch=3 group_size=8 max_tokens=12 "
                f"eval_every=0 save_every=1 max_steps={steps} behavior_if_log_dir_exists=resume"
            )
            offline = dict(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", TINKER_TELEMETRY="0", WANDB_MODE="disabled")
            own = dict(TINKER_BASE_URL=server.url, TINKER_API_KEY="tml-dummy", HF_HOME=str(tmp_path / "hub"))
            command = [cookbook_python, Path(__file__).with_name("cookbook_launcher.py"), *options.split()]
            done = subprocess.run(command, cwd=tmp_path, env=os.environ | offline | own, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        folder = folder_of(server, runs.rows(tmp_path / "log/checkpoints.jsonl")[-1]["state_path"])
        taken = {float(value) for key, value in load_file(folder / "optimizer.safetensors").items() if "/step" in key}
        weights = load_file(folder / "adapter_model.safetensors")
        return taken, sum(abs(weight).sum() for name, weight in weights.items() if "lora_B" in name)

    (first_steps, first_size), (second_steps, second_size) = train(2), train(4)
    assert (first_steps, second_steps) == ({2}, {4})
    assert 0 < first_size < second_size
    metrics = [row for row in runs.rows(tmp_path / "log/metrics.jsonl") if "progress/batch" in row]
    assert [row["progress/batch"] for row in metrics] == [0, 1, 2, 3]
    assert max(abs(row["optim/kl_sample_train_v1"]) for row in metrics) < 1e-4
