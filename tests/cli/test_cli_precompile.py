"""`tilesieve precompile --model`."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import tilesieve
from tilesieve._kernels import kernel_specs, rehearse
from tilesieve._precompile.calls import call_experts, model_kernels
from tilesieve._precompile.model import Experts, read_model

CONFIG = {
    "hidden_size": 640,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 96,
    "torch_dtype": "float16",
    "attn_logit_softcapping": 50.0,
    "sliding_window": 512,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return save


def test_a_model_gets_kernels_that_the_common_list_lacks(command, saved):
    names = command("precompile --arch sm_90a --list --model", saved(CONFIG)).split()
    rare = set(names) - {spec.name for spec in kernel_specs("sm_90a")}
    assert {
        "attention_forward.fp16.d96.intervals.softcap",
        "attention_backward.fp16.d96.causal.softcap",
    } <= rare
    assert any(name.startswith("norm_rms_forward.fp16") for name in rare)
    assert not any("bf16" in name for name in names if name.startswith(("attention", "norm", "decode")))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_120a"])
def test_no_batch_or_length_needs_another_kernel(saved, architecture):
    model = read_model(saved({**CONFIG, "head_dim": 128, "attn_logit_softcapping": None}))

    def attend(batch, queries, keys):
        shapes = (batch, queries, 8, 128), (batch, keys, 2, 128), (batch, keys, 2, 128)
        q, k, v = (torch.empty(shape, dtype=torch.float16, requires_grad=True) for shape in shapes)
        mask = tilesieve.masks.intervals(torch.empty(batch, 1, keys, 2).int(), query_length=queries)
        for out in (tilesieve.attention(q, k, v, mask), tilesieve.attention(q, k, v, causal=True)):
            if queries == keys:
                torch.autograd.grad(out, q, torch.empty_like(out))

    calls = [
        partial(attend, *sizes)
        for sizes in ((1, 7, 7), (3, 1000, 1000), (40, 5000, 5000), (64, 1, 300), (2, 1, 9), (1, 200, 900))
    ]
    calls.append(partial(call_experts, model.experts, range(1, 6000, 37), quantized=True, native_order=False))
    needed = {spec for call in calls for spec in rehearse(architecture, call)}
    assert len(needed) > 10
    assert needed <= set(model_kernels(model, architecture))


def test_the_kernels_compile(command, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "cache"))
    assert "[1/1] compiled" in command("precompile --arch sm_80 --only norm_sum --model", saved(CONFIG))


@pytest.mark.gpu
def test_a_real_model_then_compiles_nothing(command, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 96}
    transformers.Qwen3Config(**sizes, **heads, dtype="bfloat16").save_pretrained(tmp_path)
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "cache"))
    command("precompile --arch sm_{}{} --model".format(*torch.cuda.get_device_capability()), tmp_path)
    program = """
import sys, torch, transformers
from tilesieve.integrations.transformers import swap_rms_norms
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilesieve")
swap_rms_norms(model.to("cuda", torch.bfloat16))
ids = torch.randint(64, (2, 300), device="cuda")
model(ids, labels=ids).loss.backward()
model.generate(ids, max_new_tokens=3)
"""
    settings = {**os.environ, "TILESIEVE_COMPILE_LOG": "1"}
    run = subprocess.run(
        [sys.executable, "-c", program, tmp_path], env=settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "read from the cache" in run.stderr
    assert not [line for line in run.stderr.splitlines() if " compiled in " in line]


def test_a_rehearsal_ends_even_if_its_work_fails():
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match="weight"):
        rehearse("sm_90a", lambda: tilesieve.rms_norm(x, torch.ones(3)))
    torch.testing.assert_close(tilesieve.rms_norm(3 * x, None), x)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(saved, tmp_path, encoding):
    (tmp_path / "other.json").write_text(json.dumps(CONFIG, indent=2), encoding=encoding, newline="\r\n")
    assert read_model(tmp_path / "other.json") == read_model(saved(CONFIG))


def test_transformers_fills_in_what_a_file_leaves_out(saved):
    pytest.importorskip("transformers")
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    model = read_model(saved({"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text}))
    assert [heads.head_size for heads in model.heads] == [256]
    assert read_model(saved(CONFIG | {"model_type": "with_code_of_its_own"})).heads[0].head_size == 96


def test_the_language_model_outranks_what_surrounds_it(saved):
    text = {name: value for name, value in CONFIG.items() if name != "torch_dtype"}
    model = read_model(saved({"hidden_size": 2048, "dtype": "bfloat16", "text_config": text}))
    assert model.experts == Experts(8, 2, 640, 256)
    assert model.heads[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"head_dim": None, "num_key_value_heads": None}, [(8, 80, 80)]),
        ({"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}, [(8, 192, 128)]),
        ({"global_head_dim": 512}, [(2, 96, 96), (2, 512, 512)]),
        (
            {"per_layer_config": {"5": {"head_dim": 256, "num_key_value_heads": 1}}},
            [(2, 96, 96), (1, 256, 256)],
        ),
    ],
)
def test_each_kind_of_head_is_found(saved, changes, expected):
    model = read_model(saved(CONFIG | changes))
    assert [(each.kv_heads, each.head_size, each.value_size) for each in model.heads] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_attention_heads": None}, "does not set num_attention_heads"),
        ({"head_dim": "96"}, "head_dim is '96'"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"torch_dtype": None}, "give --dtype"),
        ({"torch_dtype": "auto"}, "torch_dtype is 'auto'"),
        ({"attn_logit_softcapping": -1}, "attn_logit_softcapping is -1"),
        ({"num_experts_per_tok": 9}, "has only 8"),
    ],
)
def test_a_bad_setting_is_named(command, saved, changes, message):
    assert message in command("precompile --arch sm_90a --list --model", saved(CONFIG | changes), status=1)
