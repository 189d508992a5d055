import itertools

import pytest
import torch

from moe.checkpoint_files import E2M1
from tilesieve._checkpoints.format import compress_matrix, dequantize, projection_from, tensors_of


def dense_storage(pairs, device="cpu"):
    pairs = torch.tensor(pairs, dtype=torch.uint8, device=device)
    ones = torch.ones(len(pairs), pairs.shape[1] // 16, device=device)
    scales = {"weight_scale": ones.to(torch.float8_e4m3fn), "weight_global_scale": ones.new_ones(1)}
    return {"weight_packed": pairs, **scales}


def test_a_run_with_few_pairs_keeps_its_first_zeros(device):
    patterns = [bits for bits in itertools.product([0, 1], repeat=4) if sum(bits) <= 2]
    runs = [[bit * (0x11 + place) for place, bit in enumerate(bits)] for bits in patterns]
    projection = projection_from(dense_storage([run * 4 for run in runs], device), "")
    for run, values, mask in zip(runs, projection.values.tolist(), projection.mask.tolist(), strict=True):
        kept = sorted(sorted(range(4), key=lambda place, run=run: run[place] == 0)[:2])
        assert values == [run[place] for place in kept] * 4
        assert mask == [0x11 * sum(1 << place for place in kept)] * 2


def test_negative_zeros_do_not_break_the_pattern(device):
    projection = projection_from(dense_storage([[0x88, 0x21, 0x80, 0x0F] * 4], device), "")
    assert dequantize(projection).tolist() == [[0, 0, 0.5, 1, 0, 0, -6, 0] * 4]


def test_compression_gives_these_bytes(device):
    row = [6, -3, 0.1, 0.1, 0, 0, 1, 1.5] + [0.25, 0.75, 0, 0, 0, 0, 2.5, -5] + [1] * 8 + [0] * 7 + [-0.2]
    projection = compress_matrix(torch.tensor([row, [value / 2 for value in row]], device=device))
    assert projection.values.tolist() == [[0xD7, 0x32, 0x20, 0xE4, 0x22, 0x22, 0, 0]] * 2
    assert projection.mask.tolist() == [[0x99, 0x33]] * 2
    assert projection.scales.view(torch.uint8).tolist() == [[0x7E], [0x76]]
    assert (projection.global_scale.tolist(), projection.input_scale.tolist()) == ([448], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_heaviest_pairs_are_rounded_to_nearest(device, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(96, 40) * torch.logspace(-7, 0, 40)).to(device, dtype).T
    before = weight.clone()
    projection = compress_matrix(weight)
    assert torch.equal(weight, before)

    pairs = weight.double().reshape(-1, 4, 2)
    ranks = pairs.abs().sum(-1).argsort(descending=True, stable=True).argsort()
    blocks = (pairs * (ranks < 2)[..., None]).view(40, -1, 32)
    torch.testing.assert_close(
        projection.global_scale.item(), 2688 / blocks.abs().max().item(), rtol=1e-6, atol=0
    )
    blocks *= projection.global_scale
    scales = projection.scales.double()
    ideal = (blocks.abs().amax(-1) / 6).clamp(2**-9, 448)
    assert ((scales - ideal).abs() <= (ideal / 16).clamp(min=2**-10)).all()
    assert scales.min() == 2**-9

    scaled = blocks / scales[..., None]
    nearest = (scaled.abs()[..., None] - scaled.new_tensor(E2M1)).abs().amin(-1)
    codes = dequantize(projection).view_as(blocks).double() * projection.global_scale / scales[..., None]
    torch.testing.assert_close((codes - scaled).abs(), nearest, rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [0, 1e-42, 1e-12, 1e12, 1e37])
def test_a_matrix_of_any_size_gives_a_checkpoint_that_loads(size):
    weight = torch.tensor([[1.0, -0.5, 0, 0, 0, 0, 0.25, 0] * 4]) * size
    restored = dequantize(projection_from(tensors_of(compress_matrix(weight), ""), ""))
    assert restored.isfinite().all()
    if size < 1e37:
        torch.testing.assert_close(restored, weight, rtol=1e-6, atol=1e-30)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_bytes():
    torch.manual_seed(0)
    weight = torch.randn(512, 1024, dtype=torch.bfloat16) * 0.02
    for ours, theirs in zip(compress_matrix(weight.cuda()), compress_matrix(weight), strict=True):
        assert torch.equal(ours.cpu().flatten().view(torch.uint8), theirs.flatten().view(torch.uint8))
