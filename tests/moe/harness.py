"""What the experts' tests share: random weights and routes, and a run of the layer under guard."""

import contextlib
import math
from unittest import mock

import pytest
import torch

import tilesieve
from backends import FP4_USES
from moe import reference
from tilesieve._native import library

GUARD_BYTES = 512
POISON = 0xFF  # NaN in every floating-point type, and -1 as an index
NIBBLES = (3, 5, 6, 9, 10, 12)
MASK_BYTES = torch.tensor([low | high << 4 for low in NIBBLES for high in NIBBLES], dtype=torch.uint8)

PRECISIONS = pytest.mark.parametrize("quantize", [True, False], ids=["w4a4", "w4a16"])
SITU = {"activation": "situ", "beta": 4.0, "linear_beta": 25.0}


def random_matrix(generator, *shape, scale_bytes=range(0x58, 0x70)):
    """Values, mask and scales for [..., rows, columns], with every code and every pattern."""
    *rows, columns = shape

    def draw(values, width):
        return torch.randint(
            values.start, values.stop, (*rows, columns // width), generator=generator, dtype=torch.uint8
        )

    mask = MASK_BYTES[draw(range(len(MASK_BYTES)), 16).int()]
    return draw(range(256), 4), mask, draw(scale_bytes, 32).view(torch.float8_e4m3fn)


def random_state(experts, hidden, inner, *, exact=False, seed=0):
    """A state dict on the CPU for these expert numbers, in which no two global scales need be alike.

    Results are near 1 for inputs near 1. If `exact`, all scales are powers of two, and the gate's results
    are multiples of 128, where SiLU is the identity or zero: small integers then make no rounding error.
    """
    generator = torch.Generator().manual_seed(seed)
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    state = {}
    for expert in experts:
        for name, (rows, columns) in zip(reference.PROJECTIONS, shapes, strict=True):
            values, mask, scales = random_matrix(generator, rows, columns)
            spread = 2 ** (2 * torch.rand(2, generator=generator) - 1)
            if exact:
                scales = (scales.view(torch.uint8) & 8 | 0x30).view(scales.dtype)  # 0.5 or 1
                typical = {"gate_proj": (2**-10, 1), "up_proj": (2**20, 1), "down_proj": (16, 1)}[name]
                spread = 2 ** spread.log2().round()
            else:
                typical = 128 * columns**0.5, 8
            global_scale, input_scale = spread * torch.tensor(typical)
            state |= {
                f"{expert}.{name}.weight_sparse_packed": values,
                f"{expert}.{name}.weight_sparse_mask": mask,
                f"{expert}.{name}.weight_scale": scales,
                f"{expert}.{name}.weight_global_scale": global_scale.reshape(1).clone(),
                f"{expert}.{name}.input_global_scale": input_scale.clone(),
            }
    return state


def dense_form(state):
    """The same weights in the other storage form."""
    dense = {key: tensor for key, tensor in state.items() if "weight_sparse" not in key}
    for key in state:
        if key.endswith("weight_sparse_packed"):
            mask = state[key.replace("sparse_packed", "sparse_mask")]
            dense[key.replace("sparse_packed", "packed")] = reference.dense_pairs(state[key], mask)
    return dense


class Case:
    """A seeded layer and its inputs, the same on every device. A test may replace any of them."""

    def __init__(
        self,
        device,
        tokens,
        *,
        experts=4,
        top_k=2,
        hidden=256,
        inner=128,
        quantize=True,
        exact=False,
        live=None,
        seed=0,
        **activation,
    ):
        """`live` are the only experts that get weights; the others stay zero."""
        self.device, self.exact, self.shape = device, exact, (experts, hidden, inner)
        self.options = {"quantize_activations": quantize, **activation}
        self.generator = torch.Generator().manual_seed(seed)
        self.live = live or range(experts)
        self.state = random_state(self.live, hidden, inner, exact=exact, seed=seed)
        self.layer = self.new_layer()
        self.draw(tokens, top_k)

    def new_layer(self, **options):
        layer = tilesieve.nn.SparseExperts(*self.shape, **{"device": self.device, **self.options, **options})
        assert not layer.load_state_dict(self.state, strict=False).unexpected_keys
        return layer

    def draw(self, tokens, top_k=2):
        """New tokens, each with distinct experts."""
        experts = torch.rand(tokens, self.shape[0], generator=self.generator).argsort()
        return self.route(experts[:, :top_k].contiguous())

    def route(self, ids):
        """New tokens and weights for these routes."""
        self.ids = torch.as_tensor(ids).to(self.device)
        x = torch.randn(len(self.ids), self.shape[1], generator=self.generator)
        if self.exact:  # the quantiser keeps a block whose peak is 6 as it is
            x = x.round().clamp(-1, 1) * (6 if self.options["quantize_activations"] else 1)
        self.x = x.bfloat16().to(self.device)
        self.weights = (0.1 + torch.rand(self.ids.shape, generator=self.generator)).to(self.device)
        return self

    def route_counts(self, counts, unrouted=0, top_k=1):
        """Routes in random order: counts[i] to expert i, and `unrouted` with the id -1."""
        ids = torch.arange(-1, len(counts)).repeat_interleave(torch.tensor([unrouted, *counts]))
        return self.route(ids[torch.randperm(len(ids), generator=self.generator)].view(-1, top_k))

    @property
    def inputs(self):
        return self.x, self.ids, self.weights

    def run(self, layer=None):
        """The layer's result, computed into poisoned memory. Asserts that nothing else was written."""
        before = [each.clone() for each in self.inputs]
        with poisoned_allocations():
            out = (layer or self.layer)(*self.inputs)
        assert all(map(same, self.inputs, before)), "an input was overwritten"
        assert out.dtype == torch.bfloat16
        return out

    def bounds(self):
        """Small cases go to the CPU: thousands of tiny launches crawl on a GPU that workers share."""
        _, hidden, inner = self.shape
        ids = self.ids.cpu()
        ids = ids[torch.isin(ids, torch.tensor(self.live))]
        values = len(ids.unique()) * hidden * inner + len(ids) * (hidden + inner)
        inputs = (each.to(self.device if values > 2**21 else "cpu") for each in self.inputs)
        return reference.layer(self.state, *inputs, **self.options)

    def check(self):
        out = self.run()
        bounds = self.bounds()
        assert not self.exact or torch.equal(*bounds), "the case is too large for exact sums"
        reference.check(out, bounds)
        return out


def fp4_under_test():
    """Whether the back end is one that only W4A4 reaches."""
    return library().native_fp4_use() in FP4_USES.values()


def tiled_case(device, width, counts=None, **options):
    """A case that the GPU runs in tiles of this width, in which the first experts get `counts` routes.

    The GPU chooses from shapes alone: by the mean number of routes for each expert, and the widest tile only
    if there are experts enough to fill the card. Ids of -1 make up the rest.
    """
    counts = counts or [1, width + 9, 0, width - 11]
    share = width // 16 * 10 - 2
    experts = max(len(counts), -(-sum(counts) // share), {128: 96, 192: 80}.get(width, 0))
    case = Case(device, 0, experts=experts, live=range(len(counts)), **options)
    return case.route_counts(counts, experts * share - sum(counts), top_k=8 if width > 96 else 2)


def same(a, b):
    """Equal in dtype, shape and every byte, wherever they are."""
    a_bytes, b_bytes = (each.flatten().contiguous().view(torch.uint8) for each in (a, b.to(a.device)))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(a_bytes, b_bytes)


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    assert [key for key in state if not same(state[key], expected[key])] == []


@contextlib.contextmanager
def poisoned_allocations():
    """Fills the operator's output and workspace with NaN, and checks the bytes on either side of them."""
    buffers = []

    def new_empty(like, size, dtype=None):
        shape, dtype = (size,) if isinstance(size, int) else size, dtype or like.dtype
        count = math.prod(shape) * dtype.itemsize
        buffers.append(torch.full((count + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=like.device))
        return buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield
    assert buffers, "the operator no longer allocates with new_empty, so nothing was poisoned"
    for number, buffer in enumerate(buffers):
        guards = torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]])
        assert (guards == POISON).all(), f"bytes beside allocation {number} were written"
