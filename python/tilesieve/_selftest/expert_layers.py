"""`SparseExperts` against float64, in every tile and under every way of sharing out its work."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilesieve._checkpoints.format import Projection
from tilesieve._selftest import expert_checks as checks
from tilesieve._selftest import expert_operands as operands
from tilesieve._selftest.expert_operands import MIDDLE, NARROW, SMALL, WIDE
from tilesieve._selftest.results import Case, Check
from tilesieve.nn import SparseExperts
from tilesieve.torch._expert_parallel import served
from tilesieve.torch._library import library_for


class Shape(NamedTuple):
    experts: int
    hidden: int
    inner: int


class Problem(NamedTuple):
    name: str
    shape: Shape
    top_k: int
    routes: int  # those beyond the counts have the id -1
    counts: tuple[int, ...]  # of routes to each expert
    moved: bool = False  # loaded on the CPU, so that the device has to pack the weights anew


# So few items, of so many steps, that blocks split those of both products.
_DEEP = Shape(experts=4, hidden=1376, inner=1312)
# So many items that blocks take several in turn.
_CROWDED = Shape(experts=256, hidden=288, inner=160)


def _deep(load: operands.Load, *counts: int) -> Problem:
    top_k = 8 if load is WIDE else 2
    return Problem(f"split-{load.name}", _DEEP, top_k, _DEEP.experts * load.mean_tokens, counts)


def _crowded(load: operands.Load, busiest: int) -> Problem:
    """Each tile has a loop for each width in steps of 8 or 16 tokens, so counts rise by fewer."""
    rising = range(busiest, 0, -7)
    counts = (*rising, *(expert % 5 for expert in range(len(rising), _CROWDED.experts)))
    return Problem(f"crowded-{load.name}", _CROWDED, 8, _CROWDED.experts * load.mean_tokens, counts)


_ANY_DEVICE = [Problem("one-token", _DEEP, 2, 2, (0, 1, 0, 1)), _deep(MIDDLE, 1, 97, 0, 59)]
PROBLEMS = [
    *_ANY_DEVICE,
    _deep(NARROW, 9, 3, 2, 17)._replace(name="moved", moved=True),
    _deep(NARROW, 1, 0, 19, 9),
    _deep(SMALL, 37, 0, 5, 30),
    _deep(WIDE, 117, 201, 0, 1),
    _crowded(NARROW, 100),
    _crowded(SMALL, 71),
    _crowded(MIDDLE, 135),
    _crowded(WIDE._replace(mean_tokens=100), 262),  # its experts alone make tiles enough
]


class Expert(NamedTuple):
    projections: list[Projection]  # gate, up and down
    matrices: list[Tensor]


@cache
def _experts(shape: Shape) -> list[Expert]:
    generator = operands.seeded(str(shape))
    sizes = (shape.inner, shape.hidden), (shape.inner, shape.hidden), (shape.hidden, shape.inner)
    experts = []
    for _ in range(shape.experts):
        gate, up, down = (operands.random_projection(generator, *size) for size in sizes)
        projections = [gate, up._replace(input_scale=gate.input_scale), down]
        experts.append(Expert(projections, [operands.unscaled(each) for each in projections]))
    return experts


def _inputs(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    generator = operands.seeded(problem.name)
    counts = torch.tensor([problem.routes - sum(problem.counts), *problem.counts])
    ids = torch.repeat_interleave(counts) - 1
    ids = ids[torch.randperm(problem.routes, generator=generator)].view(-1, problem.top_k)
    weights = 0.5 + torch.rand(ids.shape, generator=generator)
    return operands.random_tokens(generator, len(ids), problem.shape.hidden), ids.int(), weights.bfloat16()


def _project(rows: Tensor, projection: Projection, matrix: Tensor, *, quantized: bool) -> checks.Expected:
    alpha = projection.global_scale.reciprocal()
    if quantized and projection.input_scale is not None:
        rows, alpha = checks.quantized(rows, projection.input_scale), alpha / projection.input_scale
    return checks.product(rows, matrix, alpha)


def _expected(shape: Shape, x: Tensor, ids: Tensor, weights: Tensor, quantized: bool) -> checks.Expected:
    total = checks.Expected(*torch.zeros(2, *x.shape, dtype=torch.float64))
    project = partial(_project, quantized=quantized)
    for number in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == number).nonzero().unbind(1)
        *gate_up, down = zip(*_experts(shape)[number], strict=True)
        # Rounded as the layer rounds them, since that decides the codes of the next product's input.
        gate, up = (project(x[tokens], *each).values.float().bfloat16() for each in gate_up)
        for whole, part in zip(total, project(silu(gate) * up, *down), strict=True):
            whole.index_add_(0, tokens, part * weights[tokens, choices, None])
    return total


def _layer(problem: Problem, device: str, quantized: bool, native_order: bool) -> SparseExperts:
    layer = SparseExperts(
        *problem.shape, quantize_activations=quantized, device="cpu" if problem.moved else device
    )
    for number, expert in enumerate(_experts(problem.shape)):
        layer._store(number, expert.projections)
    layer.to(device)
    checks.require_order(layer._native_order, native_order)
    return layer


def _run(problem: Problem, device: str, quantized: bool, native_order: bool) -> list[Check]:
    layer, inputs = _layer(problem, device, quantized, native_order), _inputs(problem)
    with checks.poisoned_allocations():
        out, again = (layer(*(each.to(device) for each in inputs)) for _ in range(2))
    return [
        checks.close("out", out, _expected(problem.shape, *inputs, quantized)),
        checks.equal("second run", again.view(torch.int16), out.view(torch.int16)),
    ]


def _receive(problem: Problem, device: str, native_order: bool) -> list[Check]:
    """As if one other rank had sent a row of FP4 for each route."""
    layer = _layer(problem, device, True, native_order)
    x, ids, _ = _inputs(problem)
    tokens, experts = (ids >= 0).nonzero()[:, 0], ids[ids >= 0]
    scale_bits = layer.get_buffer("_input_scales").cpu()[experts].view(torch.int32)
    sources = torch.stack([tokens.int(), scale_bits], 1).to(device)
    tickets = torch.stack([experts, torch.arange(len(experts), dtype=torch.int32)], 1).to(device)
    with checks.poisoned_allocations():
        native = library_for(sources)
        rows = sources.new_empty(
            len(sources), native.moe_parallel_row_bytes(x.shape[1], True), dtype=torch.uint8
        )
        native.moe_parallel_pack(x.to(device), sources, True, rows)
        out = served(layer._share(), (tickets.new_full((1, 2), len(tickets)), tickets, rows))
    expected = _expected(problem.shape, x[tokens], experts[:, None], torch.ones(len(tokens), 1), True)
    return [checks.close("out", out, expected)]


def cases(device: str, *, quantized: bool, native_order: bool, every_tile: bool) -> list[Case]:
    mode = "w4a4" if quantized else "w4a16"
    layers = [
        Case(f"{mode}-{problem.name}", partial(_run, problem, device, quantized, native_order))
        for problem in (PROBLEMS if every_tile else _ANY_DEVICE)
    ]
    received = Case("w4a4-received", partial(_receive, _deep(MIDDLE, 41, 0, 70, 3), device, native_order))
    return [*layers, received] if quantized else layers
