import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.backends.contract")

# Nothing that the tests start may report to an outside host.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    TINKER_BASE_URL="http://127.0.0.1:9",
    TINKER_TELEMETRY="0",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

THOROUGH = """
    backends/local/test_spare backends/tinker/test_faults backends/tinker/test_runs backends/vllm/test_faults
    backends/vllm/test_lag engine/native/test_library engine/test_architectures engine/test_bursts engine/test_gpu
    engine/test_tape engine/test_turns experiments/test_looks experiments/test_sweep models/bitmamba/test_recipe
    preflight/test_preflight reporting/test_trackers tasks/files/test_limits test_guides test_own_code
    training/test_episodes training/test_learning training/test_origin training/test_session training/test_validation
    training/test_warm_start training/test_weights
"""
"""Left to `make test-slow`, so that `make test` ends within five minutes on two cores."""


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests are of the CPU's paths


def pytest_itemcollected(item):
    if item.path.relative_to(Path(__file__).parent).with_suffix("").as_posix() in THOROUGH.split():
        item.add_marker("thorough")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("it needs a GPU, and -m gpu")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data. A file missing from it fails the test that reads it."""
    if not os.environ.get("SOLORL_SHARED"):
        pytest.skip("SOLORL_SHARED is not set")
    return Path(os.environ["SOLORL_SHARED"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with its tokenizer. Do not change it."""
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny-llama"))
