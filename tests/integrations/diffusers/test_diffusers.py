"""Small random transformers, against their own processors given the equivalent dense mask."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

from neighborhood.windows import Grid

TEXT = 5
WINDOWS = {
    "hunyuan": {"window": (2, 3, 4), "stride": (1, 2, 1), "causal": (True, False, False)},
    "flux": {"window": (3, 2), "dilation": (1, 2)},
    "wan": {"window": (2, 3, 3)},
}


@pytest.fixture(scope="module")
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.fixture
def ours(diffusers):
    from tilesieve.integrations import diffusers as integration

    return integration


def tiny_model(diffusers, family):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
    if family == "wan":
        return diffusers.WanTransformer3DModel(**sizes, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=16)
    sizes |= {"num_single_layers": 2, "pooled_projection_dim": 8}
    if family == "flux":
        return diffusers.FluxTransformer2DModel(**sizes, joint_attention_dim=8, axes_dims_rope=(4, 14, 14))
    return diffusers.HunyuanVideoTransformer3DModel(
        **sizes,
        out_channels=4,
        num_refiner_layers=1,
        guidance_embeds=False,
        text_embed_dim=8,
        rope_axes_dim=(8, 12, 12),
    )


def inputs_for(family, grid):
    inputs = {"encoder_hidden_states": torch.randn(2, TEXT, 8), "timestep": torch.tensor([0.3, 0.7])}
    if family != "wan":
        inputs["pooled_projections"] = torch.randn(2, 8)
    if family == "flux":
        ids = torch.cartesian_prod(torch.zeros(1), *(torch.arange(float(n)) for n in grid))
        return inputs | {
            "hidden_states": torch.randn(2, len(ids), 4),
            "img_ids": ids,
            "txt_ids": torch.zeros(TEXT, 3),
        }
    if family == "hunyuan":
        inputs["encoder_attention_mask"] = torch.arange(TEXT) < torch.tensor([[TEXT], [2]])
    return inputs | {"hidden_states": torch.randn(2, 4, grid[0], 2 * grid[1], 2 * grid[2])}


def grid_for(family):
    return (5, 6) if family == "flux" else (3, 5, 6)


def densely_masked(model, family, grid, **window):
    """A copy whose stock processors are given the window as a mask."""
    near = Grid(grid, **window).entries().to(model.device) >= 0
    text = {"hunyuan": (0, TEXT), "flux": (TEXT, 0), "wan": (0, 0)}[family]
    visible = torch.nn.functional.pad(near, text * 2, value=True)

    def give_mask(_, args, kwargs):
        if family == "wan":
            return (*args[:2], visible, *args[3:]), kwargs
        present = kwargs.get("attention_mask")
        return args, kwargs | {"attention_mask": visible if present is None else visible & present}

    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name.endswith((".attn", ".attn1")) and "refiner" not in name:
            layer.register_forward_pre_hook(give_mask, with_kwargs=True)
    return model


def sample(model, inputs):
    return model(**{name: x.to(model.device) for name, x in inputs.items()}).sample


def passes(model, out):
    gradients = torch.autograd.grad(out.square().mean(), list(model.parameters()), materialize_grads=True)
    return [x.cpu() for x in (out, *gradients)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", WINDOWS)
def test_both_passes_match_the_stock_processor_under_a_dense_mask(
    diffusers, ours, device, family, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, grid = tiny_model(diffusers, family).to(device), grid_for(family)
    inputs, dense = inputs_for(family, grid), densely_masked(model, family, grid, **WINDOWS[family])
    expected = passes(dense, sample(dense, inputs))
    assert (sample(model, inputs).cpu() - expected[0]).abs().max() > 1e-3, "the window should matter"
    ours.enable_neighborhood_attention(model, **WINDOWS[family])
    assert_close(passes(model, sample(model, inputs)), expected)


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_fused_projections_are_used(diffusers, ours, family):
    model, inputs = tiny_model(diffusers, family), inputs_for(family, grid_for(family))
    ours.enable_neighborhood_attention(model, **WINDOWS[family])
    expected = sample(model, inputs)
    model.fuse_qkv_projections()
    for name, weight in model.named_parameters():
        if name.endswith(("attn.to_k.weight", "attn1.to_k.weight", "attn.add_k_proj.weight")):
            weight.data.fill_(torch.nan)
    assert_close(sample(model, inputs), expected)


def test_checkpointing_recomputes_each_call_on_its_own_grid(diffusers, ours):
    model, grids = tiny_model(diffusers, "hunyuan"), [(3, 4, 6), (3, 6, 4)]
    inputs = [inputs_for("hunyuan", grid) for grid in grids]
    dense = densely_masked(model, "hunyuan", grids[0], window=3)
    ours.enable_neighborhood_attention(model, 3)
    model.enable_gradient_checkpointing()
    first, _ = (sample(model, each) for each in inputs)
    assert_close(passes(model, first), passes(dense, sample(dense, inputs[0])))


@pytest.mark.parametrize("family", WINDOWS)
def test_the_window_can_be_changed_and_taken_off(diffusers, ours, family):
    model, inputs = tiny_model(diffusers, family), inputs_for(family, grid_for(family))
    stock, processors, names = sample(model, inputs), model.attn_processors, list(model.state_dict())
    ours.enable_neighborhood_attention(model, 2)
    ours.enable_neighborhood_attention(model, None)
    assert_close(sample(copy.deepcopy(model), inputs), stock)
    assert list(model.state_dict()) == names
    for _ in range(2):
        ours.disable_neighborhood_attention(model)
    assert model.attn_processors == processors
    assert torch.equal(sample(model, inputs), stock)


def test_a_layer_can_have_a_window_of_its_own(diffusers, ours):
    model, inputs = tiny_model(diffusers, "wan"), inputs_for("wan", (3, 5, 6))
    dense = densely_masked(model, "wan", (3, 5, 6), window=(3, 2, 2))
    dense.blocks[0].attn1._forward_pre_hooks.clear()
    ours.enable_neighborhood_attention(model, (None, 2, 2))
    model.blocks[0].attn1.set_processor(ours.NeighborhoodAttnProcessor(None))
    assert_close(sample(model, inputs), sample(dense, inputs))


def test_autocast_keeps_the_result_close(diffusers, ours):
    model, inputs = tiny_model(diffusers, "hunyuan"), inputs_for("hunyuan", (3, 5, 6))
    ours.enable_neighborhood_attention(model, 3)
    with torch.autocast("cpu", torch.bfloat16):
        out = sample(model, inputs)
    torch.testing.assert_close(out.float(), sample(model, inputs), atol=0.05, rtol=0.05)


def test_a_video_model_compiles_as_one_graph(diffusers, ours):
    model, inputs = tiny_model(diffusers, "hunyuan"), inputs_for("hunyuan", (3, 5, 6))
    ours.enable_neighborhood_attention(model, **WINDOWS["hunyuan"])
    with torch.no_grad():
        assert_close(
            torch.compile(model, fullgraph=True, backend="eager")(**inputs).sample, sample(model, inputs)
        )


@pytest.mark.parametrize("grid", [(1, 1), (1, 4), (4, 1), (300, 2), (2, 300)])
def test_fluxs_grid_is_read_from_rounded_ids(diffusers, ours, grid):
    model, inputs = tiny_model(diffusers, "flux"), inputs_for("flux", grid)
    ours.enable_neighborhood_attention(model, 1)
    cos, _ = model.pos_embed(torch.cat([inputs["txt_ids"], inputs["img_ids"]]).bfloat16())
    assert cos.shape[1:-2] == grid


def test_what_flux_cannot_express_as_a_window_is_refused(diffusers, ours):
    model, inputs = tiny_model(diffusers, "flux"), inputs_for("flux", (4, 4))
    ours.enable_neighborhood_attention(model, 3)
    mask = torch.ones(2, 1, 1, TEXT + math.prod((4, 4)), dtype=torch.bool)
    with pytest.raises(NotImplementedError, match="attention_mask"):
        model(**inputs, joint_attention_kwargs={"attention_mask": mask})
    inputs["img_ids"][8:, 0] = 1
    with pytest.raises(NotImplementedError, match="reference images"):
        sample(model, inputs)


@pytest.mark.parametrize(("window", "message"), [((3, 3), "has 3 axes"), ((4, 3, 3), "axis 0")])
def test_a_window_that_does_not_fit_the_grid_is_refused(diffusers, ours, window, message):
    model = tiny_model(diffusers, "wan")
    ours.enable_neighborhood_attention(model, window)
    with pytest.raises(ValueError, match=message):
        sample(model, inputs_for("wan", (3, 5, 6)))


def test_other_models_and_processors_are_refused_and_left_alone(diffusers, ours):
    with pytest.raises(
        NotImplementedError, match=r"model is a Linear, but .* HunyuanVideoTransformer3DModel"
    ):
        ours.enable_neighborhood_attention(torch.nn.Linear(1, 1), 3)
    model = tiny_model(diffusers, "wan")
    model.blocks[1].attn1.set_processor(SimpleNamespace())
    before = model.attn_processors
    with pytest.raises(NotImplementedError, match="has a SimpleNamespace"):
        ours.enable_neighborhood_attention(model, 3)
    assert model.attn_processors == before


def test_the_processor_alone_says_what_it_lacks(diffusers, ours):
    model, inputs = tiny_model(diffusers, "wan"), inputs_for("wan", (3, 5, 6))
    processor = ours.NeighborhoodAttnProcessor(3)
    model.blocks[0].attn1.set_processor(processor)
    with pytest.raises(RuntimeError, match="call enable_neighborhood_attention"):
        sample(model, inputs)
    processor._parallel_config = object()
    for call in lambda: sample(model, inputs), lambda: ours.enable_neighborhood_attention(model, 3):
        with pytest.raises(NotImplementedError, match="context parallelism"):
            call()
