"""Each C kernel against float64, on seeded shapes that do and do not fill its vectors."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, silu
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from solorl.engine.kernels.native import library, products, rowwise
from solorl.engine.kernels.native.attention import TreeAttention
from solorl.engine.kernels.native.weights import packed_weight
from solorl.engine.tree import TokenTree

SEEDS = range(12)


def seeded(seed):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    return lambda *choices: choices[random.integers(len(choices))]


def assert_close(actual, exact, roundings=8):
    assert actual.shape == exact.shape
    assert torch.dist(actual.double(), exact) <= roundings * torch.finfo(torch.float32).eps * exact.norm() + 1e-6


def assert_same_function(ours, plain, *inputs, roundings=8):
    """In its values and in its gradients."""
    single, double = ([x.detach().to(kind).requires_grad_() for x in inputs] for kind in (torch.float32, torch.float64))
    actual, exact = ours(*single), plain(*double)
    assert_close(actual, exact, roundings)
    slope = torch.randn_like(actual)
    pairs = zip(torch.autograd.grad(actual, single, slope), torch.autograd.grad(exact, double, slope), strict=True)
    for pair in pairs:
        assert_close(*pair, roundings)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_packed_layer_with_lora_is_exact_whatever_the_other_rows_and_the_threads(seed, stored, set_threads):
    pick = seeded(seed)
    widths, depth = [pick(1, 20, 32, 64, 1300) for _ in range(pick(1, 3))], pick(1, 33, 300, 1100)
    weight, bias = torch.randn(sum(widths), depth).to(stored).float(), pick(None, torch.randn(sum(widths)))
    biases = None if bias is None else bias.split(widths)
    downs = [torch.randn(pick(1, 8, 40), depth) for _ in widths]
    ups = [torch.randn(width, len(down)) for width, down in zip(widths, downs, strict=True)]
    layer, inputs = products.PackedLinear(weight.split(widths), biases, True), torch.randn(pick(2, 7, 13, 411), depth)
    plain = inputs.double() @ weight.double().T + (0 if bias is None else bias)
    added = torch.cat([inputs.double() @ d.double().T @ u.double().T for d, u in zip(downs, ups, strict=True)], 1)
    layer.adapt(downs, ups)
    assert_close(whole := layer(inputs), plain + added, 8 + depth**0.5 / 4)  # a running sum's error grows so
    set_threads(pick(1, 3, 5))
    assert torch.equal(layer(inputs[1:]), whole[1:])
    layer.adapt([], [])
    assert_close(layer(inputs), plain)
    assert layer(inputs[:0]).shape == (0, sum(widths))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_product_is_exact_in_any_layout(seed, stored):
    pick = seeded(seed)
    rows, depth, columns = pick(0, 1, 11, 500), pick(0, 1, 70, 600), pick(1, 32, 64, 150)
    for left in torch.randn(rows, depth), torch.randn(depth, rows + 3).T[3:]:
        rights = [torch.randn(depth, columns + 5)[:, 5:], torch.randn(columns, depth).T]
        for right in rights + [packed_weight(each.to(stored), False) for each in rights if depth]:
            exact, start = left.double() @ right.double(), torch.randn(rows, columns)
            assert_close(products.matmul(left, right), exact)
            assert_close(products.matmul(left, right, start.clone()), exact + start)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_rounded_product_is_the_exact_one_of_rounded_factors_whatever_the_other_rows(seed, stored, set_threads):
    def rounded(factor):
        return (factor.bfloat16() if library.multiplies_bfloat16() else factor).double()

    pick = seeded(seed)
    rows, depth, columns = pick(2, 11, 70, 500), pick(1, 33, 64, 600, 2080), pick(1, 32, 64, 150)
    weight = torch.randn(depth, columns).to(stored).float()
    layer = products.PackedLinear([weight.T], None, True, rounds=True)
    ways = [layer, *(partial(products.matmul, right=r, rounds=True) for r in (weight, packed_weight(weight, False)))]
    for left, multiply in product([torch.randn(rows, depth), torch.randn(depth, rows).T], ways):
        assert_close(whole := multiply(left), rounded(left) @ rounded(weight))
        set_threads(pick(1, 3))
        assert torch.equal(multiply(left[-1:]), whole[-1:])


def test_a_tensor_of_another_type_or_width_is_refused_and_not_read():
    layer = products.PackedLinear([torch.randn(4, 8)], None, True)
    with pytest.raises(TypeError, match="bfloat16"):
        layer(torch.ones(3, 8, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="8 inputs"):
        layer(torch.ones(4, 6))


@pytest.mark.parametrize("seed", range(24))
def test_attention_over_a_tree_is_attention_under_the_mask_of_ancestors(seed, set_threads):
    pick = seeded(seed)
    set_threads(pick(1, 2, 3))
    stem = tuple(range(pick(0, 3, 150)))
    tree = TokenTree([(*stem, *(pick(0, 1) for _ in range(pick(1, 4, 40)))) for _ in range(pick(1, 9))])
    groups, sharing, size = pick(1, 3), pick(1, 3, 20), pick(8, 24, 64)
    window, cap = pick(None, 1, 70), pick(None, 2.0)
    nodes = np.arange(len(tree))
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends)
    visible &= tree.positions[:, None] - tree.positions < (window or np.inf)

    def plain(query, key, value):
        scores = query @ key.repeat_interleave(sharing, 1).mT * 0.3
        scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(~torch.tensor(visible), -torch.inf)
        return (scores.softmax(-1) @ value.repeat_interleave(sharing, 1)).transpose(1, 2)

    query, key = torch.randn(1, len(tree), groups * sharing, size), torch.randn(1, groups, len(tree), size)
    inputs = query.transpose(1, 2), key, torch.randn_like(key)
    ours = TreeAttention(tree)
    # With one visible key, the queries' exact gradient is zero, and rounding has nothing to be relative to.
    shift = lambda attend: lambda q, k, v: attend(q, k, v) + (q.sum(1) + k.sum(1))[:, :, None]  # noqa: E731
    assert_same_function(shift(lambda *x: ours(0, *x, 0.3, window, cap)), shift(plain), *inputs, roundings=16)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_querys_attention_has_the_same_bits_whatever_is_beside_it(seed):
    pick = seeded(seed)
    sequences = [(*range(pick(1, 70)), *(pick(0, 1) for _ in range(pick(1, 4, 50)))) for _ in range(pick(2, 9))]
    tree, window, sharing = TokenTree(sequences), pick(None, 40), pick(1, 3)
    states = [torch.randn(1, heads, len(tree), 24) for heads in (2 * sharing, 2, 2)]
    together, path = TreeAttention(tree)(0, *states, 0.3, window, None), tree.paths[0]
    alone = TreeAttention(TokenTree(sequences[:1]))(0, *(each[:, :, path] for each in states), 0.3, window, None)
    assert torch.equal(alone, together[:, path])


def test_attention_with_huge_scores_is_finite_and_takes_the_best_key():
    tree, keys = TokenTree([tuple(range(200))]), -torch.arange(200.0)[None, None, :, None].repeat(1, 1, 1, 8)
    values = torch.randn(1, 1, 200, 8)
    output = TreeAttention(tree)(0, torch.full((1, 1, 200, 8), 1e3), keys, values, 1.0, None, None)
    assert_close(output[0, :, 0], values[0, 0, :1].double().expand(200, 8))


@pytest.mark.parametrize("seed", SEEDS)
def test_norms_gates_and_rotations_are_exact(seed):
    pick = seeded(seed)
    rows, width, spread = pick(1, 5, 70), pick(2, 16, 50, 576), pick(0.01, 1.0, 100.0)
    gain, inputs = torch.randn(width), spread * torch.randn(1, rows, 2 * width)
    assert_same_function(
        lambda x, gain: rowwise.normalize(gain, 1e-5, x[..., :width]) + x[..., :width] / spread,
        lambda x, gain: torch.rms_norm(x[..., :width], [width], gain, 1e-5) + x[..., :width] / spread,
        inputs,
        gain,
    )
    for curve, plain in (rowwise.SILU, silu), (rowwise.GELU_TANH, partial(gelu, approximate="tanh")):
        gated = partial(rowwise.gate, curve=curve), lambda gates, ups, plain=plain: plain(gates) * ups
        assert_same_function(*gated, *inputs.chunk(2, 2))
    angles = torch.randn(1, rows, pick(1, width // 2)).repeat(1, 1, 2)
    turning = [
        lambda q, k, turn=turn: torch.cat(turn(q, k, angles.cos(), angles.sin()), 1)
        for turn in (rowwise.rotate, apply_rotary_pos_emb)
    ]
    assert_same_function(*turning, torch.randn(1, rows, 3, width).transpose(1, 2), torch.randn(1, 1, rows, width))


def test_nan_is_never_hidden():
    ones = torch.ones(1, 1, 3, 8)
    spoilt = ones.index_fill(2, torch.tensor(1), torch.nan)
    attended = TreeAttention(TokenTree([(1, 2, 3)]))(0, ones, spoilt, ones, 1.0, None, None)
    assert attended[0, :, 0, 0].isnan().tolist() == [False, True, True]
    assert rowwise.gate(spoilt[0], ones[0])[0, :, 0].isnan().tolist() == [False, True, False]
