"""Streams, graphs, busy SMs, huge tensors, and the small cases that run under compute-sanitizer."""

import math
import os
import subprocess
import sys

import pytest
import torch

from attention.harness import CYCLES_PER_MILLISECOND
from norm.calls import Call
from norm.harness import CLUSTER, LANES, ROW_INPUTS, STREAMED, WARPS, Data, assert_same_bits, strided
from tilesieve._native import library

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16, torch.bfloat16
NO_EXPERTS = None, None, None, None, 0  # scores, offsets, ids, expert_map, first_expert


@pytest.mark.parametrize("operator", ["add", "grouped"])
def test_work_goes_to_the_current_stream(operator):
    """The inputs arrive late on a side stream, so a kernel on any other would read NaN."""
    data = Data("cuda", operator, 37, WARPS)
    expected = data.check()
    rows = {name: tensor.clone() for name, tensor in data.inputs().items() if name in ROW_INPUTS}
    for name in rows:
        getattr(data, name).fill_(math.nan)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100 * CYCLES_PER_MILLISECOND)
        for name, tensor in rows.items():
            getattr(data, name).copy_(tensor)
        results = data.launch()
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def capture_and_replay():
    """Capture also proves that nothing waits for the host. Each replay has new values and new groups."""
    problems = Data("cuda", "add", 9, CLUSTER), Data("cuda", "grouped", 9, LANES)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [data.launch() for data in problems]
    for seed, counts in enumerate([[1, 5, 3], [0, 2, 0]], start=1):
        fresh = (
            Data("cuda", "add", 9, CLUSTER, seed=seed),
            Data("cuda", "grouped", 9, LANES, seed=seed).with_groups(counts, first_expert=1),
        )
        for data, new in zip(problems, fresh, strict=True):
            new.avoid_the_clamps_edge()
            for name, tensor in new.inputs().items():
                getattr(data, name).copy_(tensor)
        graph.replay()
        for new, each in zip(fresh, results, strict=True):
            new.compare(each)


def test_graph_capture_as_the_first_call_of_a_process():
    script = "from norm.test_cuda import capture_and_replay; capture_and_replay()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=180)


@pytest.mark.parametrize(("rows", "width"), [(5000, LANES), (600, WARPS), (9, CLUSTER)])
def test_a_chain_of_calls_that_overlap(rows, width):
    """Each kernel may start before the last has ended. Here it reads or overwrites what that one used."""
    native = library()

    def chain(after_each_call):
        rms, poly = (Data("cuda", operator, rows, width, dtypes=BF16) for operator in ("rms", "poly"))
        x, y, d_out = rms.x, poly.x, rms.d_out / 64
        scales, weights, biases = (
            [each, torch.empty_like(each)] for each in (rms.weight, poly.weight, poly.bias)
        )
        sizes = native.rms_norm_backward_workspace(x), native.poly_norm_backward_workspace(x)
        scratch = torch.empty(max(sizes), dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(20 * CYCLES_PER_MILLISECOND)  # so that the calls queue up
        for old, new in 4 * [(0, 1), (1, 0)]:
            poly_norm = None, weights[old], biases[old], *NO_EXPERTS, 1e-6, None
            poly_gradients = d_out, x, None, weights[new], biases[new], None
            for function, *arguments in (
                (native.rms_norm_forward, x, scales[old], 1e-6, y),
                (native.rms_norm_backward, y, scales[old], 1e-6, d_out, None, x, scales[new], scratch),
                (native.rms_norm_forward, x, scales[new], 1e-6, y),
                (native.poly_norm_backward, y, *poly_norm, *poly_gradients, scratch),
                (native.poly_norm_forward, x, None, weights[new], biases[new], *poly_norm[3:], True, y),
                (native.rms_norm_forward, y, None, 1e-6, x),
            ):
                function(*arguments)
                after_each_call()
        return {"x": x, "y": y, "scale": scales[0], "weight": weights[0], "bias": biases[0]}

    expected = chain(torch.cuda.synchronize)
    assert all(each.isfinite().all() and each.any() for each in expected.values())
    assert_same_bits(chain(lambda: None), expected)


@pytest.mark.parametrize(
    ("operator", "rows", "width"),
    [("rms", 20000, 128), ("add", 1500, WARPS), ("add", 200, CLUSTER), ("grouped", 200, CLUSTER)],
)
def test_repeated_runs_beside_busy_streams(operator, rows, width):
    """A persistent kernel must not count on all its blocks running together, as it cannot beside NCCL."""
    data = Data("cuda", operator, rows, width)
    expected = data.check()
    others = [torch.cuda.Stream() for _ in range(8)]
    matrix = torch.ones(2048, 2048, dtype=torch.float16, device="cuda")
    torch.cuda.synchronize()
    for repeat in range(10):
        for index, stream in enumerate(others):
            with torch.cuda.stream(stream):
                torch.cuda._sleep((index + repeat) % 4 * CYCLES_PER_MILLISECOND // 4)
                matrix @ matrix
        assert_same_bits(data.launch(), expected)
    torch.cuda.synchronize()


@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize(
    ("dtype", "rows", "width"), [(torch.bfloat16, 2**23 + 16, 256), (torch.float16, 4194305, 512)], ids=str
)
def test_more_than_two_to_the_31_elements(dtype, rows, width):
    """Only the last row is not zero, and each call must give that back."""
    native = library()
    x = torch.zeros(rows, width, dtype=dtype, device="cuda")
    x[-1] = 1
    out = torch.full_like(x, math.nan)

    def check_and_poison():
        assert (out[-1] == 1).all()
        assert [float(extreme) for extreme in out[:-1].aminmax()] == [0, 0]
        out.fill_(math.nan)

    weight, d_weight = x[-1].clone(), x[0] + math.nan
    native.rms_norm_forward(x, weight, 1e-6, out)
    check_and_poison()
    scratch = torch.empty(native.rms_norm_backward_workspace(x), dtype=torch.uint8, device="cuda")
    native.rms_norm_backward(x, weight, 1e-6, x, x, out, d_weight, scratch)
    check_and_poison()
    assert (d_weight == 1).all()
    weights, bias = x.new_tensor([0.25, 0.25, 0.5]), x.new_zeros(1)
    native.poly_norm_forward(x, None, weights, bias, *NO_EXPERTS, 1e-6, None, True, out)
    check_and_poison()


@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize("strides", [(2**31 + 8, 256, 1), (256, 2**31 + 8, 1)], ids=["outer", "inner"])
def test_a_huge_stride(strides):
    Data("cuda", "rms", 2, 2, LANES, dtypes=BF16).lay_out(strided(*strides), "x", "d_x").check()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("operator", "rows", "width"),
    [
        pytest.param("add", 37, 7, id="lanes, one element at a time"),
        pytest.param("poly", 4100, 8, id="lanes, and terms summed in two steps"),
        pytest.param("gated", 5, 128, id="lanes, gated"),
        pytest.param("rms", 1100, 1288, id="warps, for two rounds"),
        pytest.param("grouped", 9, 1290, id="warps, in narrow pieces, with two sums"),
        pytest.param("rms", 70, 16392, id="clusters, for two rounds"),
        pytest.param("grouped", 8, 16392, id="clusters, with two sums"),
        pytest.param("rms", 1, STREAMED, id="streamed"),
    ],
)
def test_under_the_sanitizer(operator, rows, width):
    """Between them, these take every path. They allocate at exact sizes, with no guard bytes."""
    data = Data("cuda", operator, rows, width, guard=0)
    data.avoid_the_clamps_edge("cpu")
    data.compare(data.launch(), "cpu")


@pytest.mark.sanitize
@pytest.mark.parametrize("operator", ["add", "poly", "grouped"])
def test_the_operators_under_the_sanitizer(operator):
    """Unlike the harness, they leave their scratch memory uninitialised."""
    call = Call("cuda", operator, 37, 128, dtypes=BF16, guard=0)
    call.compare(call.differentiate(), "cpu")
