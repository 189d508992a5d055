"""Weights in the order of Blackwell's FP4 instructions: a layer keeps it to itself, wherever it goes."""

import copy
import pickle

import pytest
import torch

from backends import FP4_BACKENDS, use
from moe import padded
from moe.harness import Case, assert_same_state, same
from tilesieve.compat.paired_nvfp4_kernels import _weights
from tilesieve.nn import _packed_experts

RAGGED = {"hidden": 288, "inner": 160}


@pytest.fixture
def cpu_as_blackwell(monkeypatch):
    """The CPU can pack and unpack this order, though not multiply it."""
    for module in _packed_experts, _weights:
        monkeypatch.setattr(module, "prefers_native_order", lambda device: device.type == "cpu")


@pytest.fixture(params=FP4_BACKENDS)
def fp4_gpu(request):
    yield from use(request.param)


@pytest.mark.usefixtures("cpu_as_blackwell")
class TestOnTheCpu:
    def test_only_quantised_activations_get_it(self):
        assert Case("cpu", 0).layer._native_order
        assert not Case("cpu", 0, quantize=False).layer._native_order

    def test_it_never_reaches_a_state_dict(self):
        case = Case("cpu", 0, **RAGGED)
        assert_same_state(case.layer.state_dict(), case.state)

    def test_copies_and_casts_keep_it(self):
        case = Case("cpu", 0, **RAGGED)
        for layer in copy.deepcopy(case.layer), case.layer.half(), case.layer.type(torch.uint8):
            assert layer._native_order
            assert_same_state(layer.state_dict(), case.state)

    def test_a_layer_from_the_meta_device_gets_it(self):
        case = Case("cpu", 0, **RAGGED)
        layer = case.layer.to("meta")
        assert not layer._native_order
        layer.load_state_dict(case.state, assign=True)
        assert layer._native_order
        assert_same_state(layer.state_dict(), case.state)

    def test_a_pickle_opens_where_it_is_not_wanted(self, monkeypatch):
        case = Case("cpu", 9, **RAGGED)
        saved = pickle.dumps(case.layer)
        monkeypatch.undo()
        case.layer = pickle.loads(saved)
        case.check()

    def test_reordering_gives_the_bytes_that_packing_does(self, monkeypatch):
        case = Case("cpu", 0, experts=11, **RAGGED)
        monkeypatch.undo()
        general = case.new_layer()
        for native, expected in (True, case.layer), (False, case.new_layer()):
            general._reorder(native)
            assert all(map(same, general.buffers(), expected.buffers()))

    def test_a_device_without_the_instructions_refuses_it(self):
        with pytest.raises(
            NotImplementedError, match="packed for Blackwell's FP4 instructions, which cpu lacks"
        ):
            Case("cpu", 3).run()

    def test_the_drop_in_knows_it_from_its_three_tensors_of_bytes(self):
        weights = padded.ops.compress(*padded.dense_weights("cpu", 1, 64, 256)[:2], 256)
        assert {each.dtype for each in weights} == {torch.uint8}
        ones, counts = torch.ones(1), padded.int32([8], "cpu")
        tokens = padded.ops.quant_act(padded.randn("cpu", 1, 8, 256), ones, counts, 64)
        out = torch.empty(1, 8, 64, dtype=torch.bfloat16)
        with pytest.raises(NotImplementedError, match="packed for Blackwell's FP4 instructions"):
            padded.ops.group_mm(out, *weights, *tokens, ones, counts, 64, 256)


def test_a_layer_changes_order_as_it_moves(fp4_gpu):
    case = Case("cpu", 40, **RAGGED)
    for device in fp4_gpu, "cpu", fp4_gpu:
        case.device = device
        assert case.layer.to(device)._native_order == (device != "cpu")
        case.draw(40).check()
