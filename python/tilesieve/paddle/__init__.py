"""The Paddle front end. Its functions take the arguments of their namesakes for PyTorch."""

from tilesieve.paddle import distributed, masks
from tilesieve.paddle._attention import attention, decode_attention
from tilesieve.paddle._joint import joint_attention, merge_attentions
from tilesieve.paddle._neighborhood import neighborhood_attention
from tilesieve.paddle._norms import add_rms_norm, gated_poly_norm, grouped_poly_norm, poly_norm, rms_norm
from tilesieve.paddle._unfused import neighborhood_scores, neighborhood_sum

__all__ = [
    "add_rms_norm",
    "attention",
    "decode_attention",
    "distributed",
    "gated_poly_norm",
    "grouped_poly_norm",
    "joint_attention",
    "masks",
    "merge_attentions",
    "neighborhood_attention",
    "neighborhood_scores",
    "neighborhood_sum",
    "poly_norm",
    "rms_norm",
]
