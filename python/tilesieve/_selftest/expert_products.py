"""The grouped products of the paired_nvfp4_kernels drop-in, which show one matrix product by itself."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilesieve._checkpoints.format import Projection
from tilesieve._native import library
from tilesieve._selftest import expert_checks as checks
from tilesieve._selftest import expert_operands as operands
from tilesieve._selftest.expert_operands import MIDDLE, NARROW, SMALL, WIDE
from tilesieve._selftest.results import Case, Check
from tilesieve.compat.paired_nvfp4_kernels import reference

_ops = torch.ops.paired_nvfp4
_UNTOUCHED = -12288.0
_LARGEST_SCALE_BYTE = 0x7E
_ACTIVATIONS: dict[str, dict[str, Any]] = {"silu": {}, "situ": {"beta": 4.0, "linear_beta": 25.0}}


class Problem(NamedTuple):
    name: str
    capacity: int
    counts: tuple[int, ...]
    features: int = 1344
    columns: int = 1312
    every_scale: bool = False  # zero, the subnormal ones and the largest among them


def _under(load: operands.Load, *counts: int) -> Problem:
    """The host expects a third of the capacity to be in use."""
    return Problem(load.name, 3 * load.mean_tokens, counts)


_ANY_DEVICE = [
    Problem("every-scale", 45, (45, 0, 23), features=264, columns=96, every_scale=True),
    _under(NARROW, 24, 1, 0, 11),
]
PROBLEMS = [
    *_ANY_DEVICE,
    _under(SMALL, 0, 60, 31, 7),
    _under(MIDDLE, 126, 0, 3, 57),
    _under(WIDE, 1, 0, 261, 123),
]


class Weights(NamedTuple):
    codes: Tensor  # [experts, features, columns / 2], with the pruned pairs
    scales: Tensor
    matrices: Tensor


def _dense_codes(projection: Projection) -> Tensor:
    ones = torch.ones(projection.scales.shape).to(torch.float8_e4m3fn)
    return reference.pack_e2m1(operands.unscaled(projection._replace(scales=ones)).float())


@cache
def _weights(experts: int, features: int, columns: int, every_scale: bool) -> Weights:
    generator = operands.seeded(f"{features}x{columns}")
    projections = [operands.random_projection(generator, features, columns) for _ in range(experts)]
    codes = torch.stack([_dense_codes(each) for each in projections])
    scales = torch.stack([each.scales.view(torch.uint8) for each in projections])
    if every_scale:  # those of a row are neighbours, so that a small one cannot hide behind a large one
        least = torch.arange(features)[:, None] % (_LARGEST_SCALE_BYTE + 1)
        scales = (least + scales % 3).clamp(max=_LARGEST_SCALE_BYTE).byte()
    return Weights(codes, scales, reference.dequantize_weight(codes, scales).bfloat16())


def _tokens(problem: Problem, global_scales: Tensor) -> list[Tensor]:
    generator = operands.seeded(problem.name)
    tokens = [operands.random_tokens(generator, count, problem.columns) for count in problem.counts]
    if problem.every_scale:  # the blocks' scales then run from zero to over 300
        factors = 2.0 ** (torch.arange(problem.capacity)[:, None] % 22 - 12)
        tokens = [
            (rows * factors[: len(rows)] / scale).bfloat16()
            for rows, scale in zip(tokens, global_scales, strict=True)
        ]
    return tokens


def _run(problem: Problem, device: str, native_order: bool) -> list[Check]:
    experts, sizes = len(problem.counts), (problem.features, problem.columns)
    weights = _weights(experts, *sizes, problem.every_scale)
    global_scales = 2.0 ** torch.arange(experts)
    alphas = torch.linspace(0.7, 1.3, experts) / (global_scales * 2 * problem.columns**0.5)
    tokens = _tokens(problem, global_scales)
    counts = torch.tensor(problem.counts, dtype=torch.int32, device=device)
    live = torch.arange(problem.capacity, device=device) < counts[:, None]
    x = torch.full((*live.shape, problem.columns), torch.nan, dtype=torch.bfloat16, device=device)
    x[live] = torch.cat(tokens).to(device)
    out = x.new_full((*live.shape, problem.features), _UNTOUCHED)

    with checks.poisoned_allocations():
        packed = _ops.compress(weights.codes.to(device), weights.scales.to(device), problem.columns)
        native_sfa_bytes = library().moe_padded_sfa_bytes(experts, *sizes, True)
        checks.require_order(len(packed[2]) == native_sfa_bytes, native_order)
        arguments = (
            *packed,
            *_ops.quant_act(x, global_scales.to(device), counts, 0),
            alphas.to(device),
            counts,
        )
        _ops.group_mm(out, *arguments, *sizes)

    each_expert = map(checks.product, map(checks.quantized, tokens, global_scales), weights.matrices, alphas)
    expected = checks.Expected(*map(torch.cat, zip(*each_expert, strict=True)))
    results = [
        checks.close("out", out[live], expected),
        checks.equal("rows written", (out != _UNTOUCHED).any(-1), live),
    ]
    if not problem.every_scale:
        results += _gated(arguments, sizes, out, live)
    return results


def _gated(arguments: tuple[Tensor, ...], sizes: tuple[int, int], plain: Tensor, live: Tensor) -> list[Check]:
    """The gated product must give the very bytes of the plain one followed by the activation."""
    counts = arguments[-1]
    global_scales = torch.linspace(0.37, 2.9, len(counts), device=counts.device)
    results = []
    for name, options in _ACTIVATIONS.items():
        with checks.poisoned_allocations():
            fused = _ops.group_mm_swiglu_quant(*arguments, global_scales, *sizes, activation=name, **options)
        apart = _ops.silu_mul_quant_act(plain, global_scales, counts, 0, True, activation=name, **options)
        results += [
            checks.equal(f"{name} codes", fused[0][live], apart[0][live]),
            checks.equal(f"{name} scales", fused[1], apart[1]),
        ]
    return results


def cases(device: str, *, native_order: bool, every_tile: bool) -> list[Case]:
    return [
        Case(f"products-{problem.name}", partial(_run, problem, device, native_order))
        for problem in (PROBLEMS if every_tile else _ANY_DEVICE)
    ]
