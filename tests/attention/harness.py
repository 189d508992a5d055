"""What the attention tests share: random inputs, and a run of the operator under guard."""

import contextlib
import math
from unittest import mock

import pytest
import torch

import tilesieve
from attention import reference

CYCLES_PER_MILLISECOND = 2_000_000
GUARD_BYTES = 512
POISON = 0xFF  # NaN in every floating-point type

# The GPU has kernels for each head size. To the CPU one size is like another, and the smaller is quicker.
SIZES = pytest.mark.parametrize(
    ("device", "size"),
    [("cpu", 64), *(pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (64, 128))],
)
# Each GPU kernel takes seconds to compile, so the rarer options run with only these two.
DTYPES_AND_SIZES = [(torch.bfloat16, 128), (torch.float16, 64)]
PAIRS = pytest.mark.parametrize(("dtype", "size"), DTYPES_AND_SIZES, ids=["bf16-128", "fp16-64"])


def usual_dtype(device):
    """Where the dtype is not the point. float32 shows the smallest faults, but not on the Hopper kernels."""
    return torch.float32 if device == "cpu" else torch.bfloat16


class Data:
    """Seeded random tensors, the same on every device. A test may replace any of them."""

    def __init__(
        self,
        device,
        queries,
        keys=None,
        *,
        batch=1,
        heads=1,
        kv_heads=None,
        size=128,
        value_size=None,
        dtype=None,
        seed=0,
    ):
        keys = queries if keys is None else keys
        kv_heads, value_size = kv_heads or heads, value_size or size
        self.device, self.dtype = device, dtype or usual_dtype(device)
        self.generator = torch.Generator().manual_seed(seed)
        self.q = self.randn(batch, queries, heads, size)
        self.k = self.randn(batch, keys, kv_heads, size)
        self.v = self.randn(batch, keys, kv_heads, value_size)
        self.d_out = self.randn(batch, queries, heads, value_size)
        self.d_lse = None
        self.sink = None

    def randn(self, *shape, dtype=None):
        return (
            torch.randn(shape, generator=self.generator, dtype=torch.float64)
            .to(dtype or self.dtype)
            .to(self.device)
        )

    def with_sink(self, dtype=torch.float32):
        self.sink = 2 + self.randn(self.q.shape[2], dtype=dtype)
        return self

    def with_d_lse(self):
        batch, queries, heads, _ = self.q.shape
        self.d_lse = self.randn(batch, heads, queries, dtype=torch.promote_types(self.dtype, torch.float32))
        return self

    def differentiate(self, function):
        """The results of `function(q, k, v, sink) -> (out, lse)` and its gradients."""
        return reference.differentiate(
            function, self.q, self.k, self.v, sink=self.sink, d_out=self.d_out, d_lse=self.d_lse
        )

    def run(self, mask=None, **options):
        """Tilesieve's results, computed into poisoned memory. Asserts that nothing else was written."""
        return self.guarded(attention_with(mask, **options))

    def tensors(self):
        return {name: x for name, x in vars(self).items() if isinstance(x, torch.Tensor)}

    def guarded(self, function):
        inputs = list(self.tensors().values())
        before = [x.clone() for x in inputs]
        with poisoned_allocations():
            results = self.differentiate(function)
        for now, then in zip(inputs, before, strict=True):
            assert same(now, then), "an input or an incoming gradient was overwritten"
        assert results["out"].dtype == self.q.dtype
        assert results["lse"].dtype == torch.promote_types(self.q.dtype, torch.float32)
        return results

    def compare(self, results, visible=None, *, causal=False, **options):
        if causal:
            visible = reference.causal(self.q.shape[1], self.k.shape[1], self.device)
        seeds = {"d_out": self.d_out, "d_lse": self.d_lse}
        reference.check(results, self.q, self.k, self.v, visible, sink=self.sink, **seeds, **options)

    def compare_on_the_cpu(self, results, *arguments, **options):
        """There, a sanitizer does not slow the reference. It allows float32 less error than a GPU needs."""
        vars(self).update({name: x.cpu() for name, x in self.tensors().items()}, device="cpu")
        self.compare({name: x.cpu() for name, x in results.items()}, *arguments, **options)

    def check(self, mask=None, visible=None, **options):
        """Runs forward and backward, and compares every result with float64."""
        if mask is not None and visible is None:
            visible = mask.to_dense()
        results = self.run(mask, **options)
        self.compare(results, visible, **options)
        return results

    def check_intervals(self, bounds, *, causal=False, **options):
        """The same under raw bounds, which the reference reads for itself."""
        bounds, queries = bounds.to(self.device), self.q.shape[1]
        mask = tilesieve.masks.intervals(bounds, causal=causal, query_length=queries)
        return self.check(mask, visible_under(bounds, queries, causal), **options)


def attention_with(mask=None, **options):
    return lambda q, k, v, sink: tilesieve.attention(q, k, v, mask, sink=sink, return_lse=True, **options)


def same(a, b):
    """Equal in every element, NaN included."""
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


@contextlib.contextmanager
def poisoned_allocations():
    """Fills the operators' outputs and workspaces with NaN, and checks the bytes on either side of them."""
    buffers = []

    def new_empty(like, *shape, dtype=None):
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        dtype = dtype or like.dtype
        count = math.prod(shape) * dtype.itemsize
        buffers.append(torch.full((count + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=like.device))
        return buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    with (
        mock.patch.object(torch.Tensor, "new_empty", new_empty),
        mock.patch("tilesieve.torch._unfilled._would_be_filled", return_value=False),
    ):
        yield
    assert len(buffers) >= 3, "the operator no longer allocates with new_empty, so nothing was poisoned"
    guards = torch.stack([side for each in buffers for side in (each[:GUARD_BYTES], each[-GUARD_BYTES:])])
    touched = (guards != POISON).any(dim=1).view(-1, 2).tolist()
    assert not any(map(any, touched)), f"written (before, after) each allocation, in their order: {touched}"


def visible_under(bounds, queries, causal):
    """The meaning of [batch, heads, keys, columns] bounds."""
    row = torch.arange(queries, device=bounds.device)[:, None]
    c = bounds[:, :, None].unbind(-1)
    if len(c) == 1:
        hidden = row >= c[0]
    elif len(c) == 4:
        hidden = ((c[0] <= row) & (row < c[1])) | ((c[2] <= row) & (row < c[3]))
    elif causal:
        hidden = (c[0] <= row) & (row < c[1])
    else:
        hidden = (row >= c[0]) | (row < c[1])
    return ~hidden & reference.causal(queries, bounds.shape[2], bounds.device) if causal else ~hidden


INTERVAL_FORMS = [(True, 1), (True, 2), (False, 2), (False, 4)]  # (causal, columns)


def random_bounds(generator, batch, heads, queries, keys, causal, columns, run=1):
    """Bounds that change every `run` keys. Long runs give full and hidden tiles, short ones ragged rows."""
    shape = batch, heads, -(-keys // run), columns
    bounds = torch.randint(
        -queries // 4, queries + queries // 4 + 2, shape, generator=generator, dtype=torch.int32
    )
    if (causal, columns) == (False, 2):
        bounds = bounds.sort(dim=-1, descending=True).values  # or most keys would be hidden from every row
    return bounds.repeat_interleave(run, dim=2)[:, :, :keys]


def random_lengths(generator, batch, tokens, documents):
    """[batch, documents], very uneven, each row summing to `tokens`."""
    cuts = (torch.rand(batch, documents - 1, generator=generator) ** 2 * tokens).long().sort().values
    return cuts.diff(prepend=cuts.new_zeros(batch, 1), append=cuts.new_full((batch, 1), tokens))


@contextlib.contextmanager
def deterministic_algorithms(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def repeat_while_other_streams_hold_some_sms(data, first, function):
    """A persistent kernel must not count on all its blocks running together, as it cannot beside NCCL."""
    others = [torch.cuda.Stream() for _ in range(8)]
    matrix = data.randn(2048, 2048)
    torch.cuda.synchronize()

    for repeat in range(20):
        for index, stream in enumerate(others):
            with torch.cuda.stream(stream):
                torch.cuda._sleep((index + repeat) % 4 * CYCLES_PER_MILLISECOND // 4)
                matrix @ matrix
        results = data.differentiate(function)
        for name in "out", "lse":
            assert torch.equal(results[name], first[name]), f"{name} changed in run {repeat}"
        for name in "d_q", "d_k", "d_v":  # The order of a sum may move the last bit.
            change = (results[name].float() - first[name]).norm(dim=-1)
            allowed = torch.finfo(data.dtype).eps * first[name].float().norm(dim=-1) + 1e-4
            assert (change <= allowed).all(), (
                f"{name} changed in run {repeat} at {(change > allowed).nonzero()}"
            )
    torch.cuda.synchronize()
