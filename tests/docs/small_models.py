"""Random stand-ins for the models that the docs name. A folder of that name comes before the hub."""

from types import SimpleNamespace

import pytest
import torch

from tilesieve.cli import main


def save_llama(folder):
    pytest.importorskip("transformers")
    from integrations.tiny_models import tiny_model

    tiny_model("llama").save_pretrained(folder)


def save_qwen(folder):
    from moe.test_transformers_experts import random_model

    random_model("qwen3_moe").save_pretrained(folder)


def save_sparse_qwen(folder):
    save_qwen("dense")
    assert main(["compress", "dense", folder]) == 0


def save_dinat(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"embed_dim": 32, "depths": [1], "num_heads": [1], "dilations": [[1]]}
    transformers.DinatForImageClassification(transformers.DinatConfig(**sizes)).save_pretrained(folder)


class VideoPipeline:
    """One step of HunyuanVideo's transformer, on a grid of its own whatever the video's size."""

    def __init__(self, device, grid):
        diffusers = pytest.importorskip("diffusers")
        from integrations.diffusers.test_diffusers import inputs_for, tiny_model

        self.transformer = tiny_model(diffusers, "hunyuan").to(device)
        del self.transformer.transformer_blocks[1:], self.transformer.single_transformer_blocks[:]
        self._inputs = {name: x[:1].to(device) for name, x in inputs_for("hunyuan", grid).items()}

    @torch.no_grad()
    def __call__(self, _prompt, **_size):
        return SimpleNamespace(frames=self.transformer(**self._inputs).sample)
