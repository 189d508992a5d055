import pytest
import torch
from torch.func import functional_call
from torch.nn.functional import linear

from compat.natten.definitions import assert_same_passes, attend, bias_of_pairs, normal, window_mask
from tilesieve.compat import natten


def shapes_of(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def assert_is_attention_between_projections(module, grid):
    names, weights = zip(*module.named_parameters(), strict=True)
    visible = window_mask(grid, module.kernel_size, module.stride, module.dilation, module.is_causal)

    def definition(x, *weights):
        state = dict(zip(names, weights, strict=True))
        q, k, v = linear(x, state["qkv.weight"], state.get("qkv.bias")).chunk(3, -1)
        bias = bias_of_pairs(state["rpb"], grid, module.dilation, module.stride) if "rpb" in state else 0
        out, _ = attend(*(y.unflatten(-1, (module.num_heads, -1)) for y in (q, k, v)), visible, 0.5, bias)
        return linear(out.flatten(-2), state["proj.weight"], state["proj.bias"])

    def ours(x, *weights):
        return functional_call(module, dict(zip(names, weights, strict=True)), x)

    assert_same_passes(ours, definition, [*normal((2, *grid, module.embed_dim)), *weights])


@pytest.mark.parametrize("grid", [(9,), (6, 7), (6, 6, 7)])
def test_the_channels_split_into_q_k_v_and_then_heads(grid):
    layer = getattr(natten, f"NeighborhoodAttention{len(grid)}D")
    assert_is_attention_between_projections(layer(24, 2, 3, 2, 2, True, False, 0.5), grid)


def test_state_and_attributes_have_nattens_names():
    module = natten.NeighborhoodAttention2D(embed_dim=32, num_heads=2, kernel_size=(3, 4), stride=2)
    assert isinstance(module, natten.modules.NeighborhoodAttentionGeneric)
    expected = {"qkv.weight": (96, 32), "qkv.bias": (96,), "proj.weight": (32, 32), "proj.bias": (32,)}
    assert shapes_of(module) == expected
    assert (module.na_dim, module.embed_dim, module.num_heads, module.head_dim) == (2, 32, 2, 16)
    assert (module.scale, module.kernel_size, module.stride) == (0.25, (3, 4), (2, 2))
    assert (module.dilation, module.is_causal) == ((1, 1), (False, False))
    assert "kernel_size=(3, 4)" in repr(module)


@pytest.mark.parametrize("flag", ["rel_pos_bias", "bias"])
def test_old_keywords_add_a_trainable_rpb(flag):
    options = {"dim": 16, "num_heads": 2, "kernel_size": 3, "dilation": 2, "qk_scale": 0.5, flag: True}
    module = natten.NeighborhoodAttention2D(**options)
    assert shapes_of(module)["rpb"] == (2, 5, 5)
    assert 0.01 < module.rpb.std() < 0.03
    assert_is_attention_between_projections(module, (6, 7))


def test_attention_dropout_acts_on_the_weights_and_only_in_training():
    module = natten.NeighborhoodAttention1D(16, 2, 4, 2, qk_scale=0.5, rel_pos_bias=True, attn_drop=1.0)
    assert torch.equal(module(torch.randn(1, 9, 16)), module.proj.bias.expand(1, 9, 16))
    assert_is_attention_between_projections(module.eval(), (9,))
    module.train().attn_drop.p = 1e-12
    assert_is_attention_between_projections(module, (9,))


def test_the_projection_is_dropped_last():
    assert not natten.NeighborhoodAttention1D(8, 1, 3, proj_drop=1.0)(torch.randn(1, 5, 8)).any()


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="num_heads is 3, but must divide embed_dim"):
        natten.NeighborhoodAttention1D(16, 3, 3)
    with pytest.raises(TypeError, match="dim is the old name of embed_dim"):
        natten.NeighborhoodAttention1D(dim=16, embed_dim=16, num_heads=2, kernel_size=3)
    for shape in (1, 5, 16), (1, 5, 5, 8):
        with pytest.raises(ValueError, match=r"must be \[batch, 2 grid axes, 16\]"):
            natten.NeighborhoodAttention2D(16, 2, 3)(torch.zeros(shape))


def test_a_module_compiles_as_one_graph():
    module = natten.NeighborhoodAttention2D(16, 2, 3, rel_pos_bias=True)
    (x,) = normal((2, 5, 6, 16))
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))
