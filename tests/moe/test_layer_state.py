"""State dicts, pickles, copies, and moves between devices and dtypes."""

import copy
import io
import json
import pickle
import re

import pytest
import safetensors.torch
import torch

from moe.harness import PRECISIONS, SITU, Case, assert_same_state, dense_form, random_state, same
from tilesieve._checkpoints.config import quantization_config
from tilesieve.nn import SparseExperts

RAGGED = {"hidden": 160, "inner": 96}


def within_a_model(layer):
    return torch.nn.ModuleDict(
        {"mlp": torch.nn.ModuleDict({"experts": layer, "experts_norm": torch.nn.RMSNorm(4)})}
    )


def model_state(state):
    return {"mlp.experts_norm.weight": torch.ones(4), **{f"mlp.experts.{key}": state[key] for key in state}}


def test_bytes_saved_by_the_first_release_open_and_give_the_same_result(backend):
    """Every row of a matrix is alike. Its four runs keep pairs (0, 1), (2, 3), (0, 3) and (1, 2)."""
    matrices = {
        "gate_proj": ("21 43 65 f7 09 a0 11 22", "40", 0.5),
        "up_proj": ("02 00 00 00 00 00 00 90", "38", 4.0),
        "down_proj": ("22 22 00 00 00 00 00 0c", "30", 8.0),
    }

    def rows(text):
        return torch.tensor([list(bytes.fromhex(text))] * 32, dtype=torch.uint8)

    state = {}
    for name, (values, scale, global_scale) in matrices.items():
        state[f"7.{name}.weight_sparse_packed"] = rows(values)
        state[f"7.{name}.weight_sparse_mask"] = rows("c3 69")
        state[f"7.{name}.weight_scale"] = rows(scale).view(torch.float8_e4m3fn)
        state[f"7.{name}.weight_global_scale"] = torch.tensor([global_scale])
        state[f"7.{name}.input_global_scale"] = torch.tensor(2.0)
    layer = SparseExperts(8, 32, 32, experts=range(7, 8), device=backend)
    layer.load_state_dict(state)
    assert_same_state(layer.state_dict(), state)

    x = torch.zeros(32, dtype=torch.bfloat16, device=backend)
    x[0], x[13], x[29] = 6, 1, -4
    # gate = (1 * 6 + 8 * 1 - 2 * 4) / 0.5 = 12, up = (6 + 0.5 * 4) / 4 = 2, down = (4 - 2) * 0.5 * 24 / 8.
    out = layer(x, torch.tensor([7], device=backend), torch.tensor([0.25], device=backend))
    assert out.tolist() == [0.75] * 32


def test_weights_take_2_75_bits_and_start_as_zeros(device):
    layer = SparseExperts(4, 256, 128, device=device)
    assert not list(layer.parameters())
    assert sum(buffer.nbytes for buffer in layer.buffers()) == 4 * (3 * 256 * 128 * 2.75 / 8 + 11 * 4)
    assert not Case(device, 9).run(layer).any()
    layer.load_state_dict(layer.state_dict())


def test_the_state_dict_is_what_was_loaded_and_safetensors_takes_it(device):
    case = Case(device, 0, **RAGGED)
    assert_same_state(case.layer.state_dict(), case.state)
    assert_same_state(safetensors.torch.load(safetensors.torch.save(case.layer.state_dict())), case.state)


def test_a_state_dict_shares_no_memory_with_the_layer_or_within_itself():
    case = Case("cpu", 0, hidden=32, inner=32)
    tensors = [*case.layer.state_dict().values(), *case.layer.buffers()]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)
    assert all(each.is_contiguous() and each.nbytes == each.untyped_storage().nbytes() for each in tensors)


@pytest.mark.parametrize("form", [dict, dense_form], ids=["sparse", "dense"])
def test_either_storage_form_within_a_model(device, form):
    case = Case(device, 9, **RAGGED)
    model = within_a_model(SparseExperts(*case.shape, device=device))
    model.load_state_dict({key: each.to(device) for key, each in model_state(form(case.state)).items()})
    assert same(case.run(model.mlp.experts), case.check())
    assert model.state_dict().keys() == model_state(case.state).keys()


def test_input_scales_are_ignored_in_bfloat16_and_needed_otherwise():
    case = Case("cpu", 0, quantize=False)
    case.layer.load_state_dict(case.state)
    scales = [key for key in case.state if key.endswith("input_global_scale")]
    assert list(case.layer.state_dict()) == [key for key in case.state if key not in scales]
    assert SparseExperts(*case.shape).load_state_dict(case.layer.state_dict(), strict=False) == (scales, [])


def test_missing_and_unexpected_keys():
    case = Case("cpu", 0)
    state = model_state(case.state)
    missing = ["mlp.experts.1.up_proj.weight_sparse_mask", "mlp.experts.3.down_proj.weight_global_scale"]
    strays = [
        "4.up_proj.weight_scale",
        "01.up_proj.weight_scale",
        "0.up_proj.weight",
        "0.w1.weight_scale",
        "bias",
    ]
    unexpected = [f"mlp.experts.{key}" for key in strays]
    state = {key: state[key] for key in state if key not in missing} | dict.fromkeys(
        unexpected, torch.ones(1)
    )
    assert within_a_model(case.layer).load_state_dict(state, strict=False) == (missing, unexpected)
    assert_same_state(case.layer.state_dict(), case.state)


@pytest.mark.parametrize("form", [dict, dense_form], ids=["sparse", "dense"])
def test_shards_may_part_any_two_tensors(form):
    case = Case("cpu", 9, experts=2, **RAGGED)
    layer = SparseExperts(*case.shape, device="meta").to_empty(device="cpu")
    for key, tensor in form(case.state).items():
        layer.load_state_dict({key: tensor}, strict=False)
    assert same(case.run(layer), case.run())


def test_a_slice_takes_its_part_of_the_whole_layer_and_its_own_state_dict():
    case = Case("cpu", 0, **RAGGED)
    first, second = (SparseExperts(*case.shape, experts=range(1, 3), inner=range(32, 64)) for _ in range(2))
    first.load_state_dict(case.state)
    second.load_state_dict(first.state_dict())
    state = second.state_dict()
    assert list(state) == [key for key in case.state if key[0] in "12"]
    assert same(state["2.up_proj.weight_scale"], case.state["2.up_proj.weight_scale"][32:64])
    assert same(state["1.down_proj.weight_sparse_mask"], case.state["1.down_proj.weight_sparse_mask"][:, 2:4])
    with pytest.raises(RuntimeError, match=r'Missing key.*"3\.gate_proj'):
        SparseExperts(*case.shape, experts=range(2, 4), inner=range(32, 64)).load_state_dict(state)


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        *(
            (suffix, filled(value), f"is {value:g}, but must be")
            for suffix in ("weight_global_scale", "input_global_scale")
            for value in (0.0, -1.0, torch.inf, torch.nan, 1e-30)
        ),
        ("weight_global_scale", torch.Tensor.bfloat16, "is torch.bfloat16"),
        ("weight_scale", filled(torch.nan), "holds NaN"),
        ("weight_scale", lambda scales: torch.cat([scales, scales], 1), "has a scale per 16"),
        ("weight_sparse_mask", filled(0x37), "breaks the paired-4:8 pattern"),
        ("weight_sparse_mask", torch.Tensor.tolist, "is a list"),
        ("weight_sparse_mask", lambda mask: mask.to("meta"), "is on the meta device"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_loaded(suffix, spoil, message):
    case = Case("cpu", 0, **RAGGED)
    state, key = model_state(random_state(range(4), **RAGGED, seed=1)), f"mlp.experts.3.down_proj.{suffix}"
    state[key] = spoil(state[key])
    with pytest.raises(RuntimeError, match=re.escape(f"{key} {message}")):
        within_a_model(case.layer).load_state_dict(state, strict=False)
    assert_same_state(case.layer.state_dict(), case.state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (random_state(range(3), **RAGGED, seed=1), 'Missing key(s) in state_dict: "3.gate_proj.'),
        (random_state(range(5), **RAGGED, seed=1), 'Unexpected key(s) in state_dict: "4.gate_proj.'),
        (random_state(range(4), 160, 64), "0.gate_proj.* hold a [64, 160] matrix, but must hold [96, 160]"),
    ],
    ids=["fewer experts", "more experts", "another width"],
)
def test_another_layers_state_dict_changes_nothing(state, message):
    case = Case("cpu", 0, **RAGGED)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        case.layer.load_state_dict(state)
    assert_same_state(case.layer.state_dict(), case.state)


def test_hooks_may_rename_keys():
    def drop_prefix(_module, state, *_):
        state.update({key.removeprefix("old."): state.pop(key) for key in list(state)})

    case = Case("cpu", 0)
    layer = SparseExperts(*case.shape)
    layer.register_load_state_dict_pre_hook(drop_prefix)
    layer.load_state_dict({f"old.{key}": tensor for key, tensor in case.state.items()})
    assert_same_state(layer.state_dict(), case.state)


@PRECISIONS
def test_no_change_of_dtype_touches_the_weights(device, quantize):
    case = Case(device, 9, quantize=quantize)
    expected, state, model = case.run(), case.layer.state_dict(), within_a_model(case.layer)
    model.half().to(torch.bfloat16).double().float().type(torch.float16).to("cpu", torch.bfloat16).to(device)
    assert model.mlp.experts_norm.weight.dtype == torch.bfloat16
    assert same(case.run(), expected)
    assert_same_state(case.layer.state_dict(), state)


@pytest.mark.gpu
def test_packed_on_one_device_and_run_on_the_other():
    on_cpu, on_gpu = Case("cpu", 9, **RAGGED), Case("cuda", 9, **RAGGED)
    expected = on_cpu.check(), on_gpu.check()
    assert same(on_cpu.run(on_gpu.layer.cpu()), expected[0])
    assert same(on_gpu.run(on_cpu.layer.cuda()), expected[1])


def test_built_on_the_meta_device(device):
    case = Case(device, 9)
    with torch.device("meta"):
        layer = SparseExperts(*case.shape)
    described = {key: (each.shape, each.dtype) for key, each in layer.state_dict().items()}
    assert described == {key: (each.shape, each.dtype) for key, each in case.state.items()}
    with pytest.raises(RuntimeError, match="call to_empty or pass assign=True"):
        layer.load_state_dict(case.state)

    assigned = pickle.loads(pickle.dumps(layer))
    assigned.load_state_dict({key: each.to(device) for key, each in case.state.items()}, assign=True)
    layer.to_empty(device=device).load_state_dict(case.state)
    assert same(case.run(layer), case.run())
    assert same(case.run(assigned), case.run())


def saved(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return file.getvalue()


@PRECISIONS
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: torch.load(io.BytesIO(saved(layer)), weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_equal_and_independent(device, quantize, duplicate):
    case = Case(device, 9, quantize=quantize, **RAGGED, **SITU)
    layer = case.new_layer(experts=range(1, 4), inner=range(32, 96))
    expected, state, twin = case.run(layer), layer.state_dict(), duplicate(layer)
    layer.load_state_dict(random_state(range(4), **RAGGED, seed=1))
    assert same(case.run(twin), expected)
    assert_same_state(twin.state_dict(), state)
    assert repr(twin) == repr(layer)


def test_a_saved_module_holds_the_portable_bytes_and_not_the_packed_ones():
    case = Case("cpu", 0)
    file = saved(case.layer)
    assert case.state["0.down_proj.weight_sparse_packed"].numpy().tobytes() in file
    assert case.layer._down_codes[0].numpy().tobytes()[:64] not in file


@PRECISIONS
@pytest.mark.parametrize(
    ("activation", "settings"),
    [
        ({}, {"hidden_act": "silu"}),
        (SITU, {"hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25}),
    ],
    ids=["silu", "situ"],
)
def test_from_pretrained_follows_the_configuration(device, tmp_path, quantize, activation, settings):
    case = Case(device, 9, quantize=quantize, **RAGGED, **activation)
    tensors = {f"model.layers.3.mlp.experts.{key}": each for key, each in case.layer.state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    quantization = quantization_config(quantize)
    (tmp_path / "config.json").write_text(json.dumps({**settings, "quantization_config": quantization}))
    for options in {}, {"experts": range(2, 4), "inner": range(32, 96)}, {"quantize_activations": False}:
        layer = SparseExperts.from_pretrained(tmp_path, 3, device=device, **options)
        assert same(case.run(layer), case.run(case.new_layer(**options)))
