"""From dense NVFP4 bytes to the kernels' packed weights."""

import torch
from torch import Tensor

from tilesieve._checkpoints.format import BLOCK, checked_scales, drop_zero_pairs
from tilesieve._native import library
from tilesieve.compat.paired_nvfp4_kernels._results import sizes
from tilesieve.torch._library import library_for, prefers_native_order

_BATCH_BYTES = 1 << 26  # bounds the encoder's temporaries


def allocate(w_packed: Tensor, w_blockscale: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    experts, rows, pairs = map(int, sizes("w_packed", w_packed, "E, M, K / 2"))
    if w_packed.dtype != torch.uint8 or k != 2 * pairs:
        raise ValueError(
            f"w_packed is {w_packed.dtype} {list(w_packed.shape)} and k is {k}, "
            "but it must be torch.uint8 [E, M, k / 2]"
        )
    codes, positions, _ = library().moe_packed_shapes(experts, rows, k)
    expected = (experts, rows, k // BLOCK)
    if w_blockscale.itemsize != 1 or w_blockscale.shape != expected or w_blockscale.device != w_packed.device:
        raise ValueError(
            f"w_blockscale is {w_blockscale.dtype} {list(w_blockscale.shape)} on {w_blockscale.device}, "
            f"but must be bytes of shape [E, M, ceil(k / {BLOCK})] = {list(expected)} on {w_packed.device}"
        )
    native_order = prefers_native_order(w_packed.device)
    sfa = w_packed.new_zeros(library().moe_padded_sfa_bytes(experts, rows, k, native_order))
    return w_packed.new_empty(*codes), w_packed.new_empty(*positions), sfa


def compress(w_packed: Tensor, w_blockscale: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    a_comp, e_meta, sfa = allocate(w_packed, w_blockscale, k)
    experts, rows, _ = w_packed.shape
    native = library_for(w_packed)
    scale_shape = torch.Size(native.moe_packed_shapes(experts, rows, k)[2])
    # The length of sfa tells the order from now on, since callers expect uint8. Packing goes by the dtype.
    native_order = len(sfa) == native.moe_padded_sfa_bytes(experts, rows, k, True)
    packed = (
        a_comp.view(torch.int8) if native_order else a_comp,
        e_meta,
        sfa[: scale_shape.numel()].view(scale_shape),
    )
    scales = checked_scales(w_blockscale.view(torch.uint8), "w_blockscale").view(torch.uint8)

    step = max(1, _BATCH_BYTES // w_packed[0].numel())
    for first in range(0, experts, step):
        batch = slice(first, min(first + step, experts))
        sparse = drop_zero_pairs(w_packed[batch].flatten(0, 1), f"w_packed[{batch.start}:{batch.stop}]")
        values, mask = (part.unflatten(0, (-1, rows)) for part in sparse)
        native.moe_pack(values, mask, scales[batch], *(plane[batch] for plane in packed))
    return a_comp, e_meta, sfa
