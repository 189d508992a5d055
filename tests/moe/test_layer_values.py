"""The layer's results, on every back end and in every tile."""

import pytest
import torch

from moe import reference
from moe.harness import PRECISIONS, SITU, Case, fp4_under_test, same, tiled_case


@PRECISIONS
@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 75, 350])
def test_any_number_of_tokens(backend, quantize, tokens):
    Case(backend, tokens, hidden=512, inner=256, quantize=quantize).check()


@pytest.mark.parametrize(("quantize", "hidden", "inner"), [(False, 256, 128), (True, 512, 256)])
def test_every_width_of_a_tile_exactly(tile, quantize, hidden, inner):
    """Each expert fills another number of a tile's columns, and the last two need more than one tile."""
    _, width = tile
    counts = [0, 1, *(8 * i - i % 3 for i in range(1, width // 8 + 1)), width, width + 1, 2 * width + 9]
    tiled_case(*tile, counts, hidden=hidden, inner=inner, quantize=quantize, exact=True).check()


@PRECISIONS
@pytest.mark.parametrize(("hidden", "inner"), [(32, 32), (160, 96), (416, 288), (1056, 416)])
def test_widths_that_fit_no_tile(tile, quantize, hidden, inner):
    """Either matrix has now an odd and now an even number of panels, which may then go in pairs."""
    tiled_case(*tile, hidden=hidden, inner=inner, quantize=quantize).check()


@PRECISIONS
def test_situ(tile, quantize):
    tiled_case(*tile, quantize=quantize, **SITU).check()


@PRECISIONS
@pytest.mark.parametrize(("beta", "linear_beta"), [(1.0, None), (0.3, 0.7)])
def test_situ_near_its_bounds(backend, quantize, beta, linear_beta):
    Case(backend, 20, quantize=quantize, activation="situ", beta=beta, linear_beta=linear_beta).check()


@PRECISIONS
@pytest.mark.parametrize("tokens", [1, 13, 40])
@pytest.mark.parametrize(("hidden", "inner"), [(7168, 64), (64, 4128)])
def test_one_active_expert_with_long_sums(backend, quantize, tokens, hidden, inner):
    case = Case(backend, 0, experts=8, live=[5], hidden=hidden, inner=inner, quantize=quantize)
    case.route([[5]] * tokens).check()


@pytest.mark.parametrize("tokens", [1, 13, 40])
@pytest.mark.parametrize(("hidden", "inner"), [(7168, 64), (64, 4128)])
def test_long_sums_exactly(backend, tokens, hidden, inner):
    case = Case(backend, 0, experts=8, live=[5], hidden=hidden, inner=inner, exact=True)
    case.route([[5]] * tokens).check()


@pytest.mark.parametrize(("tokens", "quantize"), [(16, True), (320, False), (768, True), (1500, False)])
def test_more_tiles_than_the_gpu_holds_at_once(gpu_backend, tokens, quantize):
    Case(gpu_backend, tokens, experts=48, top_k=6, hidden=1024, inner=640, quantize=quantize).check()


@PRECISIONS
def test_every_weight_scale(backend, quantize):
    """Zero, the subnormal ones and 448 among them. A row has only one, so that none hides behind another."""
    case = Case(backend, 20, quantize=quantize)
    for expert in range(4):
        scales = case.state[f"{expert}.down_proj.weight_scale"].view(torch.uint8)
        scales[:] = torch.arange(len(scales))[:, None] % 0x7F
    case.layer = case.new_layer()
    assert not case.check()[:, 0].any()


@PRECISIONS
def test_tokens_of_very_different_sizes(backend, quantize):
    """The quantiser's scales run from zero through the subnormal ones to saturation."""
    case = Case(backend, 28, quantize=quantize, **SITU)
    case.x *= 2.0 ** torch.arange(-16, 12, device=backend)[:, None]
    case.check()


def test_the_smaller_of_the_gate_and_up_input_scales_serves_both(backend):
    case = Case(backend, 20)
    results = []
    for gate, up in (3.0, 5000.0), (5000.0, 3.0), (3.0, 3.0):
        for expert in range(4):
            case.state[f"{expert}.gate_proj.input_global_scale"].fill_(gate)
            case.state[f"{expert}.up_proj.input_global_scale"].fill_(up)
        case.layer = case.new_layer()
        results.append(case.check())
    assert all(same(each, results[0]) for each in results)


@PRECISIONS
@pytest.mark.parametrize(
    "parts",
    [
        [{"experts": range(2)}, {"experts": range(2, 3)}, {"experts": range(3, 6)}],
        [{"inner": range(32)}, {"inner": range(32, 192)}, {"inner": range(192, 288)}],
        [{"experts": e, "inner": i} for e in (range(3), range(3, 6)) for i in (range(96), range(96, 288))],
    ],
    ids=["experts", "inner", "both"],
)
def test_slices_sum_to_the_whole(backend, quantize, parts):
    case = Case(backend, 40, experts=6, top_k=3, inner=288, quantize=quantize)
    total = 0
    for part in parts:
        layer = case.new_layer(**part)
        out = case.run(layer)
        reference.check(out, reference.layer(layer.state_dict(), *case.inputs, **case.options))
        total += out.float()
    # The slices round to bfloat16 apart: three times, by up to 2^-8 each.
    whole = case.check().float()
    assert ((total - whole).norm(dim=1) < 3 * 2**-8 * whole.norm(dim=1)).all()


def test_the_same_bits_on_every_run(tile):
    case = tiled_case(*tile, hidden=1024, quantize=fp4_under_test())
    first = case.run()
    assert all(same(case.layer(*case.inputs), first) for _ in range(3))


def test_the_same_bits_with_any_number_of_threads():
    case = Case("cpu", 50, hidden=1024, quantize=False)
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            results.append(case.run())
    finally:
        torch.set_num_threads(before)
    assert same(*results)
