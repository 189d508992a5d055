import copy
import io
import pickle
import re

import pytest
import torch

from tilesieve import masks


def refused(message, error=ValueError):
    return pytest.raises(error, match=re.escape(message))


# Each takes a function that places values on the host or on the device.
WRONG_VALUES = {
    "lengths[1] is -2": lambda put, **on: masks.documents(put([3, -2]), tokens=8, **on),
    "lengths[1, 0] is 1099511627776": lambda put, **on: masks.documents(put([[1], [2**40]]), tokens=8, **on),
    "lengths add up to 9, but must add up to at most the 8 tokens": lambda put, **on: masks.documents(
        put([4, 5]), tokens=8, **on
    ),
    "lengths[1] add up to 9": lambda put, **on: masks.documents(put([[1, 1], [4, 5]]), tokens=8, **on),
    "offsets[0] is 3, but offsets must start at 0": lambda put, **on: masks.documents(
        offsets=put([3, 8]), tokens=8, **on
    ),
    "offsets[2] is 4 after 5, but offsets must not decrease": lambda put, **on: masks.documents(
        offsets=put([0, 5, 4, 8]), tokens=8, **on
    ),
    "offsets[0, 1] is 9, but must be at most the 8 tokens": lambda put, **on: masks.documents(
        offsets=put([[0, 9]]), tokens=8, **on
    ),
    "prefix_lengths[1] is 5, but must be from 0 to the length of its document, 4": lambda put, **on: (
        masks.prefix_lm(put([4, 5]), put([4, 4]), tokens=8, **on)
    ),
    "prefix_lengths[0] is -1": lambda put, **on: masks.prefix_lm(put([-1]), put([4]), tokens=8, **on),
    "groups[1, 0] is -1": lambda put, **on: masks.shared_prompt(put([[1, 1], [-1, 1]]), tokens=8, **on),
    "groups add up to 9": lambda put, **on: masks.shared_prompt(put([[1, 2], [3, 3]]), tokens=8, **on),
    "lengths[1] is 9, but must be from 0 to the 8 tokens": lambda put, **on: masks.key_padding(
        lengths=put([8, 9]), tokens=8, **on
    ),
}


@pytest.mark.parametrize("put", [list, torch.tensor])
@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_values_on_the_host_are_refused(device, message, put):
    with refused(message):
        WRONG_VALUES[message](put, device=device)


@pytest.mark.gpu
@pytest.mark.usefixtures("debug_switch")
@pytest.mark.parametrize("message", WRONG_VALUES)
def test_the_debug_switch_names_wrong_values_on_the_gpu(message):
    def every_other_element(values):
        return torch.tensor(values, device="cuda").repeat_interleave(2, -1)[..., 1::2]

    with refused(message):
        WRONG_VALUES[message](every_other_element)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


WRONG_CALLS = {
    "exactly one of lengths, offsets and position_ids is needed, but 0": lambda: masks.documents(),
    "exactly one of lengths, offsets and position_ids is needed, but 2": lambda: masks.documents(
        [1], offsets=[0, 1]
    ),
    "exactly one of keep and lengths is needed, but neither": lambda: masks.key_padding(),
    "exactly one of keep and lengths is needed, but both": lambda: masks.key_padding([1], lengths=[1]),
    "lengths is float32, but must be int32 or int64": lambda: masks.documents([1.5, 2]),
    "offsets is float32": lambda: masks.documents(offsets=torch.tensor([0, float("inf")])),
    "lengths[0] is -5": lambda: masks.documents([-5]),
    "lengths must hold integers": lambda: masks.documents([1, "2"]),
    "lengths must hold integers, in lists nested to one depth": lambda: masks.documents([[1], 2]),
    "position_ids must hold integers": lambda: masks.documents(position_ids=[[0, 1], [0]]),
    "lengths has shape [1, 1, 1], but must be [documents] or [batch, documents]": lambda: masks.documents(
        [[[1]]]
    ),
    "offsets has shape [0], but must start with a 0": lambda: masks.documents(offsets=[]),
    "position_ids has shape [3], but its last axis must match the 4 tokens": lambda: masks.documents(
        position_ids=ints(3), tokens=4
    ),
    "keep has shape [2], but its last axis must match the 3 tokens": lambda: masks.documents(
        position_ids=ints(3), keep=ints(2)
    ),
    "their batch sizes must match": lambda: masks.documents(ints(2, 1), keep=ints(3, 4)),
    "keep is float32, but must be bool or an integer": lambda: masks.key_padding(torch.ones(1, 4)),
    "lengths has shape [2, 2], but must be [batch]": lambda: masks.key_padding(lengths=ints(2, 2)),
    "each document needs one prefix": lambda: masks.prefix_lm([1], [2, 2]),
    "groups has shape [3], but must be [groups, 1 + answers]": lambda: masks.shared_prompt([2, 2, 2]),
    "each group needs a prompt": lambda: masks.shared_prompt([[]]),
    "window is 0, but must be at least 1": lambda: masks.sliding_window(4, 0),
    "window is -1": lambda: masks.documents([4], window=-1),
    "window is -2": lambda: masks.key_padding([1], window=-2),
    "tokens is -1, but must be from 0 to 1073741824": lambda: masks.sliding_window(-1, 1),
    "tokens is 1073741825": lambda: masks.documents([2**30, 1]),
    "query_length is -1": lambda: masks.intervals(ints(1, 1, 4, 2), query_length=-1),
    "global_tokens is -1": lambda: masks.sliding_window(4, 1, global_tokens=-1),
    "query_length is 5, but with global tokens": lambda: masks.sliding_window(
        4, 1, causal=False, global_tokens=1, query_length=5
    ),
    "bounds has shape [4, 2], but must be [batch, heads, keys, columns]": lambda: masks.intervals(ints(4, 2)),
    "at least one head": lambda: masks.intervals(ints(1, 0, 4, 2)),
    "must be 1 or 2 when causal": lambda: masks.intervals(ints(1, 1, 4, 4), causal=True),
    "must be 2 or 4 when not causal": lambda: masks.intervals(ints(1, 1, 4, 1)),
    "bounds is int16, but must be int32 or int64": lambda: masks.intervals(ints(1, 1, 4, 2).short()),
    "batch times mask heads is 33554432": lambda: masks.intervals(
        ints(1, 1, 1, 2).expand(2**13, 2**12, 1, 2)
    ),
}


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_wrong_calls_are_refused(message):
    with refused(message):
        WRONG_CALLS[message]()


def test_what_is_no_sequence_is_refused():
    with refused("lengths is 5, but must be a list or a tensor", TypeError):
        masks.documents(5)
    with refused("keep is tensor(1), but must be a list or a tensor", TypeError):
        masks.key_padding(torch.tensor(1))
    with refused("bounds is a list, but must be a tensor", TypeError):
        masks.intervals([[[[1, 0]]]])


@pytest.mark.gpu
def test_tokens_is_needed_for_lengths_on_the_gpu():
    with refused("tokens is needed when lengths is a tensor on a GPU"):
        masks.documents(torch.tensor([1, 2], device="cuda"))


@pytest.mark.gpu
def test_values_on_the_gpu_do_not_build_a_mask_elsewhere():
    with refused("position_ids is on cuda:0, but the mask is being built on cpu"):
        masks.documents(position_ids=torch.arange(3, device="cuda:0"), device="cpu")


def test_a_mask_never_reaches_the_disk():
    mask = masks.documents([2, 3], device="cpu")
    with refused("a Mask cannot be pickled", TypeError):
        pickle.dumps(mask)
    with refused("a Mask cannot be pickled", TypeError):
        torch.save({"mask": mask}, io.BytesIO())


def test_a_module_that_holds_a_mask_can_be_copied():
    module = torch.nn.Identity()
    module.mask = masks.documents([2, 3], device="cpu")
    assert copy.deepcopy(module).mask is copy.copy(module.mask) is module.mask
