"""tilesieve.nn.NeighborhoodAttention."""

import pytest
import torch

from attention import reference
from attention.test_errors import raises
from neighborhood.windows import Grid
from tilesieve.nn import NeighborhoodAttention


def test_the_layer_and_its_gradients_match_a_dense_one():
    torch.manual_seed(0)
    grid = Grid((7, 9), (3, 4), stride=(1, 2), dilation=(2, 1), causal=(True, False))
    layer = NeighborhoodAttention(24, 2, **grid.options, scale=0.4, position_bias=True, dtype=torch.float64)
    x, d_out = torch.randn(2, 2, 7, 9, 24, dtype=torch.float64)
    key_mask = torch.rand(2, 7, 9) < 0.8

    q, k, v = (each.reshape(2, 63, 2, 12) for each in layer.qkv(x).chunk(3, -1))
    visible = (grid.entries() >= 0) & key_mask.view(2, 1, 1, 63)
    bias = {"bias": layer.position_bias.flatten(1), "entries": grid.entries()}
    dense = layer.proj(reference.attention(q, k, v, visible, scale=0.4, **bias)[0].reshape(x.shape))
    ours, expected = (
        (out, *torch.autograd.grad(out, list(layer.parameters()), d_out))
        for out in (layer(x, key_mask), dense)
    )
    torch.testing.assert_close(ours, expected)


def test_the_state_dict():
    def shapes(**options):
        layer = NeighborhoodAttention(16, 2, 3, axes=3, **options)
        return {name: list(x.shape) for name, x in layer.state_dict().items()}

    always = {"qkv.weight": [48, 16], "proj.weight": [16, 16], "proj.bias": [16]}
    assert shapes() == always | {"qkv.bias": [48]}
    assert shapes(qkv_bias=False, position_bias=True) == always | {"position_bias": [2, 5, 5, 5]}


def test_a_compiled_layer_trains_under_autocast(device):
    torch.manual_seed(0)
    torch.compiler.reset()
    layer = NeighborhoodAttention(64, 2, (3, 5), position_bias=True, device=device)
    x = torch.randn(2, 6, 7, 64, device=device)
    results = []
    for function in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        with torch.autocast(device, torch.bfloat16):
            out = function(x)
        results.append((out, *torch.autograd.grad(out.float().square().sum(), layer.position_bias)))
    assert [x.dtype for x in results[0]] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("window is 3...`axes`", {"window": 3}),
        ("the grid has 4 axes", {"window": (3, 3, 3, 3)}),
        ("window is (3, 3)...3 axes", {"axes": 3}),
        ("window is (3, 0)...at least 1", {"window": (3, 0)}),
        ("heads is 3, but must divide hidden_size, 16", {"heads": 3}),
    ],
)
def test_a_bad_option_is_named(message, options):
    with raises(message):
        NeighborhoodAttention(**{"hidden_size": 16, "heads": 2, "window": (3, 3), **options})


@pytest.mark.parametrize("shape", [[1, 25, 16], [1, 5, 5, 8]])
def test_a_bad_input_is_named(shape):
    with raises(f"x has shape {shape}...16] with 2 grid axes"):
        NeighborhoodAttention(16, 2, (3, 3))(torch.zeros(shape))
