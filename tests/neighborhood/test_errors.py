"""Bad input is refused by name, before anything is launched."""

import math

import pytest
import torch

import tilesieve
from attention.test_errors import raises
from neighborhood.harness import GridData
from neighborhood.windows import Grid
from tilesieve._native import library

GRID = Grid((6, 8), 3)

# From a good x, [2, 6, 8, 4, 32], to the arguments that replace good ones.
WINDOW_FAULTS = {
    "window is 7 and dilation is 1 on axis 0...length, 6": lambda x: {"window": 7},
    "window is 3 and dilation is 3 on axis 1...length, 8": lambda x: {"dilation": (2, 3)},
    "window is 4294967299 and": lambda x: {"window": 2**32 + 3},
    "window is 3 and dilation is 4611686018427387904": lambda x: {"dilation": 2**62},
    "window is 0 on axis 1...at least 1": lambda x: {"window": (3, 0)},
    "window is -3 on axis 0": lambda x: {"window": (-3, 3)},
    "dilation is 0 on axis 0...at least 1": lambda x: {"dilation": 0},
    "stride is 4 on axis 1...the window, 3": lambda x: {"stride": (1, 4)},
    "stride is 0 on axis 0": lambda x: {"stride": 0},
    "window is (3, 3, 3)...each of the grid's 2 axes": lambda x: {"window": (3, 3, 3)},
    "causal is [True]": lambda x: {"causal": [True]},
}
SCORE_FAULTS = WINDOW_FAULTS | {
    "q has shape [8, 4, 32]...1 to 3 grid axes": lambda x: {"q": x[0, 0]},
    "q has shape [1, 1, 2, 6, 8, 4, 32]": lambda x: {"q": x[None, None]},
    "k has the grid [8, 6], but must have [6, 8]": lambda x: {"k": x.transpose(1, 2)},
    "q has dtype int32": lambda x: {"q": x.int()},
    "k has dtype float16, but must be bfloat16": lambda x: {"k": x.half()},
    "k has shape [1, 48, 4, 32], but must be [2, 48, 4, 32]": lambda x: {"k": x[:1]},
    "on axis 0...length, 0": lambda x: dict.fromkeys("qk", x[:, :0]),
    "axis 1 has length 16384...134217728 tokens": lambda x: dict.fromkeys(
        "qk", x[:, :1, :1].expand(2, 2**14, 2**14, 4, 32)
    ),
    "bias has shape [4, 3, 3], but must be [4, 5, 5]": lambda x: {"bias": x.new_zeros(4, 3, 3)},
    "bias has shape [4, 25]": lambda x: {"bias": x.new_zeros(4, 25)},
    "bias...int64": lambda x: {"bias": x.new_zeros(4, 5, 5).long()},
}
FUSED_FAULTS = SCORE_FAULTS | {
    "v has the grid [48]": lambda x: {"v": x.flatten(1, 2)},
    "k has 3 heads, which must divide q's 4": lambda x: {"k": x[..., 1:, :]},
    "scale is nan": lambda x: {"scale": math.nan},
    "key_mask has shape [2, 48], but must be [2, 6, 8]": lambda x: {"key_mask": x.new_ones(2, 48).bool()},
    "key_mask has dtype bfloat16, but must be bool": lambda x: {"key_mask": x.new_ones(2, 6, 8)},
    "extra_k and extra_v must be given together": lambda x: {"extra_v": x[:, 0]},
    "extra_mask is given, but there is no extra_k": lambda x: {"extra_mask": x.new_ones(2, 8).bool()},
    "extra_k has shape [2, 6, 8, 4, 32]": lambda x: {"extra_k": x, "extra_v": x},
    "extra_v has shape [2, 6, 4, 32], but must be [2, 8, 4, 32]": lambda x: {
        "extra_k": x[:, 0],
        "extra_v": x[:, :, 0],
    },
    "extra_mask has shape [8], but must be [2, 8]": lambda x: {
        "extra_k": x[:, 0],
        "extra_v": x[:, 0],
        "extra_mask": x.new_ones(8).bool(),
    },
}
SUM_FAULTS = WINDOW_FAULTS | {
    "weights has shape [2, 48, 4, 8], but must be [2, 48, 4, 9]": lambda x: {"weights": x[..., :8]},
    "weights has dtype float32, but must be bfloat16": lambda x: {"weights": x[..., :9].float()},
    "weights has the grid [6, 7]": lambda x: {"weights": x[:, :, 1:, :, :9]},
}
JOINT_FAULTS = {
    "text_q has shape [2, 6, 8, 4, 32]...[batch, text, heads, size]": lambda x: {"text_q": x},
    "text_k has shape [2, 8, 2, 32], but must be [2, 8, 4, 32]": lambda x: {"text_k": x[:, 0, :, :2]},
    "text_v has shape [2, 6, 4, 32], but must be [2, 8, 4, 32]": lambda x: {"text_v": x[:, :, 0]},
    "text_mask has shape [2, 7], but must be [2, 8]": lambda x: {"text_mask": x.new_ones(2, 7).bool()},
    "text_mask has dtype torch.int64, but must be bool": lambda x: {"text_mask": x.new_ones(2, 8).long()},
}


@pytest.fixture
def data(device):
    return GridData(device, GRID, batch=2, heads=4, dtype=torch.bfloat16)


@pytest.fixture
def x(data):
    return data.on_grid(data.q)


@pytest.mark.parametrize("message", FUSED_FAULTS)
def test_fused_attention_names_a_bad_argument_and_the_next_call_works(data, x, message):
    arguments = {"q": x, "k": x, "window": 3, **FUSED_FAULTS[message](x)}
    with raises(message):
        tilesieve.neighborhood_attention(**{"v": arguments["q"], **arguments})
    data.check()


@pytest.mark.parametrize("message", SCORE_FAULTS)
def test_the_scores_name_a_bad_argument(x, message):
    with raises(message):
        tilesieve.neighborhood_scores(**{"q": x, "k": x, "window": 3, **SCORE_FAULTS[message](x)})


@pytest.mark.parametrize("message", SUM_FAULTS)
def test_the_sum_names_a_bad_argument(x, message):
    with raises(message):
        tilesieve.neighborhood_sum(**{"weights": x[..., :9], "v": x, "window": 3, **SUM_FAULTS[message](x)})


@pytest.mark.parametrize("message", JOINT_FAULTS)
def test_joint_attention_names_a_bad_argument(x, message):
    text = dict.fromkeys(["text_q", "text_k", "text_v"], x[:, 0])
    with raises(message):
        tilesieve.joint_attention(x, x, x, window=3, **text | JOINT_FAULTS[message](x))


def test_merging_names_a_bad_argument():
    out, lse = torch.zeros(1, 5, 2, 8), torch.zeros(1, 2, 5)
    for message, arguments in {
        "outs has 2 tensors and lses has 1": ([out, out], [lse]),
        "outs has 0 tensors": ([], []),
        "outs[0] has shape [5, 2, 8]": ([out[0]], [lse]),
        "outs[1] has shape [1, 1, 2, 8], but must be [1, 5, 2, 8]": ([out, out[:, :1]], [lse, lse]),
        "lses[1] has shape [1, 5, 2], but must be [1, 2, 5]": ([out, out], [lse, lse.mT]),
        "outs[0] has dtype torch.int32": ([out.int()], [lse]),
    }.items():
        with raises(message):
            tilesieve.merge_attentions(*arguments)


def test_a_wrong_type_is_named():
    x = torch.zeros(1, 5, 1, 4)
    with raises("v is a NoneType", TypeError):
        tilesieve.neighborhood_attention(x, x, None, 3)
    with raises("key_mask is a list", TypeError):
        tilesieve.neighborhood_attention(x, x, x, 3, key_mask=[[True] * 5])
    with raises("window is 3.0...int", TypeError):
        tilesieve.neighborhood_attention(x, x, x, 3.0)
    with raises("causal is no...bool", TypeError):
        tilesieve.neighborhood_scores(x, x, 3, causal="no")


def test_the_library_checks_what_python_never_gets_wrong():
    native, x, slots = library(), torch.zeros(1, 6, 2, 4), torch.zeros(1, 6, 2, 3)
    axis, lse = [6, 3, 1, 1, False], torch.zeros(1, 2, 6)
    with raises("the grid has 0 axes"):
        native.neighborhood_window_keys([])
    with raises("the grid has 4 axes"):
        native.neighborhood_window_keys(4 * axis)
    with raises("q has 6 tokens, but the grid has 36"):
        native.neighborhood_scores(2 * axis, x, x, slots)
    with raises("scores is written, so it must be contiguous"):
        native.neighborhood_scores(axis, x, x, x[..., :3])
    with raises("k has 5 tokens, but the grid has 6"):
        native.neighborhood_forward_workspace(x, x[:, 1:], x[:, 1:], *[None] * 8, axis, None)
    with raises("bias must be contiguous"):
        native.neighborhood_forward_workspace(x, x, x, torch.zeros(5, 2).T, *[None] * 7, axis, None)
    inputs, usual = (x, x, x, None, x, x, *[None] * 5, axis, None), (x, lse, x, None, x, x, x)
    with raises("d_bias is given, but there is no bias"):
        native.neighborhood_backward_workspace(*inputs, *usual, torch.zeros(2, 5), x, x, False)
    with raises("d_extra_k and d_extra_v must be given"):
        native.neighborhood_backward_workspace(*inputs, *usual, None, x, None, False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "bias", "key_mask", "extra_v", "extra_mask"])
def test_an_argument_on_another_device_is_refused(name):
    data = GridData("cuda", GRID).with_bias().with_extra_keys(2)
    data.key_mask, data.extra_mask = data.flags(GRID.tokens, 1), data.flags(2, 1)
    arguments = {each: data.on_grid(getattr(data, each)) for each in ("q", "k", "v", "key_mask")}
    arguments |= {each: getattr(data, each) for each in ("bias", "extra_k", "extra_v", "extra_mask")}
    with raises(f"{name} is on cpu...must be on q's device, cuda"):
        tilesieve.neighborhood_attention(window=3, **arguments | {name: arguments[name].cpu()})


@pytest.mark.gpu
def test_float64_on_the_gpu_raises_instead_of_falling_back():
    x = torch.zeros(1, 5, 1, 4, dtype=torch.float64, device="cuda")
    with raises("float64", NotImplementedError):
        tilesieve.neighborhood_attention(x, x, x, 3)
    with raises("float64", NotImplementedError):
        tilesieve.neighborhood_scores(x, x, 3)
