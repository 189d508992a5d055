"""The PyTorch front end."""

from tilesieve.torch._attention import attention
from tilesieve.torch._decode import decode_attention
from tilesieve.torch._joint import joint_attention
from tilesieve.torch._merge import merge_attentions
from tilesieve.torch._neighborhood import neighborhood_attention
from tilesieve.torch._norms import add_rms_norm, gated_poly_norm, grouped_poly_norm, poly_norm, rms_norm
from tilesieve.torch._unfused import neighborhood_scores, neighborhood_sum

__all__ = [
    "add_rms_norm",
    "attention",
    "decode_attention",
    "gated_poly_norm",
    "grouped_poly_norm",
    "joint_attention",
    "merge_attentions",
    "neighborhood_attention",
    "neighborhood_scores",
    "neighborhood_sum",
    "poly_norm",
    "rms_norm",
]
