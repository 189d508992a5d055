"""Neighborhood attention in the video and image transformers of Hugging Face diffusers."""

from tilesieve.integrations.diffusers._processor import NeighborhoodAttnProcessor
from tilesieve.integrations.diffusers._switch import (
    disable_neighborhood_attention,
    enable_neighborhood_attention,
)

__all__ = ["NeighborhoodAttnProcessor", "disable_neighborhood_attention", "enable_neighborhood_attention"]
