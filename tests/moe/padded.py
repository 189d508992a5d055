"""What the tests of torch.ops.paired_nvfp4 share: the padded layout from its definition, and operands."""

import torch

from moe import harness, reference
from tilesieve.compat import paired_nvfp4_kernels

ops = torch.ops.paired_nvfp4
UNUSED_SCALE = 0x38


def randn(device, *shape, seed=0):
    """Blocks of many sizes, so that each has its own scale. The same on every device."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2 ** (6 * torch.rand(*shape[:-1], shape[-1] // 32, 1, generator=generator) - 3)
    return (torch.randn(*sizes.shape[:-1], 32, generator=generator) * sizes).flatten(-2).bfloat16().to(device)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def distinct_scales(experts, device):
    return torch.linspace(0.37, 2.9, experts, device=device)


def live(counts, cap):
    return torch.arange(cap, device=counts.device) < counts[:, None]


def quantize(x, gscale):
    """Packed codes and row-major scales of [E, rows, K], whatever it holds."""
    blocks, gscale = x.double().unflatten(-1, (-1, 32)), gscale.double()[:, None, None]
    scales = reference.scale_bytes(torch.where(blocks.isnan(), 0, blocks.abs()).amax(-1), gscale)
    values = reference.table(reference.E4M3, x)[scales]
    ratios = torch.where(values > 0, reference.to_float32(gscale / values), 0)
    scaled = reference.to_float32(blocks * ratios[..., None]).nan_to_num(nan=6)
    codes = (reference.nearest(scaled.abs(), reference.E2M1) + 8 * scaled.signbit()).flatten(-2)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), scales.byte()


def unpack(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def swizzle(scales, is_live):
    """The whole of sfb, from [E, cap, blocks]."""
    experts, cap, blocks = scales.shape
    whole = scales.new_full((experts, cap + -cap % 128, blocks + -blocks % 4), UNUSED_SCALE)
    whole[:, :cap, :blocks] = torch.where(is_live[..., None], scales, UNUSED_SCALE)
    # Axes: expert, row / 128, row / 32 % 4, row % 32, block / 4, block % 4.
    return whole.unflatten(2, (-1, 4)).unflatten(1, (-1, 4, 32)).permute(0, 1, 4, 3, 2, 5).flatten()


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = (actual != expected).nonzero()
    at = tuple(wrong[0].tolist()) if len(wrong) else None
    assert at is None, f"{len(wrong)} differ; at {at}, {actual[at].item()} should be {expected[at].item()}"


def assert_same_rows(actual, expected, is_live):
    """Of two results (b_act, sfb)."""
    assert_equal(actual[1], expected[1])
    assert_equal(*(each[0] * is_live[..., None] for each in (actual, expected)))


def assert_quantizes(actual, x, gscale, is_live):
    codes, scales = quantize(x, gscale)
    assert_same_rows(actual, (codes, swizzle(scales, is_live)), is_live)


def plan(ids, first_expert, experts, cap):
    """Counts and route_dest."""
    chosen = ids.flatten()[:, None] == first_expert + torch.arange(experts, device=ids.device)
    ranks = chosen.cumsum(0) - 1
    rows = torch.where(chosen & (ranks < cap), torch.arange(experts, device=ids.device) * cap + ranks, -1)
    return chosen.sum(0).clamp(max=cap).int(), rows.amax(1).int().view(ids.shape)


def dense_weights(device, experts, rows, columns, seed=0):
    """w_packed, w_blockscale and what they stand for."""
    generator = torch.Generator().manual_seed(seed)
    stored = harness.random_matrix(generator, experts, rows, columns, scale_bytes=range(0x28, 0x48))
    values, mask, scales = (each.to(device) for each in stored)
    return (
        reference.dense_pairs(values, mask),
        scales.view(torch.uint8),
        reference.matrix(values, mask, scales),
    )


class Product:
    """Seeded operands of group_mm, each expert with its own scales."""

    def __init__(self, device, counts, features=128, k=128, cap=None):
        experts, self.features, self.k = len(counts), features, k
        self.cap = max(counts) if cap is None else cap
        self.counts = int32(counts, device)
        self.w_packed, self.w_blockscale, self.matrix = dense_weights(device, experts, features, k)
        self.weights = ops.compress(self.w_packed, self.w_blockscale, k)
        self.gscale = distinct_scales(experts, device)
        self.alphas = self.gscale.flip(0) / (8 * k**0.5)
        self.x = randn(device, experts, self.cap, k)
        self.tokens = ops.quant_act(self.x, self.gscale, self.counts, features)

    @property
    def operands(self):
        return *self.weights, *self.tokens, self.alphas, self.counts

    def sentinels(self):
        return self.x.new_full((len(self.counts), self.cap, self.features), -12345)

    def run(self, *tactic):
        out = self.sentinels()
        ops.group_mm(out, *self.operands, self.features, self.k, *tactic)
        return out

    def run_fused(self, *tactic, **activation):
        return ops.group_mm_swiglu_quant(
            *self.operands, self.gscale, self.features, self.k, *tactic, **activation
        )

    def check(self, out):
        """Live rows against float64; the others must be untouched."""
        codes, scales = quantize(self.x, self.gscale)
        tokens = reference.block_values(unpack(codes).unflatten(-1, (-1, 32)), scales)
        bounds = reference.Bounds(self.sentinels().double(), self.sentinels().double())
        for expert, (count, alpha) in enumerate(zip(self.counts.tolist(), self.alphas.tolist(), strict=True)):
            if count:
                rows = reference.Bounds(*[tokens[expert, :count]] * 2)
                low, high = reference.product(rows, self.matrix[expert], alpha)
                bounds.low[expert, :count], bounds.high[expert, :count] = low, high
        reference.check(out.flatten(0, 1), bounds.map(lambda each: each.flatten(0, 1)))


def _poisoned(like, *shape):
    """Unless compiled: Inductor would take half a minute to build a kernel for the filling."""
    return like.new_empty(shape) if torch.compiler.is_compiling() else like.new_full(shape, torch.nan)


class Layer:
    """The five operators, over a state dict of SparseExperts whose gate and up share their global scales."""

    def __init__(self, case, experts=None):
        self.experts, self.hidden, self.inner = experts or range(case.shape[0]), *case.shape[1:]
        self.activation = {key: case.options[key] for key in harness.SITU if key in case.options}
        state = harness.dense_form(case.state)

        def stacked(name):
            tensors = [state[f"{expert}.{name}"].to(case.device) for expert in self.experts]
            return torch.stack([each.view(torch.uint8) if each.itemsize == 1 else each for each in tensors])

        order = paired_nvfp4_kernels.interleave_gate_up_rows(self.inner, case.device)
        suffixes = "weight_packed", "weight_scale"
        w13 = (torch.cat([stacked(f"gate_proj.{s}"), stacked(f"up_proj.{s}")], 1)[:, order] for s in suffixes)
        self.w13 = ops.compress(*w13, self.hidden)
        self.w2 = ops.compress(*(stacked(f"down_proj.{s}") for s in suffixes), self.inner)
        self.gscales = [stacked(f"{name}_proj.input_global_scale") for name in ("gate", "down")]
        self.alphas = [
            (1 / stacked(f"{name}_proj.weight_global_scale")[:, 0]) * (1 / gscale)
            for name, gscale in zip(("gate", "down"), self.gscales, strict=True)
        ]

    def __call__(self, x, ids, weights, cap):
        counts, route_dest, src_tok, src_route = ops.dispatch_plan(
            ids, self.experts[0], len(self.experts), cap
        )
        tokens = ops.scatter_quant_act_planned(x, src_tok, src_route, None, self.gscales[0], counts, cap)
        inner = ops.group_mm_swiglu_quant(
            *self.w13, *tokens, self.alphas[0], counts, self.gscales[1], 2 * self.inner, self.hidden,
            **self.activation,
        )  # fmt: skip
        rows = _poisoned(x, len(self.experts), cap, self.hidden)
        ops.group_mm(rows, *self.w2, *inner, self.alphas[1], counts, self.hidden, self.inner)
        out = _poisoned(x, *x.shape)
        ops.moe_finalize(out, rows, route_dest, weights)
        return out


def shared_scale_case(*arguments, **options):
    """A harness.Case that a Layer can express."""
    case = harness.Case(*arguments, **options)
    for key in case.state:
        if "up_proj" in key and key.endswith("global_scale"):
            case.state[key] = case.state[key.replace("up_proj", "gate_proj")]
    case.layer = case.new_layer()
    return case
