"""Small random BitMambas, and a plain loop that computes one from its tensors in NumPy."""

import numpy as np
import torch
from scipy.special import expit, softmax

from solorl.models.bitmamba.configuration_bitmamba import BitMambaConfig
from solorl.models.bitmamba.modeling_bitmamba import BitMambaForCausalLM
from tests import tiny

HYBRID = dict(hidden_size=64, num_hidden_layers=3, attention_layers=[1], num_attention_heads=8)


def model(seed=0, **shape):
    defaults = dict(vocab_size=len(tiny.VOCABULARY), hidden_size=32, num_hidden_layers=2, head_dim=16, state_size=8)
    torch.manual_seed(seed)
    return BitMambaForCausalLM(BitMambaConfig(**defaults | shape)).eval()


def save_checkpoint(folder, made, tokenizer=None):
    """Write a `.pt` file and a tokenizer, and return the [model] table that names them."""
    torch.save({"step": 7, "model_state_dict": made.state_dict()}, folder / "model.pt")
    (tokenizer or tiny.tokenizer()).save_pretrained(folder / "tokenizer")
    return {"name": str(folder / "model.pt"), "tokenizer": str(folder / "tokenizer")}


def plain_logits(made, ids):
    """One token at a time, in float64, sharing no code with the model."""
    weights = {name: tensor.double().numpy() for name, tensor in made.state_dict().items()}
    hidden = weights["tok_embeddings.weight"][ids]
    for layer in range(made.config.num_hidden_layers):
        own = {name.split(".", 2)[2]: w for name, w in weights.items() if name.startswith(f"layers.{layer}.")}
        block = _attention if "q_proj.weight" in own else _mamba
        hidden = hidden + np.array(list(block(own, [_rms(row, own["norm.weight"]) for row in hidden])))
    return np.array([_bitlinear(_rms(row, weights["norm.weight"]), weights["output.weight"]) for row in hidden])


def _rms(vector, gain):
    return gain * vector / np.sqrt(np.mean(vector**2) + 1e-6)


def _bitlinear(vector, weight):
    normed = (vector - vector.mean()) / np.sqrt(vector.var() + 1e-5)
    scale = 127 / max(abs(normed).max(), 1e-5)
    ternary = np.sign(weight) * (abs(weight) >= max(abs(weight).mean(), 1e-5) / 2)
    return ternary @ (np.round(normed * scale).clip(-128, 127) / scale)


def _mamba(own, rows):
    heads, inner, taps = len(own["D"]), len(own["out_norm.weight"]), own["conv1d.weight"][:, 0]
    window, state = np.zeros(taps.shape), 0.0
    for row in rows:
        z, xbc, dt = np.split(_bitlinear(row, own["in_proj.weight"]), [inner, inner + len(taps)])
        window = np.column_stack([window[:, 1:], xbc])
        convolved = (window * taps).sum(1) + own["conv1d.bias"]
        x, bc = np.split(convolved * expit(convolved), [inner])
        x, (b, c) = x.reshape(heads, -1), np.split(bc, 2)
        step = np.logaddexp(0, dt + own["dt_bias"])[:, None, None]
        state = np.exp(-step * np.exp(own["A_log"])[:, None, None]) * state + step * x[:, :, None] * b
        y = (state @ c + own["D"][:, None] * x).ravel() * z * expit(z)
        yield _bitlinear(_rms(y, own["out_norm.weight"]), own["out_proj.weight"])


def _attention(own, rows):
    size = len(own["k_proj.weight"]) // 4
    q, k, v = (np.array([_bitlinear(r, own[f"{n}_proj.weight"]).reshape(-1, size) for r in rows]) for n in "qkv")
    for end in range(1, len(rows) + 1):
        served = [(query, head * 4 // q.shape[1]) for head, query in enumerate(q[end - 1])]
        heads = [softmax(k[:end, shared] @ query / size**0.5) @ v[:end, shared] for query, shared in served]
        yield _bitlinear(np.concatenate(heads), own["o_proj.weight"])
