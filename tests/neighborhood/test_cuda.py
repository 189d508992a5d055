"""Streams, graphs, memory, busy SMs, and the small cases that run under compute-sanitizer."""

import pytest
import torch

import tilesieve
from attention.harness import CYCLES_PER_MILLISECOND, repeat_while_other_streams_hold_some_sms
from neighborhood.harness import GridData, JointData
from neighborhood.test_unfused import our_scores, our_sum, with_gradients
from neighborhood.windows import Grid

pytestmark = pytest.mark.gpu

SMALL = Grid((13, 19), 5, dilation=(2, 1))
LARGE = Grid((5, 11, 13), (3, 8, 10))
BOTH_KERNELS = pytest.mark.parametrize(("grid", "size"), [(SMALL, 32), (LARGE, 128)], ids=str)


@BOTH_KERNELS
def test_work_goes_to_the_current_stream(grid, size):
    """The inputs arrive late on a side stream, so a kernel on any other would read NaN."""
    data, late = (GridData("cuda", grid, heads=2, size=size).with_extra_keys(9) for _ in range(2))
    data.run()
    for x in late.tensors().values():
        x.fill_(torch.nan)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100 * CYCLES_PER_MILLISECOND)
        for name, x in late.tensors().items():
            x.copy_(getattr(data, name))
        results = late.differentiate(late.attention())
    torch.cuda.synchronize()
    data.compare(results)


def replays(data, step):
    """Yields a captured step's results for new values. Capture proves that nothing waits for the host."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        for x in data.tensors().values():
            x.copy_(data.randn(*x.shape) if x.is_floating_point() else x.roll(1, 0))
        graph.replay()
        yield results


@BOTH_KERNELS
def test_graph_capture(grid, size):
    data = GridData("cuda", grid, batch=2, heads=2, size=size).with_key_mask().with_extra_keys(9, masked=True)
    if grid is SMALL:
        data.with_bias()
    for results in replays(data, lambda: data.differentiate(data.attention())):
        data.compare(results)


def test_graph_capture_of_joint_attention():
    data = JointData("cuda", LARGE, 40, [40, 7, 0], batch=3, heads=2)
    for results in replays(data, lambda: data.differentiate(data.attention())):
        data.compare(results)


def test_graph_capture_of_the_unfused_operators():
    data = GridData("cuda", SMALL, heads=2).with_bias()

    def both(grid, q, k, v):
        return our_sum(grid, our_scores(grid, q, k, data.bias), v)

    def step():
        return with_gradients(both, SMALL, [data.q, data.k, data.v], data.d_out)

    for results in replays(data, step):
        torch.testing.assert_close(results, step(), rtol=0, atol=0)


@pytest.mark.parametrize(("window", "size"), [(3, 32), ((6, 12, 12), 128)], ids=str)
def test_the_forward_pass_over_sliced_qkv_needs_no_tensor_sized_scratch(window, size):
    q, k, v = torch.zeros(1, 10, 30, 52, 3, 8, size, dtype=torch.bfloat16, device="cuda").unbind(-3)
    text = q[:, 0, 0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tilesieve.neighborhood_attention(q, k, v, window, extra_k=text, extra_v=text)
    assert torch.cuda.max_memory_allocated() - before < 1.3 * q.nbytes


@BOTH_KERNELS
def test_repeated_runs_beside_busy_streams(grid, size):
    data = GridData("cuda", grid, batch=4, heads=16, kv_heads=8, size=size).with_extra_keys(40)
    repeat_while_other_streams_hold_some_sms(data, data.check(), data.attention())


@pytest.mark.parametrize("feature", [None, GridData.with_bias, GridData.with_key_mask])
def test_blocks_that_take_several_heads_in_turn(feature):
    """Many more tiles than the GPU has room for, and a number of heads that no number of turns divides."""
    data = GridData("cuda", SMALL, batch=67, heads=6, kv_heads=3)
    if feature:
        feature(data)
    data.check()


@pytest.mark.sanitize
class TestUnderTheSanitizer:
    """Between them, these launch every kind of kernel. They allocate at exact sizes, with no guard bytes."""

    @staticmethod
    def check(data):
        data.compare_on_the_cpu(data.differentiate(data.attention()))

    def test_a_large_window_with_missing_and_extra_keys(self, gpu_backend):
        data = GridData(gpu_backend, Grid((3, 9, 11), (3, 8, 9)), heads=2, kv_heads=1, size=128)
        self.check(data.with_key_mask().with_extra_keys(5, masked=True))

    def test_a_large_dilated_window_on_one_axis(self):
        self.check(GridData("cuda", Grid((400,), 170, dilation=2), size=64, dtype=torch.float16))

    def test_a_small_window(self):
        self.check(GridData("cuda", SMALL, heads=2))

    def test_a_small_window_with_a_bias_and_extra_keys(self):
        self.check(GridData("cuda", SMALL, heads=2).with_bias().with_extra_keys(3).with_d_lse())

    def test_rows_that_are_not_aligned(self):
        self.check(GridData("cuda", SMALL, heads=2, size=3, value_size=50, dtype=torch.float16))

    def test_the_unfused_products_in_float32(self):
        grid = Grid((45,), 5, dilation=2, causal=True)

        def both(grid, q, k, v):
            return our_sum(grid, our_scores(grid, q, k), v)

        gpu, cpu = (
            with_gradients(both, grid, [data.q, data.k, data.v], data.d_out)
            for data in (
                GridData(device, grid, heads=2, size=12, dtype=torch.float32) for device in ("cuda", "cpu")
            )
        )
        torch.testing.assert_close(gpu, cpu, rtol=1e-4, atol=1e-3, check_device=False)
