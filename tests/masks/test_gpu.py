"""The GPU's kernels against the CPU's loops, word for word, and what only a GPU can get wrong."""

import pytest
import torch

from masks import predicates
from masks.predicates import assert_shows
from tilesieve import masks
from tilesieve._kernels import compile_kernel, kernel_specs
from tilesieve._native import library

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def unchecked(debug_switch):
    """Turns the debug switch off; its fixture restores it."""
    library().set_debug_enabled(False)


def every_builder(batch, tokens, documents, seed=0):
    """Functions from a device to a mask, over random contents. Their tensors are already on both devices."""
    generator = torch.Generator().manual_seed(seed)

    def draw(limit, *shape):
        return torch.randint(limit + 1, shape, generator=generator)

    cuts = draw(tokens, batch, documents).sort().values
    offsets = torch.cat([torch.zeros(batch, 1, dtype=torch.int64), cuts], 1)
    token = torch.arange(tokens).repeat(batch, 1)
    stretches = draw(tokens, batch, 2, tokens // 300 + 1, 4).int()
    on_cpu = {
        "offsets": offsets,
        "lengths": offsets.diff().int(),
        "prefixes": offsets.diff() // 3,
        "ids": token - offsets.gather(1, torch.searchsorted(cuts, token, right=True)),
        "keep": draw(20, batch, tokens) > 0,
        "bounds": stretches.repeat_interleave(300, 2)[:, :, :tokens],
    }
    t = {"cpu": on_cpu, "cuda": {name: values.cuda() for name, values in on_cpu.items()}}
    return [
        lambda on: masks.intervals(t[on]["bounds"], query_length=tokens // 2 + 70),
        lambda on: masks.intervals(t[on]["bounds"][..., 1:3], causal=True),
        lambda on: masks.documents(t[on]["lengths"], tokens=tokens),
        lambda on: masks.documents(offsets=t[on]["offsets"], causal=False, window=700, keep=t[on]["keep"]),
        lambda on: masks.documents(position_ids=t[on]["ids"], causal=False),
        lambda on: masks.sliding_window(tokens, tokens // 16 + 1, causal=False, global_tokens=70, device=on),
        lambda on: masks.prefix_lm(t[on]["prefixes"], t[on]["lengths"], tokens=tokens),
        lambda on: masks.shared_prompt(t[on]["lengths"].view(batch, -1, 2), tokens=tokens),
        lambda on: masks.key_padding(lengths=t[on]["offsets"][:, -1], tokens=tokens, causal=True),
    ]


def assert_same_words(on_gpu, on_cpu):
    assert on_gpu.device.type == "cuda"
    torch.testing.assert_close(on_gpu._storage.cpu(), on_cpu._storage, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batch", "tokens", "documents"),
    [(2, 0, 2), (3, 1, 2), (2, 1025, 4), (1, 32768, 6), (2, 70001, 1500), (1, 200000, 30), (10007, 33, 4)],
)
def test_the_gpu_writes_the_words_that_the_cpu_writes(batch, tokens, documents):
    for build in every_builder(batch, tokens, documents):
        expected = build("cpu")
        torch.full_like(expected._storage, -1, device="cuda")  # poisons the block that the mask gets next
        assert_same_words(build("cuda"), expected)


def test_position_ids_of_one_document_of_a_million_tokens():
    ids = torch.arange(2**20)
    expected = masks.documents(position_ids=ids, causal=False)
    assert_same_words(masks.documents(position_ids=ids.cuda(), causal=False), expected)


@pytest.mark.sanitize
def test_every_kernel_on_a_small_case():
    for build in every_builder(batch=2, tokens=129, documents=4):
        assert torch.equal(build("cuda").to_dense().cpu(), build("cpu").to_dense())
    several_blocks = [1500, 1700]
    assert_same_words(masks.documents(several_blocks), masks.documents(several_blocks, device="cpu"))


@pytest.mark.sanitize
@pytest.mark.parametrize("debug_switch", [False], indirect=True)
def test_wrong_values_stay_in_bounds(debug_switch):
    wild = torch.tensor([[5, -(2**63), 2**63 - 1, 90], [-1, 2**31, 3, -(2**31)]], device="cuda")
    built = [
        masks.documents(wild, tokens=100),
        masks.documents(offsets=wild, tokens=100),
        masks.prefix_lm(wild.flip(0), wild, tokens=100),
        masks.shared_prompt(wild.view(2, 2, 2), tokens=100),
    ]
    for mask in built:
        visible = mask.to_dense()
        assert torch.equal(visible.any(-2), visible.diagonal(dim1=-2, dim2=-1))  # a seen key sees itself


def test_wrong_values_on_the_gpu_are_clamped():
    def cuda(values):
        return torch.tensor(values, device="cuda")

    expected = predicates.documents([3, 5], 8)
    assert_shows(masks.documents(cuda([3, -4, 2**40, 7]), tokens=8), expected, "cuda")
    assert_shows(masks.documents(offsets=cuda([-9, 3, 50]), tokens=8), expected, "cuda")
    assert_shows(
        masks.prefix_lm(cuda([-1, 99]), cuda([3, 5]), tokens=8),
        predicates.prefix_lm([0, 5], [3, 5], 8),
        "cuda",
    )
    mask = masks.key_padding(lengths=cuda([-1, 9]), tokens=8)
    assert mask.to_dense().sum((1, 2, 3)).tolist() == [0, 64]


def test_new_boundaries_need_no_new_kernel_and_little_memory(monkeypatch, capfd):
    tokens = 262144
    masks.documents([1])
    monkeypatch.setenv("TILESIEVE_COMPILE_LOG", "1")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for documents in (512, 512, 511, 700):
        cuts = torch.randint(tokens, (documents - 1,)).sort().values
        lengths = torch.tensor([0, *cuts.tolist(), tokens]).diff()
        assert_same_words(masks.documents(lengths, device="cuda"), masks.documents(lengths))
    assert torch.cuda.max_memory_allocated() - before < 32 * tokens
    assert "mask_" not in capfd.readouterr().err

    spec = next(spec for spec in kernel_specs("sm_90a") if spec.name == "mask_schedule")
    compile_kernel(spec, "sm_90a")
    assert "mask_" in capfd.readouterr().err, "the log would not have shown a new kernel"


def test_a_list_goes_up_without_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = masks.documents([100, 200])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_shows(mask, predicates.documents([100, 200], 300), "cuda")


def test_every_builder_can_be_captured():
    builders = every_builder(batch=2, tokens=3000, documents=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        built = [build("cuda") for build in builders]
    graph.replay()
    for mask, build in zip(built, builders, strict=True):
        assert_same_words(mask, build("cpu"))


def test_a_mask_is_built_on_the_current_stream():
    lengths = torch.zeros(2, dtype=torch.int64, device="cuda")
    masks.documents(lengths, tokens=8).to_dense()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2**24)
        assert_shows(masks.documents(lengths.fill_(4), tokens=8), predicates.documents([4, 4], 8), "cuda")


def test_a_graph_replays_with_new_contents():
    lengths = torch.zeros(3, dtype=torch.int32, device="cuda")
    ids = torch.zeros(9000, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        built = [masks.documents(lengths, tokens=9000), masks.documents(position_ids=ids)]
    for sizes in ([1000, 3000, 5000], [8000, 1, 999]):
        lengths.copy_(torch.tensor(sizes))
        ids.copy_(torch.cat([torch.arange(size) for size in sizes]))
        graph.replay()
        for mask in built:
            assert_same_words(mask, masks.documents(sizes, device="cpu"))


def test_a_list_is_refused_during_graph_capture():
    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(ValueError, match="from a list or a CPU tensor during CUDA graph capture"):
            masks.documents([1, 2])
