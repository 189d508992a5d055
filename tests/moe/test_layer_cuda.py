"""Streams, CUDA graphs and the sanitizers."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import initcheck
from moe import reference
from moe.harness import POISON, PRECISIONS, Case, assert_same_state, fp4_under_test, same, tiled_case
from tilesieve._native import library
from tilesieve.nn import Workspace
from tilesieve.torch._expert_parallel import _Trip, served

pytestmark = pytest.mark.gpu

MILLISECOND = 2_000_000  # in cycles


def captured(layer, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    return graph, out


def test_work_goes_to_the_current_stream(gpu_backend):
    """The tokens arrive late on a side stream, so a kernel on any other would read NaN."""
    case = Case(gpu_backend, 40)
    expected, late = case.check(), torch.full_like(case.x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50 * MILLISECOND)
        out = case.layer(late.copy_(case.x), case.ids, case.weights)
    torch.cuda.synchronize()
    assert same(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_not_the_current_one():
    Case("cuda:1", 40).check()
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("tokens", [1, 24, 750, 1400])
def test_the_same_bits_while_other_streams_hold_some_sms(gpu_backend, tokens):
    """No block may count on all the others running with it, as they cannot beside NCCL."""
    case = Case(gpu_backend, tokens, experts=16, hidden=1536, inner=768, quantize=fp4_under_test())
    first = case.check()
    matrix = torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16)
    rivals, results = [torch.cuda.Stream() for _ in range(6)], []
    torch.cuda.synchronize()
    for turn in range(20):
        for delay, rival in enumerate(rivals, turn):
            with torch.cuda.stream(rival):
                torch.cuda._sleep(delay % 4 * MILLISECOND // 20)
                matrix @ matrix
        results.append(case.layer(*case.inputs))
    torch.cuda.synchronize()
    assert [turn for turn, out in enumerate(results) if not same(out, first)] == []


@pytest.mark.parametrize("tokens", [2, 200, 900, 1600])
def test_layers_in_a_row_on_one_workspace(gpu_backend, tokens):
    """Each layer's first kernel may start early, but must wait for its tokens and for the scratch memory."""
    shape = {"experts": 40, "top_k": 4, "hidden": 512, "inner": 256, "quantize": fp4_under_test()}
    cases, workspace = [Case(gpu_backend, tokens, seed=seed, **shape) for seed in range(2)], Workspace()
    for case in cases:
        case.layer.workspace = workspace

    def chain(wait):
        x = cases[0].x
        for case in 2 * cases:
            x = case.layer(x, case.ids, case.weights)
            wait()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    assert expected.any()
    torch.cuda._sleep(10 * MILLISECOND)  # so that all the launches are queued before the first runs
    assert all(same(out, expected) for out in [chain(lambda: None) for _ in range(4)])


def test_two_streams_share_a_workspace_safely(gpu_backend):
    workspace = Workspace()
    cases = [Case(gpu_backend, 500, hidden=1024, seed=seed) for seed in range(2)]
    jobs = [(case, case.new_layer(workspace=workspace), case.check(), torch.cuda.Stream()) for case in cases]
    torch.cuda.synchronize()
    results = []
    for case, layer, expected, stream in 8 * jobs:
        with torch.cuda.stream(stream):
            results.append((layer(*case.inputs), expected))
    torch.cuda.synchronize()
    assert all(same(*pair) for pair in results)


def replay_with_new_routes(tokens, quantize=True, workspace=None, warm_up=True):
    """Capture also proves that nothing waits for the host. Experts go from full to one token, and back."""
    case = Case("cuda", tokens, experts=8, top_k=1, quantize=quantize)
    layer, inputs = case.new_layer(workspace=workspace), case.inputs
    if warm_up:
        layer(*inputs)
    graph, out = captured(layer, inputs)
    for counts in [tokens // 8] * 8, [1] * 8, [0, 0, tokens], [0]:
        case.route_counts(counts, unrouted=tokens - sum(counts))
        case.x[case.ids[:, 0] < 0] = torch.nan
        for static, new in zip(inputs, case.inputs, strict=True):
            static.copy_(new)
        out.fill_(torch.nan)
        graph.replay()
        reference.check(out, case.bounds())
        assert same(out, case.run())


@PRECISIONS
@pytest.mark.parametrize("tokens", [16, 512, 2400])
def test_a_graph_replays_with_new_routes(gpu_backend, quantize, tokens):
    replay_with_new_routes(tokens, quantize, Workspace() if quantize else None)


def test_graph_capture_as_the_first_call_of_a_process():
    script = (
        "from moe.test_layer_cuda import *; replay_with_new_routes(16, workspace=Workspace(), warm_up=False)"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | paths, check=True, timeout=180)


def test_a_workspace_outgrows_a_graph_without_harm():
    case, workspace = Case("cuda", 200), Workspace()
    layer, inputs, expected = case.new_layer(workspace=workspace), case.inputs, case.check()
    larger = case.draw(2000).inputs
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer(*inputs)
        captured_bytes = workspace.nbytes
        with torch.cuda.graph(graph, stream=stream):
            out = layer(*inputs)
        assert workspace.nbytes == captured_bytes
        grown = layer(*larger)
        # Had the captured buffer been freed, one of these would lie where it did.
        heirs = [torch.full([captured_bytes], POISON, dtype=torch.uint8, device="cuda") for _ in range(8)]
        graph.replay()
    torch.cuda.synchronize()
    assert same(out, expected)
    assert same(grown, case.check())
    assert all((heir == POISON).all() for heir in heirs)


def test_a_graph_sees_weights_that_are_loaded_later():
    case, other = Case("cuda", 20), Case("cuda", 20, seed=1)
    graph, out = captured(case.layer, other.inputs)
    case.layer.load_state_dict(other.state)
    graph.replay()
    assert same(out, other.check())


def test_compiled_into_cuda_graphs_with_a_workspace():
    case = Case("cuda", 20)
    compiled = torch.compile(case.new_layer(workspace=Workspace()), mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            assert same(compiled(*case.draw(20).inputs), case.run())


def test_loading_needs_little_more_memory_than_the_packed_weights():
    case = Case("cpu", 0, experts=32, hidden=512, inner=256)
    torch.cuda.init()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    packed = sum(buffer.nbytes for buffer in case.new_layer(device="cuda").buffers())
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.15 * packed


class Loopback:
    """The peers of a lone rank, with no NCCL to slow a sanitizer down."""

    size = 1

    @staticmethod
    def start_exchange(received, sent, _incoming, _outgoing):
        received.copy_(sent)
        return mock.Mock()


@pytest.mark.sanitize
class TestUnderTheSanitizer:
    """These allocate at exact sizes, and leave the reference to the CPU, where no sanitizer slows it."""

    @staticmethod
    def check(case):
        out = case.layer.cuda()(*(each.cuda() for each in case.inputs))
        reference.check(out, case.bounds())

    def test_a_tile(self, gpu_tile, under_initcheck):
        _, width = gpu_tile
        quantize = width in (16, 48, 192) or fp4_under_test()
        case = tiled_case("cpu", width, [1, width + 1], hidden=288, inner=96, quantize=quantize)
        copies_rows_out = under_initcheck and width > 64
        with initcheck.prefilled(scratch=True) if copies_rows_out else contextlib.nullcontext():
            self.check(case)

    def test_a_sum_split_among_blocks(self, gpu_backend):
        self.check(Case("cpu", 9, experts=2, top_k=1, hidden=2080, inner=32))

    def test_routes_taken_one_by_one(self):
        self.check(Case("cpu", 0, experts=3, hidden=672, inner=288).route([[2, -1, 0]]))

    def test_many_routes(self):
        case = Case("cpu", 0, experts=3, hidden=32, inner=32)
        self.check(case.route(torch.randint(-30, 3, (40, 65), generator=case.generator).clamp(min=-1)))

    def test_tokens_that_travel(self, gpu_backend):
        case = Case("cpu", 9, hidden=96, inner=32)
        share = case.layer.to(gpu_backend)._share()
        x, ids, weights = (each.to(gpu_backend) for each in case.inputs)
        trip, out = _Trip(Loopback(), ids, share.num_experts, share.input_scales), torch.empty_like(x)
        results = trip.bring_back(served(share, trip.send(x)))
        library().moe_padded_combine(out, results, trip.route_tickets, weights)
        reference.check(out, case.bounds())

    def test_packing(self, gpu_backend):
        case = Case(gpu_backend, 0, experts=1, hidden=160, inner=32)
        assert_same_state({key: each.cpu() for key, each in case.layer.state_dict().items()}, case.state)
