"""The functions and the layers."""

import functools

import pytest
import torch

from compat.activation import definitions
from compat.activation.definitions import EPS, assert_rows_close, assert_same_passes, by_expert, exact, normal
from tilesieve.compat import activation
from tilesieve.compat.activation import layers

WIDTH = 512
ROWS = (2, 7, WIDTH)
SHAPES = {
    "rms_norm": (ROWS, (WIDTH,)),
    "fused_add_rms_norm": (ROWS, ROWS, (WIDTH,)),
    "poly_norm": (ROWS, (3,), (1,)),
    "fused_mul_poly_norm": (ROWS, ROWS, (3,), (1,)),
}
GROUPED = ((7, WIDTH), (7, WIDTH), (5, 3), (5, 1))
ENDS = [2, 2, 5]  # an empty group, and two rows of padding


@pytest.mark.parametrize("name", SHAPES)
def test_dense_functions(device, name):
    ours, true = (functools.partial(getattr(owner, name), eps=EPS) for owner in (activation, definitions))
    assert_same_passes(ours, true, normal(*SHAPES[name], device=device, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", SHAPES)
def test_eps_defaults_to_a_millionth(name):
    inputs = [x / 1000 if x.shape == ROWS else x for x in normal(*SHAPES[name])]
    assert_same_passes(getattr(activation, name), getattr(definitions, name), inputs)


def test_grouped_with_every_option(device):
    offsets = torch.tensor(ENDS, dtype=torch.int32, device=device)
    assert_same_passes(
        lambda *t: activation.fused_mul_grouped_poly_norm(*t[:4], offsets, EPS, 1, t[4], 1.5),
        lambda *t: by_expert(*t[:4], [1, 1, 3, 3, 3, -1, -1], EPS, t[4], 1.5),
        normal(*GROUPED, (7, 1), device=device),
    )


@pytest.mark.parametrize("off", [None, 0, -1.0])
def test_a_clamp_that_is_not_positive_is_off(off):
    inputs, experts = normal(*GROUPED), [0, 0, 2, 2, 2, -1, -1]
    true = by_expert(*exact(inputs), experts)
    offsets, ids = torch.tensor(ENDS, dtype=torch.int32), torch.tensor(experts, dtype=torch.int32)
    trained = activation.fused_mul_grouped_poly_norm(*inputs, offsets, hidden_clamp=off)
    served = activation.grouped_poly_norm_forward(*inputs, ids, None, 1, hidden_clamp=off)
    assert_rows_close([trained, served[:5]], [true, true[:5]])


def test_serving_from_the_halves_of_one_tensor(device):
    (gate_up,) = normal((6, 2 * WIDTH), device=device, dtype=torch.bfloat16)
    inputs = [*gate_up.chunk(2, dim=-1), *normal((3, 3), (3, 1), device=device)]
    ids = torch.tensor([[3, 0], [1, 2], [0, 3]], dtype=torch.int32, device=device)
    expert_map = torch.tensor([2, -1, 0, 1], dtype=torch.int32, device=device)
    out = activation.grouped_poly_norm_forward(*inputs, ids, expert_map, 2, EPS, 1.5)
    true, routed = by_expert(*exact(inputs), [1, 2, -1, 0, 2, 1], EPS, clamp=1.5), [0, 1, 3, 4, 5]
    assert out.dtype == torch.bfloat16
    assert_rows_close([out[routed]], [true[routed]])


def test_serving_leaves_unrouted_rows_unwritten():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        ids = torch.tensor([0, -1, 1, 2, -1, 3, 4], dtype=torch.int32)
        out = activation.grouped_poly_norm_forward(*normal(*GROUPED), ids, None, 1)
    finally:
        torch.use_deterministic_algorithms(before)
    assert torch.equal(out.isnan(), (ids < 0)[:, None].expand_as(out))


def test_serving_no_tokens():
    inputs = normal((0, 8), (0, 8), (5, 3), (5, 1))
    out = activation.grouped_poly_norm_forward(*inputs, torch.empty(0, 2, dtype=torch.int32), None, 2)
    assert out.shape == (0, 8)


@pytest.mark.parametrize(("count", "top_k", "message"), [(7, 0, "top_k"), (7, 2, "top_k"), (6, 2, "7 elem")])
def test_serving_refuses_ids_that_do_not_fit(count, top_k, message):
    ids = torch.zeros(count, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        activation.grouped_poly_norm_forward(*normal(*GROUPED), ids, None, top_k)


ONES = {"weight": torch.ones(WIDTH)}
THIRDS = {"weight": torch.full((3,), 1 / 3), "bias": torch.zeros(1)}
TABLES = {"weight": torch.full((5, 3), 1 / 3), "bias": torch.zeros(5, 1)}


@pytest.mark.parametrize(
    ("layer", "sizes", "state"),
    [
        (layers.RMSNorm, [WIDTH], ONES),
        (layers.FusedAddRMSNorm, [WIDTH], ONES),
        (layers.PolyNorm, [], THIRDS),
        (layers.FusedMulPolyNorm, [], THIRDS),
        (layers.FusedMulGroupedPolyNorm, [5], TABLES),
    ],
)
def test_layers_start_and_restart_with_the_same_state(layer, sizes, state):
    module = layer(*sizes)
    assert module.eps == 1e-6
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)

    module = layer(*sizes, dtype=torch.bfloat16)
    module.load_state_dict({name: value + 5 for name, value in state.items()})
    module.reset_parameters()
    rounded = {name: value.bfloat16() for name, value in state.items()}
    torch.testing.assert_close(dict(module.state_dict()), rounded, rtol=0, atol=0)


def as_function(module, *others):
    """Of the layer's tensor inputs, and then its parameters."""
    names = list(module.state_dict())

    def call(*tensors):
        parameters = dict(zip(names, tensors[-len(names) :], strict=True))
        return torch.func.functional_call(module, parameters, (*tensors[: -len(names)], *others))

    return call


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("rms_norm", layers.RMSNorm(WIDTH, EPS)),
        ("fused_add_rms_norm", layers.FusedAddRMSNorm(WIDTH, EPS)),
        ("poly_norm", layers.PolyNorm(EPS)),
        ("fused_mul_poly_norm", layers.FusedMulPolyNorm(EPS)),
    ],
)
def test_dense_layers(name, module):
    true = functools.partial(getattr(definitions, name), eps=EPS)
    assert_same_passes(as_function(module), true, normal(*SHAPES[name]))


def test_grouped_layer():
    (scores,) = normal((7,))
    assert_same_passes(
        as_function(layers.FusedMulGroupedPolyNorm(5, EPS), torch.tensor(ENDS), 2, scores, 1.5),
        lambda *t: by_expert(*t, [2, 2, 4, 4, 4, -1, -1], EPS, scores, 1.5),
        normal(*GROUPED),
    )
