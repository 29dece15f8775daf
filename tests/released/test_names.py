"""Import paths, routes, defaults and stored fields of solorl 0.1.0. Add to them freely; a change breaks somebody."""

import json
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name

import httpx
import pytest

from solorl.recipes.loading import load_recipe
from tests.server import serving

PATHS = {
    "solorl": "__version__ Recipe.to_json",
    "solorl.algorithms.baselines": "Baseline Prediction",
    "solorl.algorithms.baselines.base": "Baseline Prediction",
    "solorl.algorithms.curricula": "Curriculum.draw",
    "solorl.backends.protocol": "Decoding Learner Request Sample Sampler Status Update UpdateResult",
    "solorl.backends.settings": "BackendSettings.open Blueprint OptimizerSettings",
    "solorl.cli.main": "main",
    "solorl.errors": "BackendBusy BackendError InputError ModelLost RewardError RunError SolorlError Stopped",
    "solorl.experiments.evidence": "judge",
    "solorl.experiments.scores": "Scores read_scores",
    "solorl.experiments.verdict": "Comparison decide",
    "solorl.models.settings": "ModelSettings",
    "solorl.records": "Datum Features Loss Message Problem Record Reply Rollout Score StopReason Tokens derive_seed",
    "solorl.results": "CheckResult ExperimentResult RunResult",
}
FIELDS = {
    "algorithms.baselines:Prediction": "values scales diagnostics",
    "backends.protocol:Decoding": "max_tokens temperature stop_ids prompt_logprob state_positions for_update",
    "backends.protocol:Request": "prompt_ids seed",
    "backends.protocol:Sample": "sampled_ids logprobs stop_reason features",
    "backends.protocol:Update": "datums loss temperature lr sampled_with",
    "backends.protocol:UpdateResult": "loss gradient_norm logprobs finite",
    "backends.settings:Blueprint": "model optimizer seed weights",
    "records:Datum": "prompt_ids sampled_ids action_mask sampler_logprobs advantages",
    "records:Features": "prompt_logprob states",
    "records:Loss": "type low high",
    "records:Rollout": (
        "problem_id step group prompt_ids sampled_ids action_mask sampler_logprobs stop_reason score features "
        "question text reference"
    ),
    "records:Score": "reward correct terms prediction error",
}
ROUTES = {
    "GET": "samplers/x healthz get_server_capabilities",
    "POST": (
        "asample retrieve_future forward_backward optim_step save_weights save_weights_for_sampler "
        "save_weights_external create_model load_weights get_info create_sampling_session create_session "
        "session_heartbeat sessions/x/finish client/config client/dynamic_config telemetry"
    ),
    "DELETE": "training_runs/x/checkpoints/weights/y",
}
RECIPES = json.loads(Path(__file__).with_name("recipes.json").read_text())
"""Each as it is given, and as 0.1.0 filled it in."""


@pytest.mark.parametrize("module", PATHS)
def test_import_paths(module):
    assert all(resolve_name(f"{module}:{name}") is not None for name in PATHS[module].split())


@pytest.mark.parametrize("path", FIELDS)
def test_records_begin_with_their_released_fields(path):
    released = FIELDS[path].split()
    assert [field.name for field in fields(resolve_name(f"solorl.{path}"))][: len(released)] == released


def test_routes(tiny_model, tmp_path):
    with serving.in_thread(tiny_model, tmp_path) as server:

        def is_known(method, route):
            return "does not support" not in httpx.request(method, f"{server.url}/api/v1/{route}").text

        assert not is_known("POST", "no_such_route")
        for method, routes in ROUTES.items():
            assert [route for route in routes.split() if not is_known(method, route)] == []


def as_released(found, released):
    """Without the keys that came later."""
    return {key: as_released(found[key], released[key]) for key in released} if isinstance(released, dict) else found


@pytest.mark.parametrize("name", RECIPES)
def test_defaults_and_built_in_recipes(name):
    given, released = RECIPES[name]
    assert as_released(json.loads(json.dumps(load_recipe(given).to_json())), released) == released
