"""The warp-level kernels: forced where Hopper's would run, and with what only they take."""

import math

import pytest
import torch

from attention.harness import (
    INTERVAL_FORMS,
    PAIRS,
    Data,
    attention_with,
    deterministic_algorithms,
    random_bounds,
)
from attention.test_layouts import LAYOUTS
from attention.test_masked import BUILDERS
from attention.test_pitfalls import check_unseen_keys_have_no_effect
from tilesieve import masks

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["warp-level"], indirect=True)]


@PAIRS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (17, 17), (64, 64), (129, 129), (385, 385), (1, 700), (80, 400), (600, 130)]
)
def test_lengths(backend, queries, keys, causal, dtype, size):
    Data(backend, queries, keys, batch=2, heads=4, kv_heads=2, size=size, dtype=dtype).check(causal=causal)


@pytest.mark.parametrize("run", [1, 256])
@pytest.mark.parametrize(("queries", "keys"), [(520, 520), (200, 650), (650, 200)])
@pytest.mark.parametrize(("causal", "columns"), INTERVAL_FORMS)
def test_interval_forms(backend, causal, columns, queries, keys, run):
    """Query heads that share a KV head have different masks."""
    data = Data(backend, queries, keys, batch=2, heads=6, kv_heads=2).with_sink().with_d_lse()
    data.check_intervals(
        random_bounds(data.generator, 2, 3, queries, keys, causal, columns, run), causal=causal
    )


@pytest.mark.parametrize("size", [120, 128])
@pytest.mark.parametrize(("queries", "keys"), [(520, 520), (65, 650), (650, 257)])
@pytest.mark.parametrize(("causal", "columns"), INTERVAL_FORMS)
def test_summed_dq(backend, causal, columns, queries, keys, size):
    """Query heads that share a KV head share their mask too, so one kernel takes all five products."""
    data = Data(backend, queries, keys, batch=2, heads=6, kv_heads=2, size=size).with_sink().with_d_lse()
    data.check_intervals(
        random_bounds(data.generator, 2, 2, queries, keys, causal, columns, 90), causal=causal
    )


def test_deterministic_gradients_repeat_their_bits(backend):
    data = Data(backend, 1500, heads=8)
    with deterministic_algorithms():
        first = data.check()
        for _ in range(10):
            assert all(map(torch.equal, first.values(), data.differentiate(attention_with()).values()))


@PAIRS
@pytest.mark.parametrize("builder", BUILDERS)
def test_builders(backend, builder, dtype, size):
    Data(backend, 700, batch=2, heads=2, kv_heads=1, size=size, dtype=dtype).check(
        BUILDERS[builder](device=backend)
    )


@pytest.mark.parametrize(
    "options", [{"softcap": 4.0, "scale": 0.3}, {"scale": -0.1}, {"scale": 0.0}], ids=str
)
def test_score_options(backend, options):
    data = Data(backend, 330, 400, heads=2).with_sink().with_d_lse()
    data.check_intervals(random_bounds(data.generator, 1, 2, 330, 400, False, 2, run=70), **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [
        (torch.float32, 12, 12),
        (torch.float32, 128, 128),
        (torch.float16, 3, 50),
        (torch.bfloat16, 80, 80),
        (torch.bfloat16, 192, 128),
        (torch.bfloat16, 576, 512),
    ],
    ids=str,
)
def test_other_dtypes_and_sizes(backend, dtype, size, value_size, masked):
    data = Data(backend, 270, 300, heads=2, kv_heads=1, size=size, value_size=value_size, dtype=dtype)
    if masked:
        data.with_sink().check_intervals(random_bounds(data.generator, 1, 2, 270, 300, False, 2, run=50))
    else:
        data.with_d_lse().check(causal=True)


@pytest.mark.parametrize("size", [100, 200, 320, 576])
def test_sizes_that_only_these_kernels_take(backend, size):
    Data(backend, 270, 300, heads=2, kv_heads=1, size=size).check(causal=True)


def test_heads_that_leave_room_for_one_stage_at_a_time(backend):
    """An H100 comes to that in float32, as a GPU with 99 KB does in 16 bits."""
    large = torch.cuda.get_device_properties().shared_memory_per_block_optin > 200 << 10
    data = Data(
        backend, 200, 150, heads=2, kv_heads=1, size=576, dtype=torch.float32 if large else torch.float16
    )
    data.check(causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_operand_in_one_layout(backend, layout):
    data = Data(backend, 150, 200, batch=2, heads=4, kv_heads=2, size=64, dtype=torch.float16)
    data.q, data.k, data.v, data.d_out = map(LAYOUTS[layout], (data.q, data.k, data.v, data.d_out))
    data.check(causal=True)


def test_nan_in_padded_keys_has_no_effect(backend):
    data = Data(backend, 600, batch=3, heads=4, kv_heads=2)
    token = torch.arange(600)
    keep = torch.stack([token < 333, torch.rand(600, generator=data.generator) < 0.7, token < 0]).to(backend)
    check_unseen_keys_have_no_effect(data, masks.key_padding(keep), keep)


@pytest.mark.parametrize("offset", [-300, 300])
def test_all_scores_far_from_zero(backend, offset):
    data = Data(backend, 130, 200)
    data.q[..., 0] = offset / 8
    data.k[..., 0] = 8 * math.sqrt(128)
    data.check()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_tensors(backend, batch, queries, keys):
    results = Data(backend, queries, keys, batch=batch, heads=4, kv_heads=2).with_sink().run(causal=True)
    assert not any(x.any() for name, x in results.items() if name != "lse")
    assert results["lse"].isfinite().all()


def test_a_batch_past_the_limit_of_a_grid_axis(backend):
    Data(backend, 2, 3, batch=70_000, size=64, dtype=torch.float16).check(causal=True)
