"""Compiling the kernels on first use, and doing without them."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from solorl.engine import projections, tuned
from solorl.engine import selection as choice
from solorl.engine.kernels.native import library, rowwise
from tests import tiny
from tests.engine.test_architectures import assert_matches_plain, open_learner, requests
from tests.engine.test_memory import open_with


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """A library that has not been loaded yet, with an empty cache. Gives the cache's folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache/solorl"
    forget()


def forget():
    library.library.cache_clear()
    library.available.cache_clear()


def works():
    return rowwise.normalize(torch.ones(2), 0.0, torch.tensor([[3.0, -3.0]])).tolist() == [pytest.approx([1, -1])]


def test_kernels_are_compiled_once_and_again_if_their_file_is_damaged(fresh):
    assert works()
    (built,) = fresh.iterdir()
    whole, made = built.read_bytes(), built.stat().st_mtime_ns
    forget()
    assert works()
    assert built.stat().st_mtime_ns == made
    built.unlink()  # writing over a loaded library would crash this process
    built.write_bytes(whole[: len(whole) // 2])
    forget()
    assert works()
    assert whole in [path.read_bytes() for path in fresh.iterdir()]


def test_a_cache_that_cannot_be_written_is_done_without(fresh):
    fresh.parent.write_text("a file where the folder should be")
    assert works()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "cc --no-such-flag", "'unclosed"])
def test_without_a_compiler_training_goes_on_with_one_warning(fresh, monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    for _ in range(2):
        learner = open_learner("llama")
        assert learner.describe().items() >= {"path": "tuned", "kernels": "torch"}.items()
    assert_matches_plain(learner, requests())
    assert caplog.text.count("backend.native_kernels = false") == 1


def test_kernels_that_disagree_with_the_model_are_not_used(monkeypatch, caplog):
    monkeypatch.setattr(rowwise, "rotate", lambda query, key, cos, sin: (query, key))
    assert open_learner("llama").describe().items() >= {"path": "tuned", "kernels": "torch"}.items()
    assert "log-probabilities differ" in caplog.text


@pytest.mark.parametrize("rank", [4, 0])
def test_a_path_whose_backward_pass_alone_is_wrong_is_not_used(monkeypatch, caplog, rank):
    """Gemma 2 has a norm after its MLP, so the gradient needs an output that is played as zeros for other models."""

    def mistaken(*given):
        found = projections.fused_projections(*given)
        found[-1].final = True
        return found

    monkeypatch.setattr(tuned, "fused_projections", mistaken)
    learner = open_learner("gemma2", rank)
    assert learner.describe()["path"] == "batched"
    assert "gradients differ" in caplog.text
    assert all(weight.grad is None for weight in learner.weights.values())


def test_heads_of_a_size_that_the_kernels_lack_stay_on_the_tuned_path_without_a_warning(caplog):
    learner = open_with(tiny.model(head_dim=6))
    assert learner.describe().items() >= {"path": "tuned", "kernels": "torch"}.items()
    assert not caplog.records


def test_bad_luck_on_one_set_of_tokens_does_not_cost_a_model_its_path(monkeypatch):
    gaps = choice._gaps
    monkeypatch.setattr(choice, "_gaps", lambda *given: (1.0, 0.0) if given[1] == choice._STRIDES[0] else gaps(*given))
    assert open_learner("llama").describe()["kernels"] == "native"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's instruction sets")
@pytest.mark.parametrize("without", ["avx512f", "avx"])
def test_narrower_vectors_are_as_exact(tmp_path, without):
    settings = os.environ | {"CC": f"cc -mno-{without}", "XDG_CACHE_HOME": str(tmp_path)}
    tests = Path(__file__).with_name("test_arithmetic.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
