"""torch's private kernels give the plain results, and are done without where they are missing."""

import pytest
import torch

from solorl.engine.kernels import attention, products
from solorl.records import Datum
from tests import tiny
from tests.engine.test_architectures import assert_matches_plain, on_both_kernels, open_learner, requests

needs_fbgemm = pytest.mark.skipif(not products._works(products._by_fbgemm), reason="this build of torch has no FBGEMM")


@needs_fbgemm
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [0.01, 0.3, 100.0])
@pytest.mark.parametrize("rows", [1, 13, 500])
def test_a_weight_held_in_16_bits_is_multiplied_as_exactly_as_in_float32(stored, spread, rows):
    torch.manual_seed(rows)
    weight, bias, inputs = (torch.randn(70, 300) * spread).to(stored).float(), torch.randn(70), torch.randn(rows, 300)
    exact = inputs.double() @ weight.double().T + bias
    error = torch.dist(products.pack_halved(weight, bias)(inputs).double(), exact)
    assert error < 5 * torch.finfo(torch.float32).eps * exact.norm()


@pytest.mark.parametrize(("stored", "spread"), [(torch.float32, 1.0), (torch.bfloat16, 1e-6), (torch.bfloat16, 1e6)])
def test_a_weight_that_16_bits_would_change_is_not_held_so(stored, spread):
    torch.manual_seed(0)
    assert products.pack_halved((torch.randn(70, 300) * spread).to(stored).float(), None) is None


@pytest.mark.parametrize("architecture", tiny.TUNED)
@on_both_kernels
def test_a_bfloat16_checkpoint_gives_plain_logprobs_and_gradients(architecture, native):
    assert_matches_plain(open_learner(architecture, stored=torch.bfloat16, native_kernels=native), requests())


@pytest.mark.parametrize("rank", [4, 0])
@on_both_kernels
def test_packed_weights_follow_an_update_and_the_starting_model_does_not(rank, native):
    learner = open_learner("llama", rank, stored=torch.bfloat16, native_kernels=native)
    datum = Datum((5, 6), (7, 8), (1, 1), (0, 0), ())
    before = learner.logprobs([datum], 1.0, initial=bool(rank))
    assert_matches_plain(learner, requests())
    learner.step(0.0, 1e-2)
    assert_matches_plain(learner, requests(1))
    assert (learner.logprobs([datum], 1.0, initial=bool(rank)) == before) == bool(rank)


@pytest.mark.parametrize("missing", [1, 2])
def test_decoding_goes_on_where_weights_cannot_be_packed(monkeypatch, missing):
    packers = [(torch.ops.quantized, "linear_prepack_fp16"), (torch.ops.mkldnn, "_reorder_linear_weight")]
    for library, name in packers[:missing]:
        monkeypatch.setattr(library, name, None)
    products._works.cache_clear()
    try:
        assert_matches_plain(open_learner("qwen2", stored=torch.bfloat16, native_kernels=False), requests())
        assert not products._works(products._by_fbgemm)
    finally:
        products._works.cache_clear()


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
def test_attention_without_the_fused_kernel_as_on_a_gpu_is_the_same(monkeypatch, architecture):
    monkeypatch.setattr(attention, "_FUSED", None)
    learner = open_learner(architecture, native_kernels=False)
    assert learner.describe()["path"] == "tuned"
    assert_matches_plain(learner, requests())
