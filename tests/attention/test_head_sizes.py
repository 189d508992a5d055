"""Outputs and gradients against float64, at the head sizes that have Hopper kernels of their own."""

import math

import pytest
import torch

from attention.harness import (
    Data,
    attention_with,
    deterministic_algorithms,
    random_bounds,
    random_lengths,
    repeat_while_other_streams_hold_some_sms,
)
from attention.test_layouts import LAYOUTS
from tilesieve import masks

pytestmark = pytest.mark.gpu

WIDE = [(192, 128), (256, 256), (512, 512), (576, 512)]


def sizes(pairs):
    return pytest.mark.parametrize(("size", "value_size"), pairs)


def documents(data, count=4):
    batch, tokens = data.q.shape[:2]
    return masks.documents(random_lengths(data.generator, batch, tokens, count), tokens=tokens, device="cuda")


@sizes([*((size, size) for size in range(8, 129, 8)), (24, 120), (128, 40), (48, 16), (136, 72), (160, 200)])
def test_multiples_of_eight_stay_within_their_heads(size, value_size):
    """Each head lies between channels of NaN, which a kernel that read a padded row would take in."""
    data = Data("cuda", 333, batch=2, heads=4, kv_heads=2, size=size, value_size=value_size).with_sink()
    for name in "q", "k", "v", "d_out":
        padded = torch.nn.functional.pad(getattr(data, name), (8, 8), value=math.nan)
        setattr(data, name, padded[..., 8:-8])
    data.check(documents(data))


@sizes([(72, 72), (24, 120), (32, 32)])
def test_multiples_of_eight_in_a_deterministic_pass(size, value_size):
    data = Data("cuda", 333, batch=2, heads=4, kv_heads=2, size=size, value_size=value_size)
    with deterministic_algorithms():
        data.check(documents(data))


def test_no_padded_copy_is_made():
    data = Data("cuda", 4096, heads=16, size=72)
    attend = attention_with(causal=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = attend(data.q, data.k, data.v, None)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + lse.nbytes + data.q.nbytes / 2


@sizes(WIDE)
class TestWideHeads:
    @pytest.mark.parametrize(("queries", "keys"), [(1, 1), (65, 63), (129, 81), (300, 517), (700, 97)])
    def test_causal(self, size, value_size, queries, keys):
        data = Data("cuda", queries, keys, batch=2, heads=4, kv_heads=2, size=size, value_size=value_size)
        data.with_sink().with_d_lse().check(causal=True)

    def test_long_enough_for_pairs_of_blocks(self, size, value_size):
        Data("cuda", 4225, 4400, heads=3, size=size, value_size=value_size).check(causal=True)

    @pytest.mark.parametrize("run", [1, 70, 300])
    def test_intervals(self, size, value_size, run):
        data = Data("cuda", 450, 650, batch=2, heads=4, kv_heads=1, size=size, value_size=value_size)
        data.check_intervals(random_bounds(data.generator, 2, 2, 450, 650, False, 4, run))

    def test_padding_may_hold_nan(self, size, value_size):
        data = Data("cuda", 300, batch=3, heads=2, size=size, value_size=value_size)
        keep = (torch.rand(3, 300, generator=data.generator) < torch.tensor([[0.8], [0.02], [0]])).cuda()
        mask = masks.key_padding(keep, causal=True)
        clean = data.check(mask)
        data.k[~keep] = data.v[~keep] = math.nan
        torch.testing.assert_close(data.run(mask), clean, rtol=0, atol=0)

    def test_many_work_items_beside_busy_streams(self, size, value_size):
        data = Data("cuda", 1000, batch=8, heads=16, kv_heads=8, size=size, value_size=value_size)
        mask = documents(data)
        repeat_while_other_streams_hold_some_sms(data, data.check(mask), attention_with(mask))

    def test_scores_that_keep_growing(self, size, value_size):
        data = Data("cuda", 200, 900, size=size, value_size=value_size)
        data.q[..., 0] = 4
        data.k[..., 0] = torch.linspace(0, 20 * math.sqrt(size), 900, device="cuda")[:, None]
        data.check(causal=True)

    def test_no_keys(self, size, value_size):
        Data("cuda", 70, 0, size=size, value_size=value_size).with_sink().check()


@sizes([(192, 128), (512, 512)])
def test_float16_with_a_softcap_and_no_mask(size, value_size):
    data = Data("cuda", 200, 333, heads=2, size=size, value_size=value_size, dtype=torch.float16)
    data.check(softcap=5.0, scale=0.2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_wide_heads_in_any_layout(layout):
    data = Data("cuda", 150, batch=2, heads=2, size=576, value_size=512)
    for name in "q", "k", "v", "d_out":
        setattr(data, name, LAYOUTS[layout](getattr(data, name)))
    data.check(causal=True)


@pytest.mark.parametrize("size", [512, 576])
def test_values_that_are_the_keys_first_channels(size):
    data = Data("cuda", 300, heads=8, kv_heads=1, size=size, value_size=512)
    data.v = data.k[..., :512]
    separate = data.check(causal=True)

    shared = data.k.clone().requires_grad_()
    attention_with(causal=True)(data.q, shared, shared[..., :512], None)[0].backward(data.d_out)
    both = separate["d_k"] + torch.nn.functional.pad(separate["d_v"], (0, size - 512))
    assert torch.equal(shared.grad, both)


@pytest.mark.sanitize
@sizes([(40, 88), (256, 256), (576, 512)])
def test_under_the_sanitizer(size, value_size):
    data = Data("cuda", 140, heads=2, kv_heads=1, size=size, value_size=value_size)
    mask = masks.key_padding(lengths=[131], tokens=140, causal=True, device="cuda")
    data.compare_on_the_cpu(data.differentiate(attention_with(mask)), mask.to_dense().cpu())
