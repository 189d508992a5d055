"""Outputs and gradients against float64, under windows that the Hopper kernels take.

In both passes, those are of 160 keys or more, with dilation groups of one length.
"""

import math

import pytest
import torch

from attention import reference
from attention.harness import PAIRS
from attention.test_layouts import LAYOUTS
from neighborhood.harness import GridData
from neighborhood.windows import Grid

LINE = Grid((700,), 300)
IMAGE = Grid((27, 29), (15, 20))
VIDEO = Grid((5, 11, 13), (3, 8, 10))

GRIDS = [
    Grid((64,), 64),
    Grid((1000,), 513),
    Grid((1111,), 400, stride=37, causal=True),
    Grid((2048,), 512, stride=256),
    Grid((900,), 200, dilation=3),
    Grid((1600,), 160, dilation=10),
    Grid((41, 45), 17),
    Grid((23, 37), (5, 7)),
    Grid((9, 10, 21), 3),
    Grid((50, 47), (40, 33), causal=(True, False)),
    Grid((48, 64), (16, 48), stride=16),
    Grid((38, 57), (14, 16), stride=(3, 5), dilation=(2, 3)),
    Grid((39, 41), 15, dilation=2),
    Grid((300, 3), (100, 3)),
    Grid((2, 400), (1, 200)),
    Grid((7, 18, 20), (5, 12, 12)),
    Grid((8, 16, 24), (4, 8, 24), stride=(4, 8, 8)),
    Grid((9, 15, 13), (4, 9, 7), stride=(3, 2, 1), causal=(True, False, True)),
    Grid((8, 18, 16), (3, 8, 8), dilation=2),
    Grid((30, 5, 6), (9, 5, 6)),
]


@pytest.mark.parametrize("grid", [LINE, IMAGE, VIDEO], ids=str)
def test_on_the_cpu(grid):
    GridData("cpu", grid, heads=2, kv_heads=1).with_extra_keys(70).with_d_lse().check()


@pytest.mark.gpu
class TestOnTheGpu:
    @PAIRS
    @pytest.mark.parametrize("grid", GRIDS, ids=str)
    def test_windows(self, grid, dtype, size):
        GridData("cuda", grid, batch=2, heads=2, size=size, dtype=dtype).check()

    @pytest.mark.parametrize("grid", [LINE, IMAGE, VIDEO], ids=str)
    @pytest.mark.parametrize("extra", [1, 128, 200])
    def test_extra_keys_and_shared_heads(self, gpu_backend, grid, extra):
        data = GridData(gpu_backend, grid, batch=2, heads=4, kv_heads=2, size=128)
        data.with_extra_keys(extra).with_d_lse().check()

    def test_many_extra_keys_beside_a_small_window(self, gpu_backend):
        GridData(gpu_backend, Grid((20, 21), 3), batch=2, heads=2, size=128).with_extra_keys(300).check()

    @pytest.mark.parametrize("grid", [LINE, IMAGE, VIDEO], ids=str)
    @pytest.mark.parametrize(("present", "extra"), [(None, 256), (0.8, 0), (0.002, 0), (0, 0), (0.5, 150)])
    def test_missing_keys_may_hold_nan(self, gpu_backend, grid, present, extra):
        data = GridData(gpu_backend, grid, batch=3, heads=2, kv_heads=1, size=128).with_d_lse()
        if present is not None:
            data.with_key_mask(present)
        if extra:
            data.with_extra_keys(extra, masked=True).extra_mask[0] = False
        data.check()

    @pytest.mark.parametrize("grid", [Grid((64, 64), 17), Grid((32, 32), 9), Grid((16, 16, 16), 7)], ids=str)
    @pytest.mark.parametrize("present", [0.8, 0.01])
    def test_missing_keys_where_warpgroups_skip_a_part_of_each_tile(self, grid, present):
        GridData("cuda", grid, batch=2, heads=2, kv_heads=1, size=128).with_key_mask(present).check()

    @pytest.mark.parametrize("scale", [0.01, 1, 0.0, -0.2])
    def test_scale_of_any_sign(self, gpu_backend, scale):
        GridData(gpu_backend, IMAGE, heads=2, size=128).check(scale=scale)

    @pytest.mark.parametrize("offset", [-300, 300])
    def test_all_scores_far_from_zero(self, gpu_backend, offset):
        """Boxes overhang the grid. Their padding has scores of 0, and so would win or overflow."""
        data = GridData(gpu_backend, VIDEO, size=128)
        data.q[..., 0] = offset / 8
        data.k[..., 0] = 8 * math.sqrt(128)
        data.check()

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("grid", [LINE, VIDEO], ids=str)
    def test_every_operand_in_one_layout(self, grid, layout):
        data = GridData("cuda", grid, batch=2, heads=4, kv_heads=2, size=64, dtype=torch.float16)
        data.with_extra_keys(30)
        for name in "q", "k", "v", "extra_k", "extra_v", "d_out":
            setattr(data, name, LAYOUTS[layout](getattr(data, name)))
        data.check()

    @pytest.mark.parametrize("grid", [IMAGE, VIDEO, Grid((30, 32), 15, dilation=2)], ids=str)
    def test_slices_of_packed_qkv_after_text(self, grid):
        data = GridData("cuda", grid, batch=2, heads=3, size=128).with_extra_keys(20)
        packed = data.randn(2, 20 + grid.tokens, 3, 3, 128)
        data.q, data.k, data.v = packed[:, 20:].unbind(2)
        _, data.extra_k, data.extra_v = packed[:, :20].unbind(2)
        data.check()

    def test_a_head_of_size_72_stays_out_of_the_next(self):
        data = GridData("cuda", IMAGE, heads=2, size=72)
        for x in data.q, data.k, data.v, data.d_out:
            x[:, :, 1] = math.nan
        results = {name: x[:, :1] if name == "lse" else x[:, :, :1] for name, x in data.run().items()}
        q, k, v, d_out = (x[:, :, :1] for x in (data.q, data.k, data.v, data.d_out))
        reference.check(results, q, k, v, (IMAGE.entries() >= 0)[None, None].cuda(), d_out=d_out)

    @pytest.mark.parametrize("grid", [LINE, IMAGE, VIDEO], ids=str)
    def test_many_work_items(self, gpu_backend, grid):
        """Over a thousand tiles in each pass, so that every SM takes many in turn."""
        GridData(gpu_backend, grid, batch=12, heads=16, kv_heads=8, size=128).with_extra_keys(40).check()
