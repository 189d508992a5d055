"""The NVFP4 quantisers, which must give the same bytes on every device, whichever instructions it has."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tilesieve._checkpoints.format import BLOCK
from tilesieve._selftest import expert_checks as checks
from tilesieve._selftest.expert_operands import random_tokens, seeded
from tilesieve._selftest.results import Case, Check
from tilesieve.compat.paired_nvfp4_kernels import reference

_ops = torch.ops.paired_nvfp4
_COLUMNS = 5 * BLOCK
_GLOBAL_SCALES = (1.0, 1 / 3, 368.2)

Quantizer = Callable[[str], tuple[Tensor, Tensor]]  # from a device to codes and scales


def _rows(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values.flatten(), (0, -values.numel() % _COLUMNS)).view(-1, _COLUMNS)


def _ties() -> Tensor:
    """Under every scale: each tie between codes with its neighbours, and zero, in both signs."""
    scales = torch.arange(1, 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).bfloat16()[:, None]
    ties = scales * scales.new_tensor([(low + high) / 2 for low, high in pairwise(reference.E2M1_VALUES)])
    around = [(ties.view(torch.int16) + step).view(torch.bfloat16) for step in (-1, 0, 1)]
    blocks = torch.cat([*around, 6 * scales, scales / 8], 1)
    blocks = torch.nn.functional.pad(blocks, (0, BLOCK - blocks.shape[1]))
    # A value's place decides which operand of a conversion it is.
    return _rows(torch.stack([blocks, -blocks, blocks.roll(1, 1), -blocks.roll(11, 1)]))


def _hard_rows() -> Tensor:
    """Every bfloat16 number brings saturation, infinities, NaN and scales of zero."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    shuffled = every[torch.randperm(len(every), generator=seeded("shuffle"))]
    return torch.cat([_ties(), _rows(every), _rows(shuffled)])


def _by_row(device: str) -> tuple[Tensor, Tensor]:
    x = _hard_rows().to(device)
    results = [_ops.quant_rows(x, torch.tensor([scale], device=device)) for scale in _GLOBAL_SCALES]
    codes, scales = map(torch.stack, zip(*results, strict=True))
    return codes, scales


def _by_expert(
    operator: Callable[..., tuple[Tensor, Tensor]], rows: Tensor, device: str
) -> tuple[Tensor, Tensor]:
    global_scales = torch.tensor(_GLOBAL_SCALES, device=device)
    counts = torch.full_like(global_scales, len(rows), dtype=torch.int32)
    return operator(rows.to(device).expand(len(counts), -1, -1), global_scales, counts, 0)


def _padded(device: str) -> tuple[Tensor, Tensor]:
    return _by_expert(_ops.quant_act, _hard_rows(), device)


def _activated(device: str) -> tuple[Tensor, Tensor]:
    """SiLU leaves a gate of 32 as it is, so the ties come through."""
    ties = _ties()
    gated_ties = torch.cat([torch.full_like(ties, 32), ties / 32], 1)
    rows = torch.cat([gated_ties, random_tokens(seeded("gates"), 100, 2 * _COLUMNS)])
    return _by_expert(_ops.silu_mul_quant_act, rows, device)


def _against_cpu(quantize: Quantizer, device: str) -> list[Check]:
    with checks.poisoned_allocations():
        return list(map(checks.equal, ("codes", "scales"), quantize(device), quantize("cpu")))


def _against_definition(device: str) -> list[Check]:
    x, one = _ties(), torch.ones(1)
    codes, scales = _ops.quant_rows(x.to(device), one.to(device))
    values = reference.dequantize_weight(codes.cpu(), scales.cpu())
    # As bits, so that a zero's sign counts.
    return [checks.equal("values", values.view(torch.int32), checks.quantized(x, one).view(torch.int32))]


def cases(device: str, *, against_cpu: bool) -> list[Case]:
    quantizers = {"rows": _by_row, "padded": _padded, "activated": _activated} if against_cpu else {}
    return [
        Case("quantiser-ties", partial(_against_definition, device)),
        *(
            Case(f"quantiser-{name}", partial(_against_cpu, each, device))
            for name, each in quantizers.items()
        ),
    ]
