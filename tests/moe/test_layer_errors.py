import re

import pytest
import torch

from moe.harness import Case
from tilesieve.nn import SparseExperts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 0}, "num_experts is 0, but must be a positive integer"),
        ({"num_experts": 4097}, "4097 experts, but must have from 1 to 4096"),
        ({"hidden_size": 200}, "hidden_size is 200, but must be a positive multiple of 32"),
        ({"inner_size": 64.0}, "inner_size is 64.0, but must be a positive multiple of 32"),
        (
            {"experts": range(2, 5)},
            "experts is range(2, 5), but must be a non-empty, unbroken part of range(0, 4)",
        ),
        ({"experts": range(2, 2)}, "experts is range(2, 2)"),
        ({"experts": range(0, 4, 2)}, "experts is range(0, 4, 2)"),
        ({"experts": range(-1, 2)}, "experts is range(-1, 2)"),
        ({"experts": [0, 1]}, "experts is [0, 1], but must be a range"),
        ({"inner": range(48)}, "part of range(0, 64), between multiples of 32"),
        ({"inner": range(16, 64)}, "inner is range(16, 64)"),
        ({"activation": "gelu"}, "activation is 'gelu', but must be 'silu' or 'situ'"),
        ({"beta": 4.0}, "only 'situ' takes them"),
        ({"activation": "situ", "beta": 0}, "beta is 0, but must be positive and finite"),
        ({"activation": "situ", "linear_beta": float("nan")}, "linear_beta is nan, but must be positive"),
        ({"workspace": torch.empty(9)}, "workspace is a Tensor, but must be a tilesieve.nn.Workspace"),
    ],
)
def test_a_layer_that_cannot_be(options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        SparseExperts(**{"num_experts": 4, "hidden_size": 32, "inner_size": 64, **options})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", torch.Tensor.float, "x has dtype float32, but must be bfloat16"),
        ("x", torch.Tensor.half, "x has dtype float16, but must be bfloat16"),
        ("x", lambda x: x[:, :128], "x has shape [6, 128], but must be [tokens, 256]"),
        ("x", lambda x: x[:5], "have shapes [5, 256], [6, 2] and [6, 2], but must be [..., hidden_size]"),
        ("x", lambda x: x.view(2, 3, 256), "have shapes [2, 3, 256], [6, 2] and [6, 2]"),
        ("x", lambda x: x[0, 0], "have shapes [], [6, 2] and [6, 2]"),
        ("ids", torch.Tensor.float, "topk_ids has dtype float32, but must be int32 or int64"),
        ("ids", torch.Tensor.tolist, "topk_ids is a list, but must be a tensor"),
        ("weights", torch.Tensor.double, "topk_weights has dtype float64, but must be float32 or bfloat16"),
        ("weights", lambda weights: weights[:, :1], "have shapes [6, 256], [6, 2] and [6, 1]"),
        ("weights", lambda _: None, "topk_weights is a NoneType, but must be a tensor"),
    ],
)
def test_a_bad_input_is_named_and_the_layer_still_works(device, name, spoil, message):
    case = Case(device, 6)
    setattr(case, name, spoil(getattr(case, name)))
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        case.layer(*case.inputs)
    case.draw(6).check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "ids", "weights"])
def test_an_input_on_another_device(name):
    case = Case("cuda", 6)
    setattr(case, name, getattr(case, name).cpu())
    with pytest.raises(ValueError, match=f"{name} is on cpu.*but must be on cuda"):
        case.layer(*case.inputs)


def test_a_layer_left_on_the_meta_device_gives_no_result():
    with pytest.raises(ValueError, match="x is on cpu, but the experts are on meta"):
        SparseExperts(4, 256, 128, device="meta")(*Case("cpu", 6).inputs)


def test_the_debug_switch_names_an_id_of_no_expert(debug_switch):
    case = Case("cpu", 0).route([[0, -1], [3, 7]])
    with pytest.raises(ValueError, match=re.escape("topk_ids[1, 1] is 7, but must be from 0 to 3")):
        case.run()
