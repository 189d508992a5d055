"""The passes without autograd, one module for each."""

from tilesieve.compat.flashmask.cute.ops.bwd import _flash_attn_bwd
from tilesieve.compat.flashmask.cute.ops.combine import _flash_attn_fwd_combine
from tilesieve.compat.flashmask.cute.ops.fwd import _flash_attn_fwd
from tilesieve.compat.flashmask.cute.ops.workspace import FwdWorkspace

__all__ = ["FwdWorkspace", "_flash_attn_bwd", "_flash_attn_fwd", "_flash_attn_fwd_combine"]
