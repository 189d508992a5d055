import json
import re
import resource
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from moe.checkpoint_files import PROJECTIONS, config_for, decode, read_entries
from tilesieve._checkpoints import compress as compression
from tilesieve._checkpoints.format import compress_matrix, dequantize
from tilesieve._checkpoints.reader import Checkpoint
from tilesieve.cli import main

LAYERS, EXPERTS, HIDDEN, INNER = (2, 10), 3, 64, 32  # so that gate_up_proj is square
MODULE = "model.layers.2.mlp.experts"
CONFIG = {"hidden_act": "silu", "num_experts": EXPERTS, "name": "modèle"}


def dense_experts(dtype=torch.bfloat16, inner=INNER):
    """Gate, up and down, by layer."""
    torch.manual_seed(0)
    shapes = [(inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)]
    return {layer: [torch.randn(EXPERTS, *shape).to(dtype) for shape in shapes] for layer in LAYERS}


def source_tensors(experts, names="separate", module="model.layers.{}.mlp.experts"):
    tensors = {
        "model.embed_tokens.weight": torch.arange(40.0).view(5, 8),
        "model.layers.0.mlp.up_proj.weight": torch.full((INNER, HIDDEN), 0.3, dtype=torch.bfloat16),
        "model.layers.2.mlp.shared_experts.up_proj.weight": torch.full((INNER, HIDDEN), 0.7),
        "model.layers.2.mlp.experts.e_score_correction_bias": torch.ones(EXPERTS),
        "model.steps": torch.tensor(7),
    }
    for layer, (gate, up, down) in experts.items():
        if names in ("fused", "transposed"):
            fused = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
            own = {name: value.mT if names == "transposed" else value for name, value in fused.items()}
        else:
            parts = zip(
                ("w1", "w3", "w2") if names == "mixtral" else PROJECTIONS, (gate, up, down), strict=True
            )
            own = {f"{e}.{name}.weight": value[e] for name, value in parts for e in range(EXPERTS)}
        tensors |= {
            f"{module.format(layer)}.{name}": value.contiguous().clone() for name, value in own.items()
        }
    return tensors


def write_model(folder, tensors, config=CONFIG, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text('{"vocab": "é"}', "utf-8")
    files = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensors[name] for name in tensors if files[name] == file}
        save_file(shard, folder / (file if shards > 1 else "model.safetensors"))
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def compress(*arguments):
    return main(["compress", *map(str, arguments)])


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", source_tensors(dense_experts()), shards=2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def assert_refused(tmp_path, capsys):
    def check(arguments, *words):
        before = contents(tmp_path)
        assert compress(*arguments) == 1
        assert re.search(".*".join(map(re.escape, words)), capsys.readouterr().err)
        assert contents(tmp_path) == before

    return check


@pytest.mark.parametrize(
    ("names", "module", "dtype", "shards"),
    [
        ("separate", "model.layers.{}.mlp.experts", torch.bfloat16, 3),
        ("mixtral", "model.layers.{}.block_sparse_moe.experts", torch.float16, 1),
        ("fused", "model.layers.{}.mlp.experts", torch.float32, 2),
        ("transposed", "model.language_model.layers.{}.mlp.experts", torch.bfloat16, 1),
    ],
)
def test_each_way_of_storing_experts(tmp_path, out, device, names, module, dtype, shards):
    experts = dense_experts(dtype)
    model = write_model(tmp_path / "model", source_tensors(experts, names, module), shards=shards)
    before = contents(model)
    assert compress(model, out, "--device", device) == 0
    assert contents(model) == before

    entries, originals = read_entries(out), read_entries(model)
    for layer, weights in experts.items():
        for name, stack in zip(PROJECTIONS, weights, strict=True):
            for expert, weight in enumerate(stack):
                decoded = decode(entries, f"{module.format(layer)}.{expert}.{name}.")
                assert torch.equal(decoded, dequantize(compress_matrix(weight)))
    others = {name: value for name, value in entries.items() if not re.search(r"\.experts\.\d", name)}
    assert others == {name: originals[name] for name in source_tensors({})}


@pytest.mark.parametrize("quantize_activations", [True, False])
def test_the_output_is_in_the_published_format(model, out, quantize_activations):
    assert compress(model, out, *([] if quantize_activations else ["--no-quantize-activations"])) == 0
    assert set(contents(out)) == {"config.json", "model.safetensors", "tokenizer.json"}
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    layout = {
        "weight_sparse_packed": ("U8", [INNER, HIDDEN // 4]),
        "weight_sparse_mask": ("U8", [INNER, HIDDEN // 16]),
        "weight_scale": ("F8_E4M3", [INNER, HIDDEN // 32]),
        "weight_global_scale": ("F32", [1]),
        "input_global_scale": ("F32", []),
    }
    config, wanted = json.loads((out / "config.json").read_text()), config_for()
    (ignore,) = wanted["quantization_config"]["ignore"] = config["quantization_config"]["ignore"]
    if not quantize_activations:
        del layout["input_global_scale"]
        wanted["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    assert config == CONFIG | wanted
    entries = read_entries(out)
    assert {name.split(".")[-1]: entries[name][:2] for name in entries if ".experts.1.up" in name} == layout
    assert {name for name in entries if re.match(ignore.removeprefix("re:"), name)} == set(source_tensors({}))


def test_the_output_is_sharded(model, out, tmp_path):
    assert compress(model, tmp_path / "whole") == compress(model, out, "--shard-size", 9e-6) == 0
    assert read_entries(out) == read_entries(tmp_path / "whole")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    sizes = dict.fromkeys(index["weight_map"].values(), 0)
    for name, tensor in Checkpoint(out).tensors.items():
        sizes[index["weight_map"][name]] += tensor.nbytes
    assert list(sizes) == [f"model-{i + 1:05}-of-{len(sizes):05}.safetensors" for i in range(len(sizes))]
    assert max(sizes.values()) <= 9000 < sum(sizes.values()) == index["metadata"]["total_size"]


def test_the_report_gives_each_layers_error(tmp_path, out, capsys):
    experts = dense_experts(torch.float32)
    experts[10][1].zero_()
    assert compress(write_model(tmp_path / "model", source_tensors(experts)), out) == 0
    report, progress = capsys.readouterr()
    assert "100%" in progress
    entries, lines = read_entries(out), [line.split() for line in report.splitlines()[2:]]
    for line, (layer, weights) in zip(lines, experts.items(), strict=False):
        module = f"model.layers.{layer}.mlp.experts"
        decoded = [[decode(entries, f"{module}.{e}.{name}.") for e in range(EXPERTS)] for name in PROJECTIONS]
        original = torch.stack([stack.flatten() for stack in weights])
        error = torch.stack([torch.stack(stack).flatten() for stack in decoded]) - original
        ratios = [*(error.norm(dim=1) / original.norm(dim=1)).nan_to_num(), error.norm() / original.norm()]
        assert line == [*(f"{ratio:.1%}" for ratio in ratios), module]
    assert lines[1][1] == "0.0%"


def test_a_cache_snapshot_is_copied_without_its_links_or_other_weights(model, out, tmp_path, capsys):
    for name in ("templates/tools.jinja", "consolidated.00.pt", ".git/HEAD"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (model / "config.json").write_text(json.dumps({"text_config": CONFIG}), "utf-8-sig")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for path in model.iterdir():
        (snapshot / path.name).symlink_to(f"../model/{path.name}")
    assert compress(snapshot, out) == 0
    copied = contents(out)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert json.loads(copied.pop("config.json").decode())["text_config"] == CONFIG
    assert copied.pop("model.safetensors")
    assert copied == {
        name: contents(model)[name] for name in ("tokenizer.json", "templates", "templates/tools.jinja")
    }
    assert "not copied: consolidated.00.pt\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "name", "tensor", "fault"),
    [
        ("separate", "1.up_proj.weight", torch.ones(INNER, HIDDEN).to(torch.float8_e4m3fn), "quantised"),
        ("separate", "1.up_proj.qweight", torch.ones(4, 4, dtype=torch.int32), "quantised"),
        ("separate", "1.up_proj.weight_scale_inv", torch.ones(1, 1), "quantised"),
        ("separate", "1.up_proj.bias", torch.ones(INNER), "no bias"),
        ("separate", "2.up_proj.weight", None, "missing"),
        ("separate", "2.down_proj.weight", torch.ones(INNER, HIDDEN), "calls for [64, 32]"),
        ("separate", "2.down_proj.weight", torch.full((HIDDEN, INNER), torch.nan), "NaN or infinity"),
        ("mixtral", "2.w2.weight", torch.eye(HIDDEN, INNER).log(), "NaN or infinity"),
        ("transposed", "gate_up_proj_bias", torch.ones(EXPERTS, 2 * INNER), "no bias"),
        ("fused", "down_proj", torch.ones(EXPERTS, HIDDEN, HIDDEN), "[experts, hidden, inner]"),
        ("fused", "down_proj", None, "missing"),
    ],
)
def test_an_unfit_tensor_is_named(tmp_path, out, assert_refused, names, name, tensor, fault):
    tensors = source_tensors(dense_experts(), names) | {f"{MODULE}.{name}": tensor}
    model = write_model(
        tmp_path / "model", {name: value for name, value in tensors.items() if value is not None}
    )
    assert_refused([model, out], f"{MODULE}.{name}", fault)


def test_unfit_models_are_refused(tmp_path, out, assert_refused):
    model, tensors = tmp_path / "model", source_tensors(dense_experts())
    assert_refused([model, out], "config.json")
    assert_refused([write_model(model, source_tensors({})), out], "no routed experts")
    assert_refused(
        [write_model(model, source_tensors(dense_experts(inner=48))), out], MODULE, "multiples of 32"
    )
    assert_refused([write_model(model, tensors, {"num_local_experts": 4}), out], f"{MODULE}.3.", "missing")
    assert_refused([write_model(model, tensors, {"hidden_act": "gelu"}), out], "config.json", "gelu")
    assert_refused([write_model(model, tensors, {"swiglu_limit": 7.0}), out], "config.json", "swiglu_limit")
    for config in (config_for(), {"text_config": {"quantization_config": {"quant_method": "fp8"}}}):
        assert_refused([write_model(model, tensors, config), out], "config.json", "already quantised")


def test_a_tensor_that_the_index_leaves_out_is_kept(model, out):
    path = model / "model.safetensors.index.json"
    path.write_text(path.read_text().replace(', "model.steps": "part-0.safetensors"', ""))
    assert "model.steps" not in path.read_text()
    assert compress(model, out) == 0
    assert read_entries(out)["model.steps"] == read_entries(model)["model.steps"]


def test_a_damaged_source_is_named(model, out, assert_refused):
    shard = model / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused([model, out], str(shard), "truncated")
    shard.unlink()
    assert_refused([model, out], str(shard), "missing")


def test_bad_options_are_named(model, out, assert_refused):
    assert_refused([model, out, "--device", "cuda:99"], "--device cuda:99")
    assert_refused([model, out, "--device", "gpu"], "--device gpu")
    assert_refused([model, out, "--shard-size", 0], "--shard-size is 0")


def test_the_output_folder_must_be_empty_and_elsewhere(model, out, tmp_path, assert_refused):
    (tmp_path / "alias").symlink_to(model)
    for inside in (model, model / "sparse", tmp_path / "alias" / "sparse"):
        assert_refused([model, inside], "must lie outside")
    out.mkdir()
    (out / ".notes").write_text("mine")
    assert_refused([model, out], str(out), "not empty")
    assert_refused([model, out / ".notes"], ".notes")
    (out / ".notes").unlink()
    assert compress(model, out) == 0


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_leaves_nothing(model, out, monkeypatch, request, number, status):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def interrupt(weight, name):
        if "layers.10" in name:
            assert any(path.is_file() for path in out.rglob("shard*"))
            signal.raise_signal(number)
        return compress_matrix(weight, name)

    monkeypatch.setattr(compression, "compress_matrix", interrupt)
    with pytest.raises(SystemExit) as stop:
        sys.exit(compress(model, out, "--shard-size", 1e-6))
    assert stop.value.code == status
    assert not out.exists()


def test_a_killed_run_leaves_nothing_that_looks_complete(model, out, assert_refused):
    script = (
        "import os, signal; from tilesieve.cli import main;"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGKILL); main()"
    )
    run = subprocess.run([sys.executable, "-c", script, "compress", model, out], capture_output=True)
    assert run.returncode == -signal.SIGKILL
    assert [path.name for path in out.iterdir()] == ["INCOMPLETE"]
    assert_refused([model, out], "delete", "INCOMPLETE")


def test_a_full_disk_leaves_nothing(model, out, assert_refused):
    out.mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # writes fail part of the way through
    try:
        assert_refused([model, out], "cannot write", str(out))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
