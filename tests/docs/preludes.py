"""The names that the docs take from the reader's program, for a whole page or from one section on."""

from pathlib import Path

import torch
import torch.distributed as dist

import tilesieve as ts
from docs import small_models
from moe.checkpoint_files import config_for, random_layer, write_checkpoint

PRELUDES = {}
EXPERTS, HIDDEN, INNER, TOKENS = 8, 128, 64, 5


def prelude(page, section=None):
    def register(function):
        PRELUDES[page, section] = function
        return function

    return register


def randn(device, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def qkv(device, *tokens, heads=1, size=64):
    return {name: randn(device, 1, *tokens, heads, size) for name in "qkv"}


def world():
    """Of one rank. tests/distributed has more."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def cpu_mesh():
    return dist.device_mesh.DeviceMesh.from_group(world(), "cpu")


def routed_tokens(device):
    weights, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(2)
    return {"x": randn(device, TOKENS, HIDDEN), "topk_ids": ids, "topk_weights": weights}


def checkpoint(name, layers=(3,)):
    one, _ = random_layer("", EXPERTS, HIDDEN, INNER)
    entries = {f"model.layers.{layer}.mlp.experts{key}": one[key] for layer in layers for key in one}
    return write_checkpoint(Path(name), entries, config_for())


@prelude("README.md")
def _(device):
    checkpoint("OUT_DIR")
    return routed_tokens(device) | {
        "residual": randn(device, TOKENS, HIDDEN),
        "weight": randn(device, HIDDEN),
    }


@prelude("activation.md", "Sequence parallelism")
def _(_device):
    from tilesieve.compat.activation import layers

    block = torch.nn.ModuleDict({"norm": layers.RMSNorm(128), "add_norm": layers.FusedAddRMSNorm(128)})
    return {"block": block, "mesh": cpu_mesh()}


@prelude("attention.md")
def _(device):
    return qkv(device, 8192) | {"sink": torch.zeros(1, device=device)}


@prelude("attention.md", "FP8")
def _(device):
    return qkv(device, 1024, heads=2, size=128)


@prelude("checkpoints.md")
def _(_device):
    small_models.save_sparse_qwen("qwen3-sparse")
    return {}


@prelude("context-parallel.md")
def _(device):
    ids = torch.arange(256, device=device)[None]
    return qkv(device, 256) | {"ts": ts, "group": world(), "lengths": [100, 156], "ids": ids, "labels": ids}


@prelude("diffusers.md")
def _(device):
    return {"pipe": small_models.VideoPipeline(device, grid=(18, 24, 24)), "prompt": "A tide pool"}


@prelude("expert-parallel.md")
def _(device):
    world()
    return routed_tokens(device) | {"folder": checkpoint("model")}


@prelude("experts.md")
def _(device):
    router = torch.nn.Linear(HIDDEN, EXPERTS, device=device, dtype=torch.bfloat16).requires_grad_(False)
    return {"x": randn(device, TOKENS, HIDDEN), "router": router, "folder": checkpoint("model", range(48))}


@prelude("experts.md", "Slices of a layer")
def _(_device):
    world()
    return {"torch": torch, "rank": 1, "world_size": 128 // (EXPERTS // 2)}


@prelude("flashmask.md")
def _(device):
    ends = torch.tensor([[512, 0]] * 512 + [[1024, 512]] * 512, dtype=torch.int32, device=device)
    return qkv(device, 1024) | {"startend_row_indices": ends[None, None], "causal": False}


@prelude("flashmask.md", "Over a group")
def _(_device):
    return {"group": world(), "size": 1, "rank": 0}


@prelude("flashmask.md", "Low-level calls")
def _(device):
    k, v = randn(device, 2, 4, 16, 8, 128)
    pages = torch.arange(4, dtype=torch.int32, device=device).view(2, 2)
    used = torch.tensor([30, 7], dtype=torch.int32, device=device)
    return {"q": randn(device, 2, 1, 32, 128), "k": k, "v": v, "seqused_k": used, "page_table": pages}


@prelude("flashmask.md", "Using Tilesieve's own API")
def _(device):
    return qkv(device, 1024) | {"softmax_scale": 0.1, "learnable_sink": torch.zeros(1, device=device)}


@prelude("masks.md")
def _(device):
    return qkv(device, 8192) | {"keep": torch.rand(1, 1, 64, 64, device=device) < 0.5}


@prelude("natten.md")
def _(device):
    return qkv(device, 14, 14, size=32)


@prelude("natten.md", "Hugging Face's DiNAT")
def _(_device):
    small_models.save_dinat("shi-labs/dinat-mini-in1k-224")
    return {}


@prelude("neighborhood.md")
def _(device):
    video = {f"video_{name}": x for name, x in qkv(device, 18, 24, 24, size=32).items()}
    return qkv(device, 14, 14, size=32) | video | {"x": torch.randn(1, 14, 14, 128)}


@prelude("neighborhood.md", "Merging")
def _(device):
    summary_k, summary_v = randn(device, 2, 1, 16, 1, 64)
    mask = ts.masks.key_padding(lengths=[12], tokens=16, query_length=256)
    return qkv(device, 256) | {"summary_k": summary_k, "summary_v": summary_v, "mask": mask}


@prelude("neighborhood.md", "Scores and weights of your own")
def _(device):
    options = {"scale": 0.2, "window": 7, "bias": randn(device, 1, 13, 13), "dropout": torch.nn.Dropout()}
    return qkv(device, 14, 14, size=32) | options


@prelude("neighborhood.md", "Over several devices")
def _(device):
    world()
    return qkv(device, 18, 24, 24, size=32) | {"torch": torch, "rank": 0, "world_size": 1}


@prelude("norms.md")
def _(device):
    x, residual, gate_up = randn(device, 3, 4, 128)
    return {"torch": torch, "x": x, "residual": residual, "gate_up": gate_up, "weight": randn(device, 128)}


@prelude("norms.md", "Across devices")
def _(_device):
    return {"mesh": cpu_mesh(), "x": torch.randn(2, 4, 128), "residual": torch.randn(2, 4, 128)}


@prelude("paired-nvfp4.md")
def _(device):
    from tilesieve.compat.paired_nvfp4_kernels import reference

    names = routed_tokens(device) | {"torch": torch, "device": device, "folder": checkpoint("model")}
    for name, shape in {"w13": (2 * INNER, HIDDEN), "w2": (HIDDEN, INNER)}.items():
        weights = reference.prune_paired_4of8(torch.randn(EXPERTS, *shape))
        packed, scales, _ = reference.quantize_weight(weights)
        names |= {f"{name}_packed": packed.to(device), f"{name}_scales": scales.to(device)}
    ones = dict.fromkeys(("gscale13", "gscale2", "alphas13", "alphas2"), torch.ones(EXPERTS, device=device))
    return names | ones | {"E": EXPERTS, "H": HIDDEN, "N": INNER, "cap": TOKENS}


@prelude("transformers.md")
def _(_device):
    small_models.save_llama("HuggingFaceTB/SmolLM2-135M-Instruct")
    return {}
