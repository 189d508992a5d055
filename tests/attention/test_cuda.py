"""Streams, graphs, busy SMs, and the small cases that run under compute-sanitizer."""

import os
import subprocess
import sys

import pytest
import torch

from attention.harness import (
    CYCLES_PER_MILLISECOND,
    Data,
    attention_with,
    random_bounds,
    random_lengths,
    repeat_while_other_streams_hold_some_sms,
)
from tilesieve import masks

pytestmark = pytest.mark.gpu


def test_work_goes_to_the_current_stream():
    """The inputs arrive late on a side stream, so a kernel on any other would read NaN."""
    data = Data("cuda", 300, heads=4, kv_heads=2).with_sink()
    late = Data("cuda", 300, heads=4, kv_heads=2).with_sink()
    mask = masks.documents([100, 200], device="cuda")
    data.run(mask)
    for name in "q", "k", "v", "d_out":
        getattr(late, name).fill_(torch.nan)
    torch.cuda.synchronize()

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100 * CYCLES_PER_MILLISECOND)
        for name in "q", "k", "v", "d_out":
            getattr(late, name).copy_(getattr(data, name))
        results = late.differentiate(attention_with(mask))
    side.synchronize()
    data.compare(results, mask.to_dense())


def test_two_streams_at_once():
    problems = [Data("cuda", 1500, batch=2, heads=8, seed=seed) for seed in range(2)]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    results = []
    for data, stream in 3 * list(zip(problems, streams, strict=True)):
        with torch.cuda.stream(stream):
            results.append(data.differentiate(attention_with(causal=True)))
    torch.cuda.synchronize()
    for data, each in zip(problems, results[-2:], strict=True):
        data.compare(each, causal=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_not_the_current_one():
    Data("cuda:1", 200).check(masks.documents([150, 50], device="cuda:1"))
    assert torch.cuda.current_device() == 0


def capture_and_replay(*, warm_up):
    """Capture also proves that nothing waits for the host. Each replay has new values and new documents."""
    data = Data("cuda", 500, batch=2, heads=4, kv_heads=2).with_sink().with_d_lse()
    lengths = torch.tensor([200, 200, 100], device="cuda")

    def step():
        return data.differentiate(attention_with(masks.documents(lengths, tokens=500)))

    if warm_up:
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for documents in [[1, 370, 129], [500, 0, 0], [90, 90, 90]]:
        lengths.copy_(torch.tensor(documents))
        for x in data.q, data.k, data.v, data.d_out:
            x.copy_(data.randn(*x.shape))
        graph.replay()
        data.compare(results, masks.documents(documents, tokens=500, device="cuda").to_dense())


def test_graph_capture():
    capture_and_replay(warm_up=True)


def test_graph_capture_as_the_first_call_of_a_process():
    script = "from attention.test_cuda import capture_and_replay; capture_and_replay(warm_up=False)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=180)


@pytest.mark.parametrize("size", [64, 128])
def test_repeated_runs_beside_busy_streams(size):
    data = Data("cuda", 1500, batch=2, heads=16, kv_heads=8, size=size)
    mask = masks.documents(random_lengths(data.generator, 2, 1500, 4), tokens=1500, device="cuda")
    repeat_while_other_streams_hold_some_sms(data, data.check(mask), attention_with(mask))


@pytest.mark.parametrize(("keys", "causal"), [(300, False), (4225, True)])
def test_repeated_runs_of_paired_blocks_beside_busy_streams(keys, causal):
    data = Data("cuda", 4225, keys, heads=12)
    repeat_while_other_streams_hold_some_sms(data, data.check(causal=causal), attention_with(causal=causal))


@pytest.mark.sanitize
class TestUnderTheSanitizer:
    """Between them, these launch every kernel. They allocate at exact sizes, with no guard bytes."""

    @staticmethod
    def check(data, mask=None, **options):
        results = data.differentiate(attention_with(mask, **options))
        data.compare_on_the_cpu(results, mask and mask.to_dense().cpu(), **options)

    def test_intervals_with_shared_heads_and_a_sink(self, gpu_backend):
        data = Data(gpu_backend, 200, 385, heads=2, kv_heads=1).with_sink().with_d_lse()
        self.check(
            data,
            masks.intervals(
                random_bounds(data.generator, 1, 2, 200, 385, False, 2, 70).cuda(), query_length=200
            ),
        )

    def test_heads_that_share_their_keys_and_their_mask(self, gpu_backend):
        mask = masks.documents([70, 230], device="cuda")
        self.check(Data(gpu_backend, 300, heads=2, kv_heads=1), mask)

    def test_padded_keys_at_head_size_64(self):
        mask = masks.key_padding(lengths=[129, 100], causal=True, device="cuda")
        self.check(Data("cuda", 129, batch=2, size=64, dtype=torch.float16), mask)

    def test_causal_with_a_copied_operand(self):
        data = Data("cuda", 260, 100)
        data.k = data.k.transpose(1, 3).contiguous().transpose(1, 3)
        self.check(data, causal=True)

    def test_paired_blocks(self):
        data = Data("cuda", 4097, 257)
        data.d_out = None  # only the forward pass pairs its blocks
        self.check(data)

    def test_enough_queries_for_spare_warps_to_finish_dq(self):
        self.check(Data("cuda", 513, 129))

    def test_enough_keys_for_the_warp_level_kernel_to_sum_dq(self, gpu_backend):
        self.check(Data(gpu_backend, 130, 300, heads=2, kv_heads=1), causal=True)

    def test_one_query(self):
        self.check(Data("cuda", 1, 257, size=64, dtype=torch.float16))

    def test_no_keys(self, gpu_backend):
        self.check(Data(gpu_backend, 3, 0).with_sink())

    def test_heads_of_odd_sizes(self):
        self.check(Data("cuda", 70, 133, heads=2, size=3, value_size=50, dtype=torch.float16), causal=True)
