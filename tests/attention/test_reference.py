"""The yardstick itself: it agrees with PyTorch, admits a correct 16-bit kernel, and catches small faults."""

import pytest
import torch

from attention import emulation, reference
from attention.harness import Data


def test_the_reference_agrees_with_pytorchs_attention():
    data = Data("cpu", 30, batch=2, heads=4, kv_heads=2, size=8, dtype=torch.float64)
    heads_first = (x.transpose(1, 2) for x in (data.q, data.k, data.v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    out, _ = reference.attention(data.q, data.k, data.v, reference.causal(30, 30))
    torch.testing.assert_close(out, expected.transpose(1, 2))


def emulate(data, visible, scale=None, softcap=None):
    inputs, options = (
        (data.q, data.k, data.v, visible),
        {"sink": data.sink, "scale": scale, "softcap": softcap},
    )
    out, lse = emulation.forward(*inputs, **options)
    gradients = emulation.backward(*inputs, out, lse, data.d_out, data.d_lse, **options)
    return {"out": out, "lse": lse, **dict(zip(["d_q", "d_k", "d_v", "d_sink"], gradients, strict=True))}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"scale": 1.0}, {"scale": 0.5, "softcap": 20.0}], ids=str)
@pytest.mark.parametrize(("batch", "tokens"), [(300, 2), (2, 200)])
def test_a_correct_kernel_passes(batch, tokens, options, dtype):
    data = (
        Data("cpu", tokens, batch=batch, heads=2, kv_heads=1, size=64, dtype=dtype).with_sink().with_d_lse()
    )
    data.compare(emulate(data, reference.causal(tokens, tokens), **options), causal=True, **options)


@pytest.mark.parametrize("name", ["out", "d_q", "d_k", "d_v"])
@pytest.mark.parametrize("factor", [1.04, torch.nan])
def test_one_wrong_row_fails_and_is_named(name, factor):
    data = Data("cpu", 200, batch=2, heads=2, dtype=torch.bfloat16).with_sink()
    results = emulate(data, None)
    results[name][1, 77, 0] *= factor
    with pytest.raises(AssertionError, match=rf"{name}: 1 of 800 rows.*\n  batch 1 head 0 rows 77;"):
        data.compare(results)


def test_one_wrongly_hidden_pair_fails():
    data = Data("cpu", 200, dtype=torch.bfloat16).with_sink()
    visible = reference.causal(200, 200)
    visible[0, 0, 128, 128] = False
    with pytest.raises(AssertionError, match=r"lse: 1 of 200 rows.*\n  batch 0 head 0 rows 128;"):
        data.compare(emulate(data, visible), causal=True)
