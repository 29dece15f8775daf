"""Installed from a wheel and from a git URL, and run outside the checkout, solorl trains, chats and exports."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests import tiny

ROOT = Path(__file__).parents[1]
QUESTION = "A table for Ann on Friday at 7 pm."
pytestmark = pytest.mark.slow


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_whole_chain_runs(source, tmp_path):
    """The dependencies are this environment's. The code comes from the installed files alone."""
    pip, site, project = (sys.executable, "-m", "pip"), tmp_path / "site", tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (given,) = tmp_path.glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *words.split(), cwd=project)
        given = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, given)
    shutil.rmtree(project)

    work = shutil.copytree(ROOT / "examples/text_to_json", tmp_path / "work")
    outside = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}}
    assert run(sys.executable, "-c", "import solorl; print(solorl.__file__)", **outside).startswith(str(site))
    solorl, base = site / "bin/solorl", tiny.save(tmp_path / "base", max_position_embeddings=512)
    small = [f"model.name={base}", "steps=1", "rollouts=8", "task.eval_size=2", "warm_start.lr=1e-2"]
    run(solorl, "train", "recipe.toml", "--out", "run", *small, **outside)
    assert "native" in (work / "run/manifest.json").read_text() and (work / "run/report.html").exists()
    reply = run(solorl, "chat", "run", QUESTION, **outside)
    run(solorl, "export", "run", "--out", "model", **outside)

    system = "Reply with JSON: name, guests, day (mon to sun) and hour (0 to 23)."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "model")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    ids = transformers.AutoModelForCausalLM.from_pretrained(work / "model").generate(**prompt, max_new_tokens=36)
    assert reply.strip()
    assert reply.strip() == tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip()
