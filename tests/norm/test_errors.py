"""Bad arguments to the public norms are refused by name."""

import math

import pytest
import torch

import tilesieve as ts
from norm.calls import NORMS, SINGLE, Call
from norm.harness import LANES, OPERATORS

IDS = torch.zeros(9, dtype=torch.int32)


def call_with(operator, **changes):
    call = Call("cpu", operator, 9, 8, dtypes=SINGLE)
    return NORMS[operator][0](**dict(zip(call.names, call.tensors(), strict=True)) | changes)


@pytest.mark.parametrize("operator", OPERATORS)
def test_what_is_no_tensor(operator):
    optional = {"scores", "offsets"} if operator not in ("rms", "add") else {"weight"}
    for name in NORMS[operator][1]:
        for value in [[1.0]] if name in optional else [[1.0], None]:
            with pytest.raises(TypeError, match=f"{name} is a {type(value).__name__}, but must be a tensor"):
                call_with(operator, **{name: value})


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.tensor(1.0)}, r"x has shape \[\], but its last axis"),
        ({"x": torch.ones(9, 0)}, "its last axis must have 1 to"),
        ({"eps": -1.0}, "eps is -1"),
        ({"eps": math.nan}, "eps is nan"),
        ({"weight": torch.ones(5)}, r"weight has shape \[5\]"),
        ({"weight": torch.ones(4, 3, dtype=torch.int32)}, "weight has dtype int32"),
        ({"weight": torch.ones(3, device="meta")}, "x is on cpu, but .* is on meta"),
    ],
)
def test_refusals_that_all_share(operator, changes, message):
    with pytest.raises(ValueError, match=message):
        call_with(operator, **changes)


@pytest.mark.parametrize(
    ("operator", "changes", "message"),
    [
        ("rms", {"x": torch.ones(9, 8, dtype=torch.int64)}, "x has dtype int64"),
        ("add", {"residual": torch.ones(8)}, r"residual has shape \[8\], but must have x's"),
        ("gated", {"mul": torch.ones(9, 1)}, r"mul has shape \[9, 1\], but must have x's"),
        ("poly", {"bias": torch.ones(8)}, "bias has shape .* 1 element"),
        ("grouped", {"bias": torch.ones(1)}, "bias has shape .* 5 elements"),
        ("grouped", {"offsets": None}, "exactly one of offsets and ids"),
        ("grouped", {"ids": IDS}, "exactly one of offsets and ids"),
        ("grouped", {"offsets": torch.ones(2)}, "offsets has dtype float32"),
        ("grouped", {"first_expert": 3}, "3 groups from expert 3 on, but weight has 5"),
        ("grouped", {"first_expert": -1}, "from expert -1 on"),
        ("grouped", {"expert_map": IDS}, "expert_map translates ids"),
        ("grouped", {"offsets": None, "ids": IDS[:8]}, "ids has shape .* 9 elements"),
        ("grouped", {"offsets": None, "ids": IDS, "first_expert": 1}, "goes with offsets only"),
        ("grouped", {"scores": torch.ones(8)}, "scores has shape .* 9 elements"),
        ("grouped", {"scores": IDS}, "scores has dtype int32"),
        ("grouped", {"clamp": 0}, "clamp is 0, but must be positive"),
    ],
)
def test_refusals_of_one_form(operator, changes, message):
    with pytest.raises(ValueError, match=message):
        call_with(operator, **changes)


def test_the_form_with_ids_has_no_gradient():
    out = call_with("grouped", offsets=None, ids=IDS, x=torch.ones(9, 8, requires_grad=True))
    with pytest.raises(NotImplementedError, match="sort the rows by expert"):
        out.sum().backward()


@pytest.mark.gpu
def test_the_gpu_refuses_and_carries_on():
    call = Call("cuda", "rms", 21, LANES)
    with pytest.raises(ValueError, match="weight is on cpu"):
        ts.rms_norm(call.x, call.weight.cpu())
    with pytest.raises(NotImplementedError, match="float64"):
        ts.rms_norm(call.x.double())
    call.compare({"out": call.norm(*call.tensors())})
