"""Every block of the README and the guides, in order, on a tiny model. A block after "as `NAME`:" is that file."""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from solorl.cli.main import app
from tests import tiny
from tests.backends.ray.conftest import isolated  # noqa: F401
from tests.backends.vllm.standin import StandIn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "examples/README.md"]
GUIDES = [page for page in PAGES if page.parent.name == "guides" or page.parent == ROOT]
BLOCK = re.compile(r"(?:as\s`(?P<file>[\w.]+)`:\n\n)?```(?P<language>\w*)\n(?P<text>.*?)```", re.DOTALL)
SMALL = ["steps=2", "rollouts=16", "sampling.max_tokens=3", "task.eval_size=4"]
ELSEWHERE = ("make test", "pip install")
"""The first is what runs this, and `test_installed.py` runs the second."""


class Reader:
    def __init__(self, model, servers):
        self.model, self.servers, self.url = model, servers, "http://127.0.0.1:8000"

    def follow(self, file, language, text):
        text = re.sub(r"HuggingFaceTB/[\w.-]+", self.model, text).replace("http://127.0.0.1:8000", self.url)
        if file:
            Path(file).write_text(re.sub(r"(?m)^(steps|amount) = \d+", r"\1 = 1", text))
        elif language == "python":
            exec(text, {})
        else:
            assert language == "sh"
            for line in text.replace("\\\n", "").splitlines():
                self.run(shlex.split(line, comments=True))

    def run(self, words):
        if words == ["make", "run"]:
            shown = subprocess.run(["make", "--dry-run", "run"], cwd=ROOT, check=True, capture_output=True, text=True)
            self.run(["solorl", *re.search(r"bin/solorl (.*)", shown.stdout)[1].split(), "budget.amount=0.1"])
        elif words[0] == "solorl":
            small = [f"model.name={self.model}", *SMALL] if words[1] in ("train", "compare", "sweep") else []
            result = CliRunner().invoke(app, [*words[1:], *small], catch_exceptions=False)
            assert result.exit_code == 0, f"{words}\n{result.output}"
        elif "serve" in words:
            model, *flags = [word for word in words[words.index("serve") + 1 :] if word not in ("--host", "127.0.0.1")]
            self.servers.callback((server := StandIn()).kill)
            self.url = server.start(model, *flags).url
        elif not " ".join(words).startswith(ELSEWHERE):
            subprocess.run(words, check=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem == "scale")) for page in GUIDES]
)
def test_every_block_runs(page, model, tmp_path, monkeypatch, request):
    if "backend.type=ray" in page.read_text():
        request.getfixturevalue("isolated")
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    with ExitStack() as servers:
        reader = Reader(model, servers)
        for block in BLOCK.finditer(page.read_text()):
            reader.follow(**block.groupdict())
    for named in re.findall(r"`(runs/[\w/.]+)`", page.read_text()):
        assert Path(named).exists()
    assert any(Path("runs").rglob("final"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
