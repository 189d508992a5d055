"""All the low-level calls under one name."""

from tilesieve.compat.flashmask import flashmask_attention
from tilesieve.compat.flashmask.cute.ops import (
    FwdWorkspace,
    _flash_attn_bwd,
    _flash_attn_fwd,
    _flash_attn_fwd_combine,
)
from tilesieve.compat.flashmask.cute.seqlen_info import SeqlenMeta

__all__ = [
    "FwdWorkspace",
    "SeqlenMeta",
    "_flash_attn_bwd",
    "_flash_attn_fwd",
    "_flash_attn_fwd_combine",
    "flashmask_attention",
]
