import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from solorl.backends.local.muon import orthogonalize
from solorl.backends.local.optimizers import build_optimizer, load_state, state_tensors
from solorl.backends.local.policy import add_lora
from solorl.backends.settings import OptimizerSettings
from solorl.errors import InputError
from tests import tiny
from tests.models.bitmamba import small

MUON = OptimizerSettings(type="muon", lr=0.01, weight_decay=0.01)


def orthogonalized_in_float64(matrix):
    """Newton-Schulz is a polynomial in the singular values."""
    left, values, right = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def routed_names(model):
    names = {id(weight): name for name, weight in model.named_parameters()}
    return [{names[id(weight)] for weight in group["params"]} for group in build_optimizer(model, MUON).param_groups]


@pytest.mark.parametrize("shape", [(5, 17), (17, 5), (1, 8)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e6])
def test_orthogonalizing_matches_float64_at_any_scale(shape, scale):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(orthogonalize(matrix * scale), orthogonalized_in_float64(matrix), atol=1e-4)


def test_a_zero_gradient_gives_no_step():
    assert not orthogonalize(torch.zeros(3, 4)).any()


def test_muon_steps_each_kind_of_weight_by_its_own_rule():
    model = small.model(**small.HYBRID)
    twin = dict(copy.deepcopy(model).named_parameters())
    matrices = {name: np.zeros(twin[name].shape) for name in twin if name.endswith("_proj.weight")}
    slow = [name for name in twin if name.endswith((".A_log", ".D", ".dt_bias"))]
    others = [name for name in twin if name not in matrices and name not in slow]
    optimizers = [
        build_optimizer(model, MUON),
        torch.optim.Adam([twin[name] for name in slow], 0.001, MUON.betas),
        torch.optim.AdamW([twin[name] for name in others], 0.01, MUON.betas, weight_decay=0.01),
    ]
    for _ in range(3):
        for name, weight in model.named_parameters():
            weight.grad = torch.randn_like(weight)
            twin[name].grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        for name in matrices:
            matrices[name] = 0.95 * matrices[name] + twin[name].grad.numpy()
            twin[name].data -= 0.01 * torch.tensor(orthogonalized_in_float64(matrices[name]))
    torch.testing.assert_close(dict(model.named_parameters()), twin, atol=1e-6, rtol=1e-6)


def test_position_embeddings_and_a_tied_head_stay_with_adamw():
    matrices, _, others = routed_names(tiny.model("gpt2"))
    assert {"transformer.wte.weight", "transformer.wpe.weight"} < others
    assert "transformer.h.0.attn.c_attn.weight" in matrices


def test_with_lora_only_the_factors_are_stepped():
    matrices, state_space, others = routed_names(add_lora(small.model(), 4, 8, 0))
    assert len(matrices) == 8 and all(".lora_" in name for name in matrices)
    assert not state_space and not others


class Counting(torch.optim.SGD):
    """Keeps Python's numbers in its state, as many optimizers outside PyTorch do."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].update(count=2**40 + 1, product=0.1, average=torch.ones_like(weight), unset=None)


def test_the_numbers_in_an_optimizers_state_are_restored_exactly():
    layer, settings = torch.nn.Linear(2, 1, bias=False), OptimizerSettings(type=f"{__file__}:Counting")
    saved, restored, weights = build_optimizer(layer, settings), build_optimizer(layer, settings), {"w": layer.weight}
    saved.step()
    load_state(restored, weights, load(save(state_tensors(saved, weights))))
    state = restored.state[layer.weight]
    assert state.pop("average").tolist() == [[1, 1]]
    assert {key: repr(value) for key, value in state.items()} == {"count": str(2**40 + 1), "product": "0.1"}


@pytest.mark.parametrize("name", ["torch.nn:Linear", "math:pi", "torch.nn:Identity"])
def test_what_is_no_optimizer_is_refused(name):
    with pytest.raises(InputError, match=f"optimizer.type: {name} must take"):
        build_optimizer(torch.nn.Linear(2, 1), OptimizerSettings(type=name))
