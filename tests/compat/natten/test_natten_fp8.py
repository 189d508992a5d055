import pytest
import torch

import tilesieve
from compat.natten.definitions import attend, normal, window_mask
from tilesieve.compat import natten

E4M3, E5M2 = FORMATS = torch.float8_e4m3fn, torch.float8_e5m2
each_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def quantised(dtype, *shapes, device="cpu"):
    return [x.detach().to(dtype) for x in normal(*shapes, device=device)]


def assert_rounded_from(results, exact, dtype):
    """The output may be a step of its format away, and a row's weights may have been rounded to e4m3."""
    (out, lse), (exact_out, exact_lse) = results, exact
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    errors = (out.cpu().double() - exact_out).norm(dim=-1) / exact_out.norm(dim=-1)
    assert errors.max() < torch.finfo(dtype).eps / 2
    torch.testing.assert_close(lse.cpu().double(), exact_lse, atol=2e-2, rtol=0)


def exactly(*tensors):
    return [x.cpu().double() for x in tensors]


@each_format
def test_neighborhoods_with_additional_keys(device, dtype):
    tensors = quantised(dtype, *[(2, 9, 10, 2, 128)] * 3, *[(2, 5, 2, 128)] * 2, device=device)
    results = natten.na2d(*tensors[:3], 7, 1, 1, False, None, *tensors[3:], return_lse=True)
    q, k, v, more_k, more_v = exactly(*tensors)
    visible = torch.cat([window_mask((9, 10), 7), torch.ones(90, 5, dtype=torch.bool)], 1)
    k, v = torch.cat([k.flatten(1, 2), more_k], 1), torch.cat([v.flatten(1, 2), more_v], 1)
    assert_rounded_from(results, attend(q, k, v, visible), dtype)


@each_format
def test_dense_attention(device, dtype):
    tensors = quantised(dtype, (2, 40, 2, 128), *[(2, 70, 2, 128)] * 2, device=device)
    results = natten.attention(*tensors, is_causal=True, return_lse=True)
    assert_rounded_from(results, attend(*exactly(*tensors), torch.ones(40, 70).tril().bool()), dtype)


@each_format
def test_a_merge_keeps_the_format(dtype):
    outs, lse = quantised(dtype, *[(1, 6, 2, 128)] * 2), torch.zeros(1, 6, 2)
    mean = sum(exactly(*outs)) / 2
    assert natten.merge_attentions(outs, [lse, lse])[0].double().equal(mean.to(dtype).double())


def test_an_average_that_rounding_lifts_past_the_largest_e4m3_is_not_nan(monkeypatch):
    (x,) = quantised(E4M3, (1, 4, 1, 16))
    monkeypatch.setattr(tilesieve, "attention", lambda *_, **__: (torch.tensor([-472, 472]).bfloat16(), None))
    assert natten.attention(x, x, x).tolist() == [-448, 448]


@each_format
def test_gradients_and_mixed_dtypes_are_refused(dtype):
    (x,) = quantised(dtype, (1, 8, 1, 16))
    with pytest.raises(ValueError, match=r"key has dtype torch\.bfloat16"):
        natten.na1d(x, x.bfloat16(), x, 3)
    with pytest.raises(ValueError, match=r"value has dtype torch\.float8"):
        natten.attention(x.bfloat16(), x.bfloat16(), x)
    with pytest.raises(ValueError, match="dtype"):
        natten.functional.na1d_qk(x.transpose(1, 2), x.transpose(1, 2), 3)
    learned = x.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="query requires a gradient"):
        natten.na1d(learned, x, x, 3)
    with torch.no_grad():
        assert natten.na1d(learned, x, x, 3).dtype == dtype
