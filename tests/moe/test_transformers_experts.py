import copy
import functools
import importlib
import json
import shutil

import pytest
import torch

from moe import reference
from moe.checkpoint_files import PROJECTIONS, config_for, decode, random_layer, read_entries, write_checkpoint
from tilesieve.cli import main
from tilesieve.nn import SparseExperts

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

EXPERTS, HIDDEN, INNER = 4, 64, 96
SETTINGS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER, "mlp_only_layers": [1]},
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": INNER,
        "shared_expert_intermediate_size": 48,
    },
    "mixtral": {"num_local_experts": EXPERTS},
}
PROMPTS = torch.arange(3, 27).view(2, 12)


def integration():
    """Imported late, since during collection every worker would spend many seconds on it."""
    pytest.importorskip("transformers")
    return importlib.import_module("tilesieve.integrations.transformers")


def transformers():
    integration()
    return importlib.import_module("transformers")


def load(folder, **options):
    return transformers().AutoModelForCausalLM.from_pretrained(folder, **options)


def random_model(family):
    """The weights are large enough for the experts to dominate the logits."""
    torch.manual_seed(0)
    config = transformers().AutoConfig.for_model(
        family,
        vocab_size=97,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=3 if family == "qwen3_moe" else 2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts_per_tok=2,
        eos_token_id=None,
        **SETTINGS[family],
    )
    model = transformers().AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if ".experts." in name or name.endswith(".gate.weight"):
            parameter.data *= 5
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def original_and_compressed(family, *options):
        folder = tmp_path_factory.mktemp(family)
        # Qwen2-MoE stands for the models that are saved with fused tensors.
        random_model(family).save_pretrained(folder / "dense", save_original_format=family != "qwen2_moe")
        assert main(["compress", f"{folder}/dense", f"{folder}/sparse", "--shard-size=1e-4", *options]) == 0
        return folder / "dense", folder / "sparse"

    return original_and_compressed


def experts_of(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def w4a4_forward(experts, x, ids, weights):
    """With the roundings to bfloat16 that decide which way a 4-bit code falls."""

    def project(rows, matrix):
        return (
            reference.block_values(*reference.quantize(rows.bfloat16(), 1.0)) @ matrix.double().T
        ).bfloat16()

    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        gate, up = project(x, experts.gate_up_proj[expert]).chunk(2, -1)
        rows = project(torch.nn.functional.silu(gate) * up, experts.down_proj[expert])
        out += rows * (weights * (ids == expert)).sum(-1, keepdim=True).bfloat16()
    return out.bfloat16().float()


def dequantised_model(original, compressed, quantize_activations):
    model, entries = (
        load(original, dtype=torch.float32, experts_implementation="eager"),
        read_entries(compressed),
    )
    for name, experts in experts_of(model).items():
        stored = name.replace(".mlp.", ".block_sparse_moe.") if model.config.model_type == "mixtral" else name
        for expert in range(EXPERTS):
            gate, up, down = (decode(entries, f"{stored}.{expert}.{each}.") for each in PROJECTIONS)
            experts.gate_up_proj.data[expert], experts.down_proj.data[expert] = torch.cat([gate, up]), down
        if quantize_activations:
            experts.forward = functools.partial(w4a4_forward, experts)
    return model


def token_errors(logits, expected):
    return ((logits.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()


def check_every_call(model, quantize_activations):
    def check(module, inputs, out):
        x, ids, weights = inputs
        state, options = module.state_dict(), {"quantize_activations": quantize_activations}
        reference.check(out.bfloat16(), reference.layer(state, x.bfloat16(), ids, weights, **options))

    for module in experts_of(model).values():
        module.register_forward_hook(check)


@pytest.mark.parametrize("quantize_activations", [True, False], ids=["w4a4", "w4a16"])
@pytest.mark.parametrize("family", SETTINGS)
@torch.no_grad()
def test_logits_and_generation_match_the_dequantised_model(folders, device, family, quantize_activations):
    original, compressed = folders(family)
    choice = (
        {}
        if quantize_activations
        else {"quantization_config": integration().SparseExpertsConfig(quantize_activations=False)}
    )
    model, report = load(compressed, dtype=torch.float32, output_loading_info=True, **choice)
    assert not any(report.values())
    assert [isinstance(module, SparseExperts) for module in experts_of(model).values()] == [True, True]
    check_every_call(model.to(device), quantize_activations)

    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    generated = model.generate(PROMPTS.to(device), **options)
    logits = torch.cat([model(PROMPTS.to(device)).logits[:, :-1], torch.stack(generated.logits, 1)], 1)
    sequences = generated.sequences.cpu()
    expected, other_mode = (
        dequantised_model(original, compressed, mode)(sequences).logits[:, :-1]
        for mode in (quantize_activations, not quantize_activations)
    )
    # A last bit can tip a route or a 4-bit code, and with it a token. check_every_call leaves none out.
    assert token_errors(logits, expected).quantile(0.75) < 0.02
    assert token_errors(logits, other_mode).min() > 0.04


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32])
def test_dtype_and_device_map_are_honoured(folders, device, dtype):
    pytest.importorskip("accelerate")
    folder = folders("mixtral", "--no-quantize-activations")
    model = load(folder[1], dtype=dtype, device_map=device)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype or torch.bfloat16}
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert not any(module.training for module in model.modules())
    logits = model(PROMPTS.to(device)).logits
    assert logits.dtype == model.dtype
    assert token_errors(logits, dequantised_model(*folder, False)(PROMPTS).logits).median() < 0.03


def test_the_experts_stay_in_memory_when_the_rest_is_offloaded(folders, tmp_path):
    pytest.importorskip("accelerate")
    _, compressed = folders("mixtral")
    device_map = {"model.layers.1": "disk"} | dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu"
    )
    model = load(compressed, device_map=device_map, offload_folder=tmp_path)
    assert torch.equal(model(PROMPTS).logits, load(compressed)(PROMPTS).logits)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("options", [(), ("--no-quantize-activations",)])
def test_save_pretrained_writes_the_same_checkpoint(folders, tmp_path, family, options):
    _, compressed = folders(family, *options)
    choice = integration().SparseExpertsConfig(quantize_activations=not options)
    model = copy.deepcopy(load(folders(family)[1], quantization_config=choice))
    model.save_pretrained(tmp_path)
    assert read_entries(tmp_path) == read_entries(compressed)
    saved, made = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, compressed))
    assert saved["quantization_config"] == made["quantization_config"]
    assert torch.equal(load(tmp_path)(PROMPTS).logits, model(PROMPTS).logits)


def foreign_checkpoint(folders, folder, storage="sparse", inner=INNER, **settings):
    """Experts that our writer had no part in, and the matrices of each layer's."""
    original, _ = folders("qwen3_moe")
    entries = {name: value for name, value in read_entries(original).items() if ".experts." not in name}
    layers = [random_layer(f"model.layers.{n}.mlp.experts", EXPERTS, HIDDEN, inner, storage) for n in (0, 2)]
    config = json.loads((original / "config.json").read_text()) | config_for(storage) | settings
    return write_checkpoint(folder, entries | layers[0][0] | layers[1][0], config), [
        layer[1] for layer in layers
    ]


@pytest.mark.parametrize("storage", ["sparse", "dense"])
def test_a_checkpoint_written_by_hand(folders, tmp_path, storage):
    folder, layers = foreign_checkpoint(folders, tmp_path / "foreign", storage)
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    model.save_pretrained(tmp_path / "saved")
    entries = read_entries(tmp_path / "saved")
    for name, experts in zip(experts_of(model), layers, strict=True):
        for expert, weights in enumerate(experts):
            for projection, weight in zip(PROJECTIONS, weights, strict=True):
                assert torch.equal(decode(entries, f"{name}.{expert}.{projection}."), weight)


def test_what_does_not_fit_the_model_is_refused(folders, tmp_path):
    with pytest.raises(NotImplementedError, match=r"layers\.0\.mlp\.experts .*silu"):
        load(foreign_checkpoint(folders, tmp_path, hidden_act="gelu")[0])
    with pytest.raises(ValueError, match=r"\(4, 64, 32\).* the model has \(4, 64, 96\)"):
        load(foreign_checkpoint(folders, tmp_path, inner=32)[0])
    with pytest.raises(ValueError, match=r"layer 1 .* has no routed experts"):
        load(foreign_checkpoint(folders, tmp_path, mlp_only_layers=[])[0])
    with pytest.raises(ValueError, match="tilesieve compress"):
        load(
            folders("mixtral")[0],
            quantization_config=integration().SparseExpertsConfig(quantize_activations=True),
        )


def test_a_damaged_checkpoint_is_refused_by_name(folders, tmp_path):
    folder = shutil.copytree(folders("qwen3_moe")[1], tmp_path / "copy")
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        load(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match=r"config\.json.*version is 2"):
        load(folder)


@pytest.mark.parametrize(("format_", "group_size"), [("nvfp4-pack-quantized", 16), ("pack-quantized", 32)])
def test_other_compressed_tensors_checkpoints_go_their_usual_way(monkeypatch, format_, group_size):
    quantization = config_for("dense")["quantization_config"] | {"format": format_}
    quantization["config_groups"]["group_0"]["weights"]["group_size"] = group_size
    monkeypatch.setattr(
        transformers().CompressedTensorsConfig, "__init__", lambda self, **given: vars(self).update(given)
    )
    config = transformers().quantizers.AutoQuantizationConfig.from_dict(quantization)
    assert (type(config), vars(config)) == (transformers().CompressedTensorsConfig, quantization)
