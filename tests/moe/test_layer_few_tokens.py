"""Batches so small that a GPU takes each route by itself."""

import pytest
import torch

from moe.harness import PRECISIONS, SITU, Case, same
from moe.test_layer_routing import LAYOUTS


@PRECISIONS
@pytest.mark.parametrize(("hidden", "inner"), [(32, 32), (160, 96), (1056, 416), (4512, 32), (96, 1696)])
@pytest.mark.parametrize("top_k", [1, 3])
def test_widths_that_fit_no_step(device, quantize, hidden, inner, top_k):
    Case(device, 1, top_k=top_k, hidden=hidden, inner=inner, quantize=quantize).check()


@pytest.mark.parametrize(("quantize", "hidden", "inner"), [(False, 256, 128), (True, 1152, 640)])
@pytest.mark.parametrize("tokens", [1, 2, 4])
def test_exactly(device, quantize, hidden, inner, tokens):
    case = Case(
        device, 0, experts=64, live=range(3), hidden=hidden, inner=inner, quantize=quantize, exact=True
    )
    case.route([[token % 3, (token + 1) % 3] for token in range(tokens)]).check()


@PRECISIONS
@pytest.mark.parametrize("top_k", [5, 17, 32, 33])
def test_many_routes_of_one_token(device, quantize, top_k):
    case = Case(device, 0, experts=6, inner=640, quantize=quantize, **SITU)
    case.route(torch.randint(-1, 6, (1, top_k), generator=case.generator)).check()


@pytest.mark.parametrize("ids", [[-1, 2, 2], [4, 2**32 + 1, 0], [-1, -(2**63), 7]])
def test_ids_of_no_expert_add_nothing_whatever_their_weights(device, ids):
    case = Case(device, 0).route([ids])
    is_live = (case.ids >= 0) & (case.ids < 4)
    case.weights[~is_live] = torch.nan
    assert case.check().any() == is_live.any()


@PRECISIONS
def test_views_give_the_bits_of_their_copies(device, quantize):
    case = Case(device, 2, experts=64, live=range(4), quantize=quantize).route([[0, 3], [1, 2]])
    inputs = case.x, case.ids.int(), case.weights.bfloat16()
    for name, layout in LAYOUTS.items():
        case.x, case.ids, case.weights = map(layout, inputs)
        assert same(case.check(), case.layer(*(each.contiguous() for each in case.inputs))), name


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [32768, 32800])
def test_the_widest_token(hidden):
    Case("cuda", 1, experts=1, top_k=1, hidden=hidden, inner=32).check()


@pytest.mark.gpu
def test_each_call_waits_for_the_one_before():
    """Its kernels start while the earlier ones still run, and use the same scratch memory."""
    case = Case("cuda", 1, hidden=1024, inner=512, quantize=False, **SITU)

    def chain(between):
        x = case.x
        for _ in range(4):
            x = case.layer(x, case.ids, case.weights)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    graph.replay()
    assert expected.isfinite().all()
    assert expected.any()
    assert same(out, expected)
