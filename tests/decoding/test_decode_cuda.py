"""Graphs, busy SMs, large caches, the sanitizer's case, and when `attention` takes these kernels."""

import pytest
import torch

import tilesieve
from attention import test_maxima
from attention.harness import CYCLES_PER_MILLISECOND, Data
from decoding.caches import Cache, decoding_launches
from tilesieve import masks
from tilesieve._native import library

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("own_workspace", [False, True])
def test_a_graph_follows_lengths_and_pages_that_change(masked, own_workspace):
    """Capture also proves that nothing waits for the host."""
    caches = [
        Cache("cuda", lengths, 2, capacity=4096, page_size=16, seed=seed)
        for seed, lengths in enumerate([[1, 1, 1], [4096, 0, 700], [17, 3000, 3001], [0, 0, 0]])
    ]
    mask = masks.sliding_window(4096, 3500, query_length=2, device="cuda") if masked else None
    captured = caches[0].arguments(mask, causal=True)
    workspace = tilesieve.nn.Workspace() if own_workspace else None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tilesieve.decode_attention(**captured, return_lse=True, workspace=workspace)
    for cache in caches[1:]:
        arguments = cache.arguments(mask, causal=True)
        for name in "q", "k", "v", "lengths", "page_table":
            captured[name].copy_(arguments[name])
        graph.replay()
        cache.compare(results, mask, causal=True)


def test_each_call_waits_for_the_one_before():
    """Their launches overlap, and each takes the last one's result as its queries, and its scratch."""
    arguments = Cache("cuda", [9000, 300], page_size=16).arguments()
    arguments["v"] *= 30
    workspace = tilesieve.nn.Workspace()

    def chain(between):
        q = arguments["q"]
        for _ in range(8):
            q = tilesieve.decode_attention(**arguments | {"q": q}, workspace=workspace)
            between()
        return q

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20 * CYCLES_PER_MILLISECOND)
    assert torch.equal(chain(lambda: None), expected)


def test_the_same_bits_beside_busy_streams():
    cache = Cache("cuda", [5000, 3, 1200, 800], heads=32, kv_heads=8, page_size=16)
    arguments = cache.arguments()
    first = tilesieve.decode_attention(**arguments, return_lse=True)
    cache.compare(first)
    others, matrix = [torch.cuda.Stream() for _ in range(4)], cache.randn(2048, 2048)
    torch.cuda.synchronize()
    for repeat in range(100):
        with torch.cuda.stream(others[repeat % len(others)]):
            matrix @ matrix
        assert all(map(torch.equal, tilesieve.decode_attention(**arguments, return_lse=True), first))
    torch.cuda.synchronize()


@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize("page_size", [None, 16])
def test_offsets_beyond_32_bits(page_size):
    cache = Cache("cuda", [800, 333], page_size=page_size)
    arguments = cache.arguments()
    for name in "k", "v":
        near = arguments[name]
        axis = 1 if name == "k" and page_size is None else 0  # tokens, or else sequences or pages
        strides = list(near.stride()) if axis == 0 else [near.stride(1), 0, *near.stride()[2:]]
        strides[axis] = (2**32 // (near.shape[axis] - 1) // 1024 + 1) * 1024
        arguments[name] = torch.empty_strided(near.shape, strides, dtype=near.dtype, device="cuda").copy_(
            near
        )
    cache.compare(tilesieve.decode_attention(**arguments, return_lse=True))


@pytest.mark.sanitize
@pytest.mark.parametrize(("heads", "masked"), [(8, True), (80, False)])
def test_under_the_sanitizer(heads, masked):
    """Between them, these launch every kernel, with blocks of one warp and of several."""
    on_cpu, cache = (
        Cache(device, [300, 0, 33], heads=heads, page_size=16, dtype=torch.bfloat16)
        for device in ("cpu", "cuda")
    )
    mask_on_cpu, mask = (
        masks.sliding_window(304, 290, query_length=1, device=device) if masked else None
        for device in ("cpu", "cuda")
    )
    out, lse = tilesieve.decode_attention(**cache.arguments(mask), return_lse=True)
    on_cpu.compare((out.cpu(), lse.cpu()), mask_on_cpu)


@pytest.mark.parametrize(("queries", "keys", "decodes"), [(1, 900, True), (16, 256, True), (17, 900, False)])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_takes_these_kernels_for_a_few_queries(gpu_backend, queries, keys, decodes, masked):
    """The backward pass then starts from their results."""
    data = Data(gpu_backend, queries, keys, batch=2, heads=8, kv_heads=2).with_sink()
    mask = masks.key_padding(lengths=[keys, 100], query_length=queries, device="cuda") if masked else None
    options = {} if masked else {"causal": True}
    data.check(mask, **options)
    launches = decoding_launches(lambda: tilesieve.attention(data.q, data.k, data.v, mask, **options))
    assert launches == int(decodes and not library().warp_level_forced())


@pytest.mark.parametrize(("queries", "block"), [(1, 16), (3, 128)])
def test_they_give_attention_its_block_maxima(queries, block):
    data = Data("cuda", queries, 1500, batch=2, heads=8, kv_heads=2)
    assert decoding_launches(lambda: test_maxima.check(data, block, causal=True)) == 1
