"""Hugging Face's DiNAT after `install()`."""

import copy
import importlib
import sys
from functools import partial

import pytest
import torch

import tilesieve.compat
from compat.natten.definitions import attend, bias_of_pairs, window_mask

MODELING = "transformers.models.dinat.modeling_dinat"


@pytest.fixture(params=["install first", "import first"])
def dinat(request, monkeypatch):
    """The model's module, imported afresh. The installation is undone afterwards."""
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if request.param == "install first":
        tilesieve.compat.install()
    module = importlib.import_module(MODELING)
    if request.param == "import first":
        tilesieve.compat.install()
    yield module
    for name in [name for name in sys.modules if name == MODELING or name.split(".")[0] == "natten"]:
        del sys.modules[name]
    transformers.utils.is_natten_available.cache_clear()


def dense_attention(layer, hidden_states, output_attentions=False):
    grid = hidden_states.shape[1:3]
    q, k, v = (
        each(hidden_states).unflatten(-1, (layer.num_attention_heads, -1))
        for each in (layer.query, layer.key, layer.value)
    )
    visible = window_mask(grid, layer.kernel_size, 1, layer.dilation)
    return (attend(q, k, v, visible, None, bias_of_pairs(layer.rpb, grid, layer.dilation))[0].flatten(-2),)


def test_dinat_matches_dense_attention_in_both_passes(dinat, device, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # The second stage has 4 heads on a grid of 4 x 4, so a wrong order of axes would raise no error.
    sizes = {"embed_dim": 64, "depths": [2, 2], "num_heads": [2, 4], "dilations": [[1, 2], [1, 2]]}
    model = dinat.DinatForImageClassification(dinat.DinatConfig(**sizes, kernel_size=3, drop_path_rate=0.0))
    for name, weight in model.named_parameters():
        if name.endswith(("rpb", "query.weight", "key.weight", "value.weight")):
            torch.nn.init.normal_(weight, std=1 if name.endswith("rpb") else 0.15)
    exact = copy.deepcopy(model).double()
    for layer in exact.modules():
        if hasattr(layer, "rpb"):
            layer.forward = partial(dense_attention, layer)

    def passes(model, pixels, **options):
        output = model(pixels.to(model.device, model.dtype), **options)
        gradients = torch.autograd.grad(output.logits.square().sum(), list(model.parameters()))
        return output, [x.cpu().double() for x in (output.logits, *gradients)]

    pixels = torch.randn(2, 3, 28, 32)
    _, expected = passes(exact, pixels)
    for with_weights in False, True:
        output, actual = passes(model.to(device), pixels, output_attentions=with_weights)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    assert output.attentions[0].shape == (2, 2, 7, 8, 9)
