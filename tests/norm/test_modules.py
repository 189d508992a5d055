"""The norms as layers."""

import functools

import pytest
import torch

import tilesieve as ts
from norm.calls import SINGLE, Call

THIRDS = {"weight": torch.full((3,), 1 / 3), "bias": torch.zeros(1)}
LAYERS = {
    "rms": (functools.partial(ts.nn.RMSNorm, 8), {"weight": torch.ones(8)}),
    "add": (functools.partial(ts.nn.AddRMSNorm, 8), {"weight": torch.ones(8)}),
    "poly": (ts.nn.PolyNorm, THIRDS),
    "gated": (ts.nn.GatedPolyNorm, THIRDS),
    "grouped": (
        functools.partial(ts.nn.GroupedPolyNorm, 5, clamp=2.0),
        {name: x.expand(5, -1) for name, x in THIRDS.items()},
    ),
}


@pytest.mark.parametrize("operator", LAYERS)
def test_initial_values_and_their_reset(operator):
    make, initial = LAYERS[operator]
    torch.testing.assert_close(make().state_dict(), initial, rtol=0, atol=0)

    layer = make(device="meta", dtype=torch.bfloat16)
    assert layer.weight.is_meta
    for parameter in layer.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), {name: x.bfloat16() for name, x in initial.items()})


@pytest.mark.parametrize("operator", LAYERS)
def test_a_layer_computes_its_function(operator):
    call, (make, initial) = Call("cpu", operator, 9, 8, dtypes=SINGLE), LAYERS[operator]
    call.eps = 0.25
    layer = make(call.eps)
    layer.load_state_dict({name: getattr(call, name) for name in initial})
    inputs = {name: getattr(call, name) for name in call.names if name not in initial}
    results = call.named(layer(**inputs, **({"first_expert": 1} if operator == "grouped" else {})))
    results["out"].backward(call.d_out)
    call.compare(results | {f"d_{name}": x.grad for name, x in layer.named_parameters()})


def test_the_grouped_layer_serves_unsorted_rows():
    call = Call("cpu", "grouped", 4, 8, dtypes=SINGLE).with_ids([2, 0, -1, 1], 2, expert_map=[1, -1, 0])
    layer = ts.nn.GroupedPolyNorm(2, call.eps, clamp=call.clamp)
    layer.load_state_dict({"weight": call.weight, "bias": call.bias})
    call.compare(
        {"out": layer(call.x, call.mul, ids=call.ids, expert_map=call.expert_map, scores=call.scores)}
    )


@pytest.mark.parametrize("affine", [False, True])
def test_rms_norm_stands_in_for_pytorchs(affine):
    theirs, ours = (kind(8, 1e-3, elementwise_affine=affine) for kind in (torch.nn.RMSNorm, ts.nn.RMSNorm))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 8)
    torch.testing.assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match=r"has shape .*, but must be .*[78]"):
        ours(x[:, :7])


@pytest.mark.parametrize(("kind", "name"), [(ts.nn.RMSNorm, "size"), (ts.nn.GroupedPolyNorm, "experts")])
def test_an_empty_layer_is_refused(kind, name):
    with pytest.raises(ValueError, match=f"{name} is 0"):
        kind(0)


@pytest.mark.parametrize("arguments", [((8,), 1e-6), (8, None)], ids=str)
def test_what_only_pytorchs_layer_takes_is_refused(arguments):
    with pytest.raises(TypeError, match="must be an integer and a number"):
        ts.nn.RMSNorm(*arguments)
