"""A small problem from each family, behind one interface, on kernels that `tilesieve precompile` lists."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import tilesieve
from attention.harness import Data, attention_with
from decoding.caches import Cache
from masks import predicates
from moe import reference
from moe.harness import Case
from neighborhood.harness import GridData
from neighborhood.windows import Grid
from norm.calls import Call

BF16 = torch.bfloat16


class Workload(NamedTuple):
    run: Callable  # () -> results
    check: Callable  # (results), against float64


def _on_cpu(results):
    return {name: x.cpu() for name, x in results.items()}


def _attention(device, seed, backward, _workspace):
    tokens = 150 + 20 * seed
    data, twin = (
        Data(each, tokens, heads=2, kv_heads=1, size=64, dtype=BF16, seed=seed) for each in (device, "cpu")
    )
    if not backward:
        data.d_out = twin.d_out = None
    lengths = [100, tokens - 100]
    on_device = torch.tensor(lengths, device=device)
    return Workload(
        lambda: data.differentiate(attention_with(tilesieve.masks.documents(on_device, tokens=tokens))),
        lambda results: twin.compare(_on_cpu(results), predicates.documents(lengths, tokens)[None, None]),
    )


def _decoding(device, seed, _backward, workspace):
    cache, twin = (
        Cache(each, [300 + 90 * seed, 33], page_size=16, size=64, dtype=BF16, seed=seed)
        for each in (device, "cpu")
    )
    arguments = cache.arguments()
    return Workload(
        lambda: tilesieve.decode_attention(**arguments, return_lse=True, workspace=workspace),
        lambda results: twin.compare([each.cpu() for each in results]),
    )


def _neighborhood(device, seed, backward, _workspace):
    grid = Grid((9, 11 + seed), 5)
    data, twin = (GridData(each, grid, heads=2, dtype=BF16, seed=seed) for each in (device, "cpu"))
    if not backward:
        data.d_out = twin.d_out = None
    return Workload(
        lambda: data.differentiate(data.attention()), lambda results: twin.compare(_on_cpu(results))
    )


def _norm(operator):
    def workload(device, seed, backward, _workspace):
        call = Call(device, operator, 200 + 9 * seed, 128, dtypes=(BF16, BF16), seed=seed)
        if backward:
            return Workload(call.differentiate, lambda results: call.compare(results, "cpu"))
        call.d_out = None
        return Workload(
            lambda: call.named(call.norm(*call.tensors())), lambda results: call.compare(results, "cpu")
        )

    return workload


def _experts(device, seed, _backward, workspace):
    case = Case(device, 5 + 7 * seed, experts=3, hidden=96, inner=32, seed=seed)
    case.layer.workspace = workspace
    return Workload(lambda: case.layer(*case.inputs), lambda out: reference.check(out, case.bounds()))


_MAKERS = {
    "attention": _attention,
    "decoding": _decoding,
    "neighborhood": _neighborhood,
    "rms_norm": _norm("add"),
    "poly_norm": _norm("grouped"),
    "experts": _experts,
}
FAMILIES = list(_MAKERS)
each_family = pytest.mark.parametrize("family", FAMILIES)


def make(family, device, seed=0, *, backward=True, workspace=None):
    """Larger seeds give larger problems. Families that have no backward pass or workspace ignore those."""
    workload = _MAKERS[family](device, seed, backward, workspace)
    if device != "cpu":
        torch.cuda.synchronize()  # so that any stream may read its inputs
    return workload


def use_every_family(device, **options):
    for family in FAMILIES:
        workload = make(family, device, **options)
        workload.check(workload.run())
