import json
import math
import re

import pytest
import torch

from moe.checkpoint_files import config_for, entry, number, random_layer, write_checkpoint
from tilesieve._checkpoints.format import dequantize
from tilesieve._checkpoints.reader import Checkpoint
from tilesieve.nn import SparseExperts

MODULE = "model.layers.3.mlp.experts"
UP = f"{MODULE}.1.up_proj."
EXPERTS, HIDDEN, INNER = 2, 64, 96
STORAGES = ["sparse", "dense"]


def by_expert(name):
    return f"expert-{name.split('.experts.')[1][0]}.safetensors"


def small_layer(storage="sparse", module=MODULE):
    return random_layer(module, EXPERTS, HIDDEN, INNER, storage)


def assert_reads(folder, weights, layer=3):
    checkpoint = Checkpoint(folder)
    assert checkpoint.layer_shape(layer) == (EXPERTS, HIDDEN, INNER)
    for expert, matrices in enumerate(weights):
        for projection, weight in zip(checkpoint.read_expert(layer, expert), matrices, strict=True):
            assert torch.equal(dequantize(projection), weight)


def assert_refused(folder, *words, error=ValueError):
    with pytest.raises(error, match=".*".join(map(re.escape, words))):
        SparseExperts.from_pretrained(folder, layer=3)


@pytest.mark.parametrize(
    "codes",
    [
        {
            "weight_sparse_packed": entry("U8", [[0x21, 0x43, 0x65, 0x97, 0xBA, 0xDC, 0xFE, 0x10]] * 32),
            "weight_sparse_mask": entry("U8", [[0xC3, 0x96]] * 32),
        },
        {"weight_packed": entry("U8", [bytes.fromhex("21430000 00006597 00BADC00 FE000010")] * 32)},
    ],
    ids=STORAGES,
)
def test_bytes_worked_out_by_hand(tmp_path, codes):
    matrix = codes | {
        "weight_scale": entry("F8_E4M3", [[0x38], [0x7E], [0x03], [0x44]] * 8),
        "weight_global_scale": number(4, [1]),
        "input_global_scale": number(2, []),
    }
    names = ("gate_proj", "up_proj", "down_proj")
    entries = {f"{MODULE}.0.{name}.{suffix}": value for name in names for suffix, value in matrix.items()}
    gate, _, _ = Checkpoint(write_checkpoint(tmp_path, entries, config_for())).read_expert(3, 0)
    runs = [
        [0.5, 1, 1.5, 2, 0, 0, 0, 0],
        [0, 0, 0, 0, 3, 4, 6, -0.5],
        [0, 0, -1, -1.5, -2, -3, 0, 0],
        [-4, -6, 0, 0, 0, 0, 0, 0.5],
    ]
    scales = torch.tensor([1, 448, 3 / 512, 3] * 8)
    assert torch.equal(dequantize(gate), torch.outer(scales, torch.tensor(runs).flatten()) / 4)
    assert gate.input_scale == 2


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("shard_of", [None, by_expert, lambda name: f"{name.split('.')[-1]}.safetensors"])
def test_both_storage_forms_sharded_or_not(tmp_path, storage, shard_of):
    entries, weights = small_layer(storage)
    assert_reads(write_checkpoint(tmp_path, entries, config_for(storage), shard_of), weights)


@pytest.mark.parametrize("storage", STORAGES)
def test_the_layer_computes_with_the_weights_that_were_written(tmp_path, device, storage):
    entries, weights = small_layer(storage)
    write_checkpoint(tmp_path, entries, config_for(storage), by_expert)
    layer = SparseExperts.from_pretrained(tmp_path, layer=3, quantize_activations=False, device=device)
    x = torch.randn(8, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    for expert, (gate, up, down) in enumerate(weights):
        ids = torch.full((8, 1), expert, device=device)
        out = layer(x.to(device), ids, torch.ones(8, 1, device=device)).cpu()
        expected = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
        assert ((out - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("storage", STORAGES)
def test_a_slice_needs_only_its_own_shard(tmp_path, storage):
    entries, weights = small_layer(storage)
    write_checkpoint(tmp_path, entries, config_for(storage), by_expert)
    (tmp_path / "expert-0.safetensors").unlink()
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.layer_shape(3, expert=1) == (EXPERTS, HIDDEN, INNER)
    gate, up, down = map(dequantize, checkpoint.read_expert(3, 1, range(32, 64)))
    assert torch.equal(
        torch.stack([gate, up, down.T]), torch.stack([*weights[1][:2], weights[1][2].T])[:, 32:64]
    )


@pytest.mark.parametrize("inner", [range(16, 64), range(48), range(128), range(32, 32), range(0, 64, 2)])
def test_a_slice_must_be_whole_blocks(tmp_path, inner):
    checkpoint = Checkpoint(write_checkpoint(tmp_path, small_layer()[0], config_for()))
    with pytest.raises(ValueError, match=r"inner is range.*multiples of 32 within range\(0, 96\)"):
        checkpoint.read_expert(3, 0, inner)


def test_a_multimodal_model_with_a_prediction_head(tmp_path):
    entries, weights = small_layer(module="model.language_model.layers.3.mlp.experts")
    head_entries, head_weights = small_layer(module="mtp.layers.3.mlp.experts")
    write_checkpoint(tmp_path, entries | head_entries, {"text_config": config_for()})
    assert_reads(tmp_path, weights)
    assert_reads(tmp_path, head_weights, "mtp.layers.3.mlp.experts")


def test_a_layer_number_that_fits_no_module_or_several(tmp_path):
    entries = small_layer(module=f"thinker.{MODULE}")[0] | small_layer(module=f"talker.{MODULE}")[0]
    assert_refused(write_checkpoint(tmp_path, entries, config_for()), "ambiguous", f"talker.{MODULE}")
    with pytest.raises(ValueError, match=r"layer 0 .* no routed experts; these do: \[3\]"):
        Checkpoint(tmp_path).layer_shape(0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    entries, weights = small_layer()
    for path in write_checkpoint(tmp_path, entries, config_for(), by_expert).glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert_reads(tmp_path, weights)


def test_whether_activations_are_quantised(tmp_path):
    entries = {name: value for name, value in small_layer()[0].items() if "input_global" not in name}
    config = config_for()
    assert Checkpoint(write_checkpoint(tmp_path, entries, config)).quantizes_activations
    assert_refused(tmp_path, "input_global_scale is missing")
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    checkpoint = Checkpoint(write_checkpoint(tmp_path, entries, config))
    assert not checkpoint.quantizes_activations
    assert checkpoint.read_expert(3, 1)[0].input_scale is None


def ending_with(*last):
    return lambda dtype, shape, content: (dtype, shape, content[: -len(last)] + bytes(last))


def replaced_by(*replacement):
    return lambda *_: replacement


@pytest.mark.parametrize(
    ("suffix", "damage", "fault"),
    [
        ("weight_packed", ending_with(1, 0, 0x10, 7), "paired-4:8"),
        *(("weight_sparse_mask", ending_with(byte), "two bits") for byte in (0x37, 0x13, 0x30, 0xF0)),
        ("weight_sparse_mask", replaced_by("U8", [INNER, 8], bytes(INNER * 8)), "must have [96, 4]"),
        ("weight_sparse_packed", lambda _, *rest: ("I8", *rest), "must be torch.uint8"),
        ("weight_sparse_packed", replaced_by("U8", [INNER, 12], bytes(INNER * 12)), "multiple of 32"),
        ("weight_scale", replaced_by("F8_E4M3", [INNER, HIDDEN // 16], bytes(INNER * 4)), "per 16"),
        ("weight_scale", ending_with(0x7F), "NaN"),
        ("weight_scale", ending_with(0xFF), "NaN"),
        ("weight_scale", ending_with(0xB8), "negative"),
        *(
            (suffix, replaced_by(*number(value, [1])), f"is {value:g}")
            for suffix in ("weight_global_scale", "input_global_scale")
            for value in (math.nan, math.inf, 0, -1, 1e-30)
        ),
        ("weight_global_scale", replaced_by("F32", [2], bytes(8)), "one torch.float32"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, suffix, damage, fault):
    storage = "dense" if suffix == "weight_packed" else "sparse"
    entries, _ = small_layer(storage)
    entries[UP + suffix] = damage(*entries[UP + suffix])
    assert_refused(write_checkpoint(tmp_path, entries, config_for(storage)), UP + suffix, fault)


@pytest.mark.parametrize(
    "suffix", ["weight_sparse_packed", "weight_sparse_mask", "weight_scale", "weight_global_scale"]
)
def test_a_missing_tensor_is_named(tmp_path, suffix):
    entries, _ = small_layer()
    del entries[UP + suffix]
    assert_refused(write_checkpoint(tmp_path, entries, config_for()), UP + suffix, "missing")


def test_a_missing_last_expert_is_counted(tmp_path):
    checkpoint = Checkpoint(write_checkpoint(tmp_path, small_layer()[0], config_for() | {"num_experts": 3}))
    assert checkpoint.layer_shape(3)[0] == 3
    with pytest.raises(ValueError, match=r"experts\.2\.gate_proj.* is missing"):
        checkpoint.read_expert(3, 2)


def test_projections_must_fit_each_other(tmp_path):
    narrow, _ = random_layer(MODULE, EXPERTS, HIDDEN, 32)
    entries = small_layer()[0] | {name: value for name, value in narrow.items() if name.startswith(UP)}
    assert_refused(write_checkpoint(tmp_path, entries, config_for()), UP, "[32, 64]", "[96, 64]")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("paired48_sparse.version", 2),
        ("paired48_sparse.layout", "pair-index"),
        ("paired48_sparse", "pair-bitmask"),
        ("config_groups.group_0.weights.group_size", 16),
        ("config_groups.group_0.input_activations.num_bits", 8),
        ("quant_method", "awq"),
        ("format", "mxfp4-pack-quantized"),
    ],
)
def test_an_unknown_format_is_refused(tmp_path, path, value):
    config = place = config_for()
    *parents, key = ["quantization_config", *path.split(".")]
    for parent in parents:
        place = place[parent]
    place[key] = value
    assert_refused(
        write_checkpoint(tmp_path, small_layer()[0], config), "config.json", f"{path} is {value!r}"
    )


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"hidden_act": "gelu"}, "names the activation 'gelu'"),
        ({"text_config": {"hidden_activation": "relu"}}, "names the activation 'relu'"),
        ({"hidden_act": "silu", "swiglu_limit": 10.0}, "sets swiglu_limit"),
        ({"swiglu_limits": [0, None, 7]}, "sets swiglu_limits"),
        ({"hidden_act": "situ", "activation_situ_beta": "4"}, "activation_situ_beta is '4'"),
    ],
)
def test_an_activation_that_the_layer_lacks_is_refused_unless_overruled(tmp_path, settings, fault):
    assert_refused(
        write_checkpoint(tmp_path, small_layer()[0], config_for() | settings), "config.json", fault
    )
    assert SparseExperts.from_pretrained(tmp_path, 3, activation="silu").activation == "silu"


@pytest.mark.parametrize(
    "settings", [{"hidden_act": "swish"}, {"swiglu_limits": [0, None]}, {"text_config": ""}]
)
def test_other_ways_to_say_plain_silu(tmp_path, settings):
    write_checkpoint(tmp_path, small_layer()[0], config_for() | settings)
    assert SparseExperts.from_pretrained(tmp_path, 3).activation == "silu"


def test_experts_beyond_the_layers_are_refused_as_such(tmp_path):
    write_checkpoint(tmp_path, small_layer()[0], config_for())
    with pytest.raises(ValueError, match=r"experts is range\(2, 4\), but .* part of range\(0, 2\)"):
        SparseExperts.from_pretrained(tmp_path, 3, experts=range(2, 4))


def test_the_meta_device_takes_only_the_sizes(tmp_path):
    write_checkpoint(tmp_path, small_layer()[0], config_for())
    layer = SparseExperts.from_pretrained(tmp_path, 3, device="meta")
    assert (layer.num_experts, layer.hidden_size, layer.inner_size) == (EXPERTS, HIDDEN, INNER)
    assert all(buffer.is_meta for buffer in layer.buffers())


def test_a_model_that_is_not_compressed(tmp_path):
    assert_refused(write_checkpoint(tmp_path, small_layer()[0], {}), "config.json", "tilesieve compress")


@pytest.mark.parametrize("file", ["expert-1.safetensors", "model.safetensors.index.json", "config.json"])
@pytest.mark.parametrize("keep", [None, 0, 4, 100, -1])
def test_a_missing_or_truncated_file_is_named(tmp_path, file, keep):
    path = write_checkpoint(tmp_path, small_layer()[0], config_for(), by_expert) / file
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:keep])
    assert_refused(tmp_path, file, error=FileNotFoundError if keep is None else ValueError)


def test_a_git_lfs_pointer_is_recognised(tmp_path):
    path = write_checkpoint(tmp_path, small_layer()[0], config_for()) / "model.safetensors"
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    assert_refused(tmp_path, "model.safetensors", "git lfs pull")


def test_a_shard_that_lacks_what_the_index_promises(tmp_path):
    write_checkpoint(tmp_path, small_layer()[0], config_for(), by_expert)
    (tmp_path / "expert-1.safetensors").write_bytes((tmp_path / "expert-0.safetensors").read_bytes())
    assert_refused(tmp_path, f"{MODULE}.1.gate_proj", "expert-1.safetensors")
