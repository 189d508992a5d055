"""NATTEN's helpers."""

from tilesieve.compat.natten.utils import varlen

__all__ = ["varlen"]
