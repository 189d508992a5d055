"""Scratch memory for the forward pass, and the calls that it is meant for."""

from tilesieve._common.dialect import Tensor
from tilesieve.compat.flashmask._arguments import dialect_asserted
from tilesieve.compat.flashmask._frameworks import front_end

__all__ = ["FwdWorkspace"]


class FwdWorkspace:
    """Holds the scratch of PyTorch calls with a `SeqlenMeta`, from the first one on.

    The limits size nothing here. A call beyond them is still refused, so that code which runs here runs on
    FlashMask too.
    """

    def __init__(
        self,
        ref: Tensor,
        *,
        max_batch: int,
        max_seqlen_q: int,
        max_seqlen_k: int,
        num_heads: int,
        num_heads_kv: int,
        head_dim: int,
        head_dim_v: int | None = None,
        max_splits: int = 1,
        num_vecs: int | None = None,
        mask_heads: int | None = None,
    ) -> None:
        dialect = dialect_asserted("ref", ref)
        self.dtype = ref.dtype
        self.max_batch, self.max_seqlen_q, self.max_seqlen_k = max_batch, max_seqlen_q, max_seqlen_k
        self.num_heads, self.num_heads_kv = num_heads, num_heads_kv
        self.head_dim, self.head_dim_v = head_dim, head_dim_v or head_dim
        self.max_splits, self.num_vecs, self.mask_heads = max_splits, num_vecs, mask_heads or num_heads
        self.num_splits_dynamic = ref.new_ones([max_batch], dtype=dialect.module.int32)
        self._scratch = front_end(dialect).nn.Workspace() if dialect.name == "torch" else None

    def plan(
        self,
        seqused_k: Tensor | None = None,
        num_splits_dynamic: Tensor | None = None,
        batch_size: int | None = None,
        seqlen_k: int | None = None,
        blocks_per_split: int | None = None,
    ) -> Tensor | None:
        """Return a count of 1 for each sequence, or None if `max_splits` is 1.

        There is nothing to plan: in every call, the kernel shares the keys in use among all its blocks.
        """
        if self.max_splits == 1:
            return None
        given = seqused_k if num_splits_dynamic is None else num_splits_dynamic
        if batch_size is None and given is not None:
            batch_size = len(given)
        return self.num_splits_dynamic[:batch_size]

    def _check_call(self, q: Tensor, v: Tensor, capacity: int, indices: Tensor | None) -> None:
        batch, queries, heads, size = q.shape
        equal = {"num_heads": heads, "num_heads_kv": v.shape[2], "head_dim": size, "head_dim_v": v.shape[3]}
        at_most = {"max_batch": batch, "max_seqlen_q": queries, "max_seqlen_k": capacity}
        if indices is not None:
            at_most["mask_heads"], equal["num_vecs"] = indices.shape[1], indices.shape[3]
        for name, needed in {**equal, **at_most, "dtype": q.dtype}.items():
            declared = getattr(self, name)
            if declared < needed if name in at_most else declared != needed:
                raise ValueError(f"workspace has {name}={declared}, but the call needs {needed}")
