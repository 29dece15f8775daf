import pytest

import solorl
from solorl.errors import InputError
from tests.backends.tinker.served import on_tinker


@pytest.mark.parametrize(
    ("overrides", "way_out"),
    [
        (dict(baseline__type="probe"), 'baseline.type = "kernel"'),
        (dict(optimizer__type="muon"), 'optimizer.type = "adamw"'),
        (dict(model__lora_rank=0), "model.lora_rank = 64"),
        (dict(model__lora_alpha=8), "model.lora_alpha = 32"),
        (dict(backend__base_url=""), "give an address like"),
        (dict(backend__api_key_env="UNSET_VARIABLE"), "UNSET_VARIABLE is not set"),
        (dict(backend__headers_env={"Modal-Key": "UNSET_VARIABLE"}), "UNSET_VARIABLE is not set"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(proxy, tiny_model, tmp_path, overrides, way_out):
    with pytest.raises(InputError, match=way_out):
        solorl.train(on_tinker(tiny_model, proxy, **overrides), tmp_path / "run")
    assert not proxy.calls
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key", ["api_key_env", "headers_env", "base_url", "api_key"])
def test_a_secret_written_into_the_recipe_is_refused_and_not_repeated(proxy, tiny_model, tmp_path, key):
    values = {"headers_env": {"Modal-Key": "wk-hunter"}, "base_url": proxy.url.replace("//", "//me:hunter@")}
    with pytest.raises(InputError, match=f"backend.{key}") as raised:
        solorl.train(on_tinker(tiny_model, proxy, **{f"backend__{key}": values.get(key, "tml-hunter")}), tmp_path)
    assert "hunter" not in str(raised.value)
