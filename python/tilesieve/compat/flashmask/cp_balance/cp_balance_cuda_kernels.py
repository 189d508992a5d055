"""The two functions on indices, in the module where FlashMask defines them."""

from tilesieve.compat.flashmask.cp_balance._indices import indices_rerank_cuda, indices_to_chunks_cuda

__all__ = ["indices_rerank_cuda", "indices_to_chunks_cuda"]
