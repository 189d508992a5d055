"""Grids of tokens and their windows, as PyTorch operators take them."""

from tilesieve._common.grid import Bools, Ints, Windows, flat, native_axes, windows_of
from tilesieve.torch._dialect import TORCH

__all__ = ["Bools", "Ints", "Windows", "flat", "native_axes", "windows_of"]

WINDOWS_SCHEMA = "int[] window, int[] stride, int[] dilation, bool[] causal"

grid_of = TORCH.grid_of
require_grid = TORCH.require_grid
