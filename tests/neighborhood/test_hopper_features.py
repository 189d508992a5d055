"""Neighborhoods on the Hopper kernels, under a deterministic backward pass and with other head sizes."""

import pytest

from attention.harness import deterministic_algorithms
from attention.test_deterministic import assert_repeats_its_bits
from neighborhood.harness import GridData
from neighborhood.test_large_windows import IMAGE, LINE, VIDEO
from neighborhood.windows import Grid

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "grid", [LINE, IMAGE, VIDEO, Grid((38, 57), (14, 16), stride=(3, 5), dilation=(2, 3))], ids=str
)
def test_a_hundred_deterministic_runs_with_extra_and_missing_keys(grid):
    data = GridData("cuda", grid, batch=2, heads=4, kv_heads=2, size=128)
    data.with_key_mask(0.8).with_extra_keys(150, masked=True).with_d_lse()
    with deterministic_algorithms():
        assert_repeats_its_bits(data, data.check(), data.attention())


def test_deterministic_where_warpgroups_skip_a_part_of_each_tile():
    with deterministic_algorithms():
        GridData("cuda", Grid((64, 64), 17), heads=2, kv_heads=1, size=128).with_key_mask(0.8).check()


@pytest.mark.parametrize(("size", "value_size"), [(80, 48), (192, 128), (256, 256), (512, 512)])
@pytest.mark.parametrize("missing", [False, True])
def test_head_sizes(size, value_size, missing):
    data = GridData("cuda", IMAGE, batch=2, heads=4, kv_heads=2, size=size, value_size=value_size)
    if missing:
        data.with_key_mask(0.8).with_extra_keys(150, masked=True)
    data.check()
