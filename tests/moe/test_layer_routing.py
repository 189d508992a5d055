"""Routes of every kind, and inputs in every layout."""

import pytest
import torch

from moe import reference
from moe.harness import PRECISIONS, Case, same

SMALL = {"hidden": 64, "inner": 32}


@pytest.mark.parametrize(
    ("tokens", "top_k"),
    [(1, 8), (255, 8), (256, 8), (257, 8), (2049, 1), (3000, 7), (5, 33), (9, 64), (9, 65), (50, 70)],
)
def test_few_and_many_routes(backend, tokens, top_k):
    case = Case(backend, 0, experts=12, **SMALL)
    case.route(torch.randint(-1, 12, (tokens, top_k), generator=case.generator)).check()


@pytest.mark.parametrize("tokens", [7, 1500])
@pytest.mark.parametrize("experts", [1, 33, 896, 4096])
def test_few_and_many_experts(backend, experts, tokens):
    live = sorted({0, experts // 32, experts // 2, experts - 1})
    case = Case(backend, 0, experts=experts, live=live, **SMALL)
    ids = torch.randint(experts, (tokens, 3), generator=case.generator)
    ids[:, 1] = torch.tensor(live)[torch.arange(tokens) % len(live)]
    case.route(ids).check()


@PRECISIONS
@pytest.mark.parametrize("crowd", [90, 2500])
def test_skew_drops_no_token(backend, quantize, crowd):
    case = Case(backend, 0, experts=64, live=range(6), quantize=quantize)
    assert case.route_counts([2, 0, crowd, 1, 0, 30]).check().any(dim=1).all()


@PRECISIONS
def test_an_expert_chosen_twice_counts_twice(backend, quantize):
    Case(backend, 0, quantize=quantize).route([[1, 1, 1], [0, 3, 0], [2, 2, 3]] * 7).check()


@PRECISIONS
@pytest.mark.parametrize("repeats", [1, 400])
def test_ids_of_no_expert_add_nothing_whatever_their_weights(backend, quantize, repeats):
    ids = [[0, -1], [-1, -1], [3, 7], [4, -(2**63)], [2**32 + 1, 2], [2**63 - 1, 1 - 2**32]]
    case = Case(backend, 0, quantize=quantize).route(ids * repeats)
    case.weights[(case.ids < 0) | (case.ids > 3)] = torch.nan
    case.x[1] = torch.nan
    assert case.check()[:6].any(dim=1).tolist() == [True, False, True, False, True, False]


def test_experts_of_other_ranks_add_nothing_whatever_their_weights(backend):
    case = Case(backend, 30, experts=8, live=[3, 4])
    case.layer = case.new_layer(experts=range(3, 5))
    case.weights[(case.ids < 3) | (case.ids > 4)] = torch.nan
    assert case.check().any()


@pytest.mark.parametrize("tokens", [3, 1500])
def test_no_route_at_all_gives_zeros(backend, tokens):
    assert not Case(backend, 0).route([[-1, 4]] * tokens).run().any()


@PRECISIONS
@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (0, 0), (5, 0)])
def test_an_empty_batch_or_choice(backend, quantize, tokens, top_k):
    case = Case(backend, tokens, top_k=top_k, quantize=quantize)
    assert same(case.run(), torch.zeros(tokens, 256, dtype=torch.bfloat16))
    case.draw(5).check()


@pytest.mark.parametrize("tokens", [9, 1100])
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("weight_type", [torch.float32, torch.bfloat16])
def test_dtypes_of_routes(backend, tokens, id_type, weight_type):
    case = Case(backend, tokens, **SMALL)
    case.ids[::3, 0] = -1
    case.ids, case.weights = case.ids.to(id_type), (case.weights - 0.5).to(weight_type)
    case.check()


def within_poison(tensor, strides, offset):
    size = offset + sum(extent * stride for extent, stride in zip(tensor.shape, strides, strict=True))
    storage = tensor.new_full([size], torch.nan if tensor.is_floating_point() else 0)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


LAYOUTS = {
    "padded rows": lambda t: within_poison(t, (t.shape[1] + 8, 1), 8),
    "odd rows": lambda t: within_poison(t, (t.shape[1] + 3, 1), 0),
    "misaligned": lambda t: within_poison(t, (t.shape[1], 1), 1),
    "transposed": lambda t: within_poison(t, (1, t.shape[0]), 0),
    "every other": lambda t: within_poison(t, (2 * t.shape[1], 2), 0),
    "one row": lambda t: t[:1].expand_as(t),
    "one column": lambda t: t[:, :1].expand_as(t),
}


@PRECISIONS
@pytest.mark.parametrize("tokens", [11, 1100])
def test_views_give_the_bits_of_their_copies(backend, quantize, tokens):
    case = Case(backend, tokens, quantize=quantize, **SMALL)
    inputs = case.inputs
    for name, layout in LAYOUTS.items():
        case.x, case.ids, case.weights = map(layout, inputs)
        assert same(case.run(), case.layer(*(each.contiguous() for each in case.inputs))), name


@pytest.mark.parametrize("axes", [(), (2, 6), (2, 1, 3), (3, 0)])
def test_leading_axes(backend, axes):
    case = Case(backend, torch.Size(axes).numel())
    out = case.layer(*(each.view(*axes, each.shape[1]) for each in case.inputs))
    assert out.shape == (*axes, 256)
    reference.check(out.view(-1, 256), case.bounds())
