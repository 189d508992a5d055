"""Bad input is refused by name, before anything is launched."""

import math
import re

import pytest
import torch

import tilesieve
from attention.harness import Data
from tilesieve import masks
from tilesieve._native import library


def raises(message, error=ValueError):
    return pytest.raises(error, match=".*".join(map(re.escape, message.split("..."))))


def any_mask(like, batch=1, heads=1, queries=10, keys=12):
    bounds = torch.zeros(batch, heads, keys, 4, dtype=torch.int32, device=like.device)
    return masks.intervals(bounds, query_length=queries)


# From good q [2, 10, 4, 64] and k [2, 12, 2, 64] to the arguments that replace them.
FAULTS = {
    "q has shape [10, 4, 64]...[batch, tokens, heads, size]": lambda q, k: {"q": q[0]},
    "k has shape [1, 2, 12, 2, 64]": lambda q, k: {"k": k[None]},
    "v has shape []": lambda q, k: {"v": k.sum()},
    "q has dtype int32...float8_e4m3fn, float16, bfloat16, float32 or float64": lambda q, k: {"q": q.int()},
    "k has dtype float16, but must be bfloat16": lambda q, k: {"k": k.half()},
    "v has dtype float32, but must be bfloat16": lambda q, k: {"v": k.float()},
    "k has shape [1, 12, 2, 64], but must be [2, 12, 2, 64]": lambda q, k: {"k": k[:1]},
    "k has shape [2, 12, 2, 32], but must be [2, 12, 2, 64]": lambda q, k: {"k": k[..., :32]},
    "v has shape [2, 11, 2, 64], but must be [2, 12, 2, 64]": lambda q, k: {"v": k[:, 1:]},
    "v has shape [2, 12, 1, 64], but must be [2, 12, 2, 64]": lambda q, k: {"v": k[:, :, 1:]},
    "k has 2 heads, which must divide q's 3": lambda q, k: {"q": q[:, :, 1:]},
    "k has shape [2, 12, 0, 64]...at least one head": lambda q, k: {"k": k[:, :, :0]},
    "q has shape [2, 10, 4, 0]...one channel": lambda q, k: {"q": q[..., :0]},
    "q has shape [2, 1073741825, 4, 64]...1073741824": lambda q, k: {
        "q": q[:, :1].expand(2, 2**30 + 1, 4, 64)
    },
    "k has shape [2, 4294967308, 2, 64]": lambda q, k: {"k": k[:, :1].expand(2, 2**32 + 12, 2, 64)},
    "scale is nan...finite": lambda q, k: {"scale": math.nan},
    "scale is -inf": lambda q, k: {"scale": -math.inf},
    "scale is 1e+300": lambda q, k: {"scale": 1e300},
    "softcap is 0...positive": lambda q, k: {"softcap": 0},
    "softcap is -1": lambda q, k: {"softcap": -1.0},
    "softcap is inf": lambda q, k: {"softcap": math.inf},
    "softcap is nan": lambda q, k: {"softcap": math.nan},
    "softcap is 1e-60": lambda q, k: {"softcap": 1e-60},
    "sink has shape [2], but must be [4]": lambda q, k: {"sink": q.new_zeros(2)},
    "sink has shape [1, 4], but must be [4]": lambda q, k: {"sink": q.new_zeros(1, 4)},
    "sink has dtype int64": lambda q, k: {"sink": q.new_zeros(4).long()},
    "causal is set beside a mask": lambda q, k: {"mask": any_mask(q), "causal": True},
    "mask was built for 11 queries and 12 keys, but q has 10": lambda q, k: {"mask": any_mask(q, queries=11)},
    "mask was built for 10 queries and 13 keys...k has 12": lambda q, k: {"mask": any_mask(q, keys=13)},
    "mask has batch size 3, but must have 1 or q's, 2": lambda q, k: {"mask": any_mask(q, batch=3)},
    "mask has 3 heads, which must divide q's 4": lambda q, k: {"mask": any_mask(q, heads=3)},
    "mask has 8 heads": lambda q, k: {"mask": any_mask(q, heads=8)},
}


@pytest.fixture
def data(device):
    return Data(device, 10, 12, batch=2, heads=4, kv_heads=2, size=64, dtype=torch.bfloat16)


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_argument_is_named_and_the_next_call_works(data, message):
    arguments = {"q": data.q, "k": data.k, "v": data.v, **FAULTS[message](data.q, data.k)}
    with raises(message):
        tilesieve.attention(**arguments)
    data.compare({"out": tilesieve.attention(data.q, data.k, data.v)})


def test_a_dense_mask_is_refused(data):
    with raises("mask is a Tensor...tilesieve.masks", TypeError):
        tilesieve.attention(data.q, data.k, data.v, torch.ones(10, 12, dtype=torch.bool))


def test_something_other_than_a_tensor_is_refused(data):
    with raises("q is a list", TypeError):
        tilesieve.attention([], data.k, data.v)
    with raises("v is a NoneType", TypeError):
        tilesieve.attention(data.q, data.k, None)
    with raises("sink is a float", TypeError):
        tilesieve.attention(data.q, data.k, data.v, sink=0.5)


def test_a_wrong_rank_is_named_while_tracing():
    q = torch.empty(2, 3, 4, device="meta")
    with raises("q has shape [2, 3, 4]"):
        tilesieve.attention(q, q, q)


def test_storage_that_is_no_prepared_mask_is_refused(data):
    storage = any_mask(data.q)._storage
    shifted = storage.new_zeros(storage.numel() + 1)[1:].view(storage.shape)
    for wrong, message in [
        (storage[..., :-4], "int32"),
        (storage.float(), "int32"),
        (shifted, "aligned to 16"),
    ]:
        with raises(f"mask's storage...{message}"):
            tilesieve.attention(data.q, data.k, data.v, masks.Mask(wrong, 10, 12))


def test_the_library_checks_what_the_caller_allocates(data):
    inputs = data.q, data.k, data.v, *[None] * 6, 0, 0, False, None, None, None
    out, lse = torch.empty_like(data.q), data.q.new_empty(2, 4, 10, dtype=torch.float32)
    workspace = data.q.new_empty(library().attention_forward_workspace(*inputs) + 1, dtype=torch.uint8)
    for message, outputs in {
        "workspace has...bytes, but this call needs": (out, lse, workspace[:-2]),
        "workspace starts at...aligned to 16": (out, lse, workspace[1:]),
        "out has shape [2, 9, 4, 64]": (out[:, 1:], lse, workspace),
        "out is written, so it must be contiguous": (out[:1].expand_as(out), lse, workspace),
        "lse has dtype bfloat16, but must be float32": (out, lse.bfloat16(), workspace),
    }.items():
        if message.startswith("workspace") and len(workspace) == 1:
            continue  # the warp-level forward pass needs none
        with raises(message):
            library().attention_forward(*inputs, *outputs[:2], None, outputs[2])

    backward = torch.ops.tilesieve.attention_backward
    with raises("d_out has shape [2, 9, 4, 64]"):
        backward(out, lse, out[:, 1:], None, False, *inputs)
    with raises("d_lse has shape [2, 10, 4]"):
        backward(out, lse, out, lse.mT, False, *inputs)
    with raises("there is no sink"):
        backward(out, lse, out, None, True, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("here", "there"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("name", ["k", "v", "sink", "mask"])
def test_an_argument_on_another_device_is_refused(name, here, there):
    def arguments(device):
        data = Data(device, 10, 12, dtype=torch.bfloat16).with_sink()
        return {"q": data.q, "k": data.k, "v": data.v, "sink": data.sink, "mask": any_mask(data.q)}

    with raises(f"{name} is on {there}...must be on q's device, {here}"):
        tilesieve.attention(**{**arguments(here), name: arguments(there)[name]})


@pytest.mark.gpu
def test_float64_on_the_gpu_raises_instead_of_falling_back():
    data = Data("cuda", 10, dtype=torch.float64)
    with raises("float64", NotImplementedError):
        tilesieve.attention(data.q, data.k, data.v)
