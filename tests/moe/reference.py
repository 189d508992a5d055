"""The layer in float64, from the format's definition. It shares no code with the library.

The order of a float32 sum is free, as are the last bits of exp and tanh. Either can tip a rounding to
bfloat16, and that a 4-bit code or a block's scale, which no single tolerance covers without hiding faults.
So every value here is a pair of bounds that each rounding is applied to. Mostly they round to the same
number, and then the library has to give exactly that.
"""

import functools
from typing import NamedTuple

import torch

BLOCK = 32
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = [byte * 2**-9 if byte < 8 else (8 + byte % 8) * 2.0 ** (byte // 8 - 10) for byte in range(0x7F)]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Bounds(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor

    @staticmethod
    def around(candidates):
        return Bounds(*torch.stack(list(candidates)).aminmax(dim=0))

    def map(self, monotonic):
        return Bounds.around(map(monotonic, self))


@functools.cache
def _table_on(values, device):
    return torch.tensor(values, dtype=torch.float64, device=device)


def table(values, like):
    """Kept, since each copy to a GPU waits for it."""
    return _table_on(tuple(values), like.device)


def to_float32(x):
    return x.float().double()


def to_bfloat16(x):
    return x.float().bfloat16().double()


def nearest(magnitudes, grid):
    """The index of the nearest of `grid`, and the even one of two that are as near."""
    grid = table(grid, magnitudes)
    middles = (grid[1:] + grid[:-1]) / 2
    below, above = (torch.bucketize(magnitudes.contiguous(), middles, right=right) for right in (False, True))
    return torch.where(below % 2 == 0, below, above)


def scale_bytes(peaks, global_scale):
    unit = torch.where(peaks > 0, to_float32(peaks / 6), 1)
    return nearest(to_float32(unit * global_scale), E4M3)


def block_codes(blocks, scale_bytes, global_scale):
    scales = table(E4M3, blocks)[scale_bytes]
    ratios = torch.where(scales > 0, to_float32(global_scale / scales), 0)
    scaled = to_float32(blocks * ratios[..., None])
    return nearest(scaled.abs(), E2M1) + 8 * scaled.signbit()


def block_values(codes, scale_bytes):
    signed = table([*E2M1, *(-value for value in E2M1)], codes)
    return (signed[codes.long()] * table(E4M3, codes)[scale_bytes.long()][..., None]).flatten(-2)


def quantize(x, global_scale):
    """Finite [..., columns] as a code for each value, [..., blocks, 32], and a scale byte for each block."""
    blocks = x.double().unflatten(-1, (-1, BLOCK))
    scales = scale_bytes(blocks.abs().amax(-1), global_scale)
    return block_codes(blocks, scales, global_scale), scales


def quantized(x, global_scale):
    """Bounds on code * scale, for any values within the bounds `x`."""
    low, high = (each.unflatten(-1, (-1, BLOCK)) for each in x)
    magnitudes = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
    scales = [scale_bytes(each.amax(-1), global_scale) for each in magnitudes]
    return Bounds.around(
        block_values(block_codes(blocks, scale, global_scale), scale)
        for blocks in (low, high)
        for scale in scales
    )


def dense_pairs(values, mask):
    """The dense storage form, [..., columns / 2], from the sparse one."""
    nibbles = torch.stack([mask & 15, mask >> 4], -1).flatten(-2)
    first, second = values[..., 0::2], values[..., 1::2]
    pairs = [
        (nibbles >> place & 1) * torch.where(nibbles % (1 << place) == 0, first, second) for place in range(4)
    ]
    return torch.stack(pairs, -1).flatten(-2)


def matrix(values, mask, scales):
    """code * scale, [..., rows, columns]."""
    pairs = dense_pairs(values, mask)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).unflatten(-1, (-1, BLOCK))
    return block_values(codes, scales.view(torch.uint8))


def lowest_bit(x):
    """For each row, the largest power of two that divides all of it."""
    x = x.abs().float()
    bits = x.view(torch.int32)
    lowest = torch.where(bits & 0x7FFFFF == 0, x, x - (bits & (bits - 1)).view(torch.float32))
    return torch.where(x == 0, 2.0**100, lowest).amin(-1).double()


def product(x, weights, alpha):
    """Bounds on bf16(alpha * the float32 sum), [tokens, rows]."""
    sizes = weights.abs().T
    total = (x.low + x.high) / 2 @ weights.T
    mass = torch.maximum(-x.low, x.high) @ sizes
    # Each addition errs by at most 2^-23 of a partial sum, and those stay far below the mass. None errs
    # at all while the terms have a common unit, and too few of it to fill a significand.
    unit = torch.minimum(*map(lowest_bit, x))[:, None] * lowest_bit(weights)
    summing = torch.where(mass <= 2**22 * unit, 0, weights.shape[1] ** 0.5 * 2**-23 * mass)
    radius = (x.high - x.low) / 2 @ sizes + summing
    if alpha.as_integer_ratio()[0].bit_count() > 1:  # scaling by it rounds too
        radius += 2**-22 * total.abs()
    return Bounds(total - radius, total + radius).map(lambda each: to_bfloat16(alpha * each))


def silu_times(gate, up):
    silu = gate * gate.sigmoid()
    return [to_bfloat16(to_bfloat16(silu * (1 + error)) * up) for error in (-(2**-20), 2**-20)]


def situ_times(gate, up, beta, linear_beta):
    bounded = beta * (gate / beta).tanh() * (linear_beta * (up / linear_beta).tanh() if linear_beta else up)
    # The sigmoid is (1 + tanh(gate / 2)) / 2, which cancels where the gate is negative.
    sigmoid = gate.sigmoid()
    return [to_bfloat16(bounded * (sigmoid + sign * (2**-19 * sigmoid + 2**-23))) for sign in (-1, 1)]


def activated(gate, up, activation="silu", beta=1.0, linear_beta=None):
    corners = [(g, u) for g in gate for u in up]
    if activation == "silu":
        return Bounds.around(each for g, u in corners for each in silu_times(g, u))
    return Bounds.around(each for g, u in corners for each in situ_times(g, u, beta, linear_beta))


def expert(state, number, x, *, quantize_activations=True, **activation):
    """Bounds on one expert's result for each row of `x`."""

    def tensor(projection, suffix):
        return state[f"{number}.{projection}.{suffix}"]

    def project(name, rows, input_scale):
        stored = (
            tensor(name, suffix) for suffix in ("weight_sparse_packed", "weight_sparse_mask", "weight_scale")
        )
        alpha = 1 / tensor(name, "weight_global_scale").cpu() * (1 / torch.tensor(input_scale))
        return product(rows, matrix(*(each.to(x.device) for each in stored)), alpha.item())

    def prepared(rows, *readers):
        if not quantize_activations:
            return rows, 1.0
        scale = min(tensor(name, "input_global_scale").item() for name in readers)
        return quantized(rows, scale), scale

    tokens = prepared(Bounds(x.double(), x.double()), "gate_proj", "up_proj")
    inner = activated(project("gate_proj", *tokens), project("up_proj", *tokens), **activation)
    return project("down_proj", *prepared(inner, "down_proj"))


def layer(state, x, ids, weights, **options):
    """Bounds on the result, [tokens, hidden]. Only the experts in `state` add anything."""
    routed = x.new_zeros(2, *ids.shape, x.shape[1])
    ids = ids.cpu()
    for number in ids.unique().tolist():
        if f"{number}.gate_proj.weight_scale" in state:
            tokens, choices = (ids == number).nonzero().to(x.device).unbind(1)
            rows = expert(state, number, x[tokens], **options)
            weighted = rows.map(lambda each: each * to_bfloat16(weights[tokens, choices, None]))  # noqa: B023
            routed[:, tokens, choices] = torch.stack(weighted).float().bfloat16()
    total = x.new_zeros(2, *x.shape, dtype=torch.float32)
    for choice in routed.unbind(2):
        total += choice
    return Bounds(*total.bfloat16())


def check(out, bounds):
    """Every element of every row must lie within its bounds."""
    assert out.shape == bounds.low.shape
    out = out.to(bounds.low.device)
    wrong = ~((bounds.low <= out) & (out <= bounds.high))
    if wrong.any():
        rows, columns = (wrong.any(axis).nonzero().flatten().tolist() for axis in (1, 0))
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {list(out.shape)} are wrong ({int(out.isnan().sum())} NaN), "
            f"in {len(rows)} rows {rows[:16]}...{rows[-1]} "
            f"and {len(columns)} columns {columns[:16]}...{columns[-1]}; "
            f"out{list(at)} is {out[at]:g}, but must be from {bounds.low[at]:g} to {bounds.high[at]:g}"
        )
