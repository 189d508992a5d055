"""Bad arguments are refused by name, and bad values on a GPU do no harm."""

import re

import pytest
import torch

import tilesieve
from decoding.caches import Cache, guarded_decode


def paged_arguments(device="cpu"):
    """Two sequences, with a capacity of 3 pages of 16, in a pool of 7."""
    return Cache(device, [40, 5], page_size=16).arguments()


def changing(name, change):
    return lambda arguments: {name: change(arguments[name])}


def setting(**values):
    return lambda _: values


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (changing("lengths", torch.Tensor.long), ValueError, "lengths has dtype int64, but must be int32"),
        (changing("lengths", lambda x: x[:1]), ValueError, "lengths has shape [1], but must be [2]"),
        (changing("lengths", torch.Tensor.tolist), TypeError, "lengths is a list, but must be a tensor"),
        (changing("page_table", torch.Tensor.float), ValueError, "page_table has dtype float32"),
        (changing("page_table", lambda x: x[:, 0]), ValueError, "shape [2], but must be [2, max pages]"),
        (changing("page_table", lambda x: x[:, :1].expand(2, 2**27)), ValueError, "capacity may be at most"),
        (setting(page_table=None), ValueError, "k has shape [7, 16, 2, 128], but must be [2, 16, 2, 128]"),
        (
            changing("v", lambda x: x[:6]),
            ValueError,
            "v has shape [6, 16, 2, 128], but must be [7, 16, 2, 128]",
        ),
        (
            changing("k", lambda x: x[..., :64]),
            ValueError,
            "k has shape [7, 16, 2, 64], but must be [7, 16, 2, 128]",
        ),
        (changing("k", lambda x: x[0]), ValueError, "k has shape [16, 2, 128]"),
        (changing("k", torch.Tensor.double), ValueError, "k has dtype float64, but must be float32"),
        (changing("q", lambda x: x[:, :, :3]), ValueError, "k has 2 heads, which must divide q's 3"),
        (
            lambda given: {name: given[name][:, :0] for name in "kv"},
            ValueError,
            "a page must hold at least one key",
        ),
        (setting(window=0), ValueError, "window is 0, but must be at least 1"),
        (setting(window=(5, -1)), ValueError, "window's right side is -1"),
        (setting(window=(1, 2, 3)), ValueError, "window is (1, 2, 3)"),
        (
            lambda given: {name: given[name].to(torch.float8_e4m3fn) for name in "qkv"},
            ValueError,
            "q has dtype float8_e4m3fn",
        ),
        (setting(softcap=0.0), ValueError, "softcap is 0"),
        (setting(workspace=torch.empty(9)), TypeError, "must be a tilesieve.nn.Workspace"),
        (setting(mask=torch.ones(1, 48)), TypeError, "mask is a Tensor"),
        (
            lambda _: {"mask": tilesieve.masks.sliding_window(40, 8, query_length=1, device="cpu")},
            ValueError,
            "mask was built for 1 queries and 40 keys, but q has 1 and k has 48",
        ),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    arguments = paged_arguments()
    with pytest.raises(error, match=re.escape(message)):
        tilesieve.decode_attention(**arguments | change(arguments))


@pytest.mark.usefixtures("debug_switch")
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("lengths", 1, -1, "lengths[1] is -1, but must be from 0 to the capacity, 48"),
        ("lengths", 0, 49, "lengths[0] is 49"),
        ("page_table", (0, 2), 7, "page_table[0, 2] is 7, but must name one of k's 7 pages"),
        ("page_table", (1, 0), -1, "page_table[1, 0] is -1"),
    ],
)
def test_a_bad_value_is_named_under_the_debug_switch(device, name, index, value, message):
    arguments = paged_arguments(device)
    arguments[name][index] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        tilesieve.decode_attention(**arguments)


@pytest.mark.parametrize("debug_switch", [False], indirect=True)
@pytest.mark.usefixtures("debug_switch")
class TestWithoutTheDebugSwitch:
    def test_the_cpu_still_checks(self):
        arguments = paged_arguments()
        arguments["page_table"][0, 0] = 2**31 - 1
        with pytest.raises(ValueError, match="is 2147483647"):
            tilesieve.decode_attention(**arguments)

    @pytest.mark.gpu
    def test_a_gpu_clamps_lengths(self):
        cache = Cache("cuda", [320, 0, 320], page_size=16)
        wrong = torch.tensor([2**31 - 1, -(2**31), 321], dtype=torch.int32, device="cuda")
        cache.compare(guarded_decode(cache.arguments() | {"lengths": wrong}))

    @pytest.mark.gpu
    def test_a_gpu_leaves_out_pages_that_do_not_exist(self):
        cache = Cache("cuda", [320], page_size=16)
        arguments = cache.arguments()
        arguments["page_table"][0, 3:7] = torch.tensor([-1, 21, 2**31 - 1, -(2**31)])
        keep = torch.ones(320, dtype=torch.bool, device="cuda")
        keep[48:112] = False
        cache.compare(guarded_decode(arguments), tilesieve.masks.key_padding(keep, query_length=1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lengths", "page_table"])
def test_integers_on_another_device(name):
    arguments = paged_arguments("cuda")
    with pytest.raises(ValueError, match=f"{name} is on cpu.*, but must be on q's device"):
        tilesieve.decode_attention(**arguments | {name: arguments[name].cpu()})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "message"), [({"dtype": torch.float64}, "float64"), ({"size": 4096}, "too wide")]
)
def test_what_no_gpu_kernel_serves(options, message):
    with pytest.raises(NotImplementedError, match=message):
        tilesieve.decode_attention(**Cache("cuda", [5], **options).arguments())
