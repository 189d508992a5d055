"""The interface of FlashMask 4.0, on Tilesieve's kernels."""

from typing import Any

from tilesieve.compat.flashmask._frameworks import dialect_of as _dialect_of

__all__ = ["flashmask_attention"]
__version__ = "4.0.0"


def flashmask_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the front end of the framework that `query` belongs to, with the other arguments unchanged."""
    if _dialect_of("query", query).name == "torch":
        from tilesieve.compat.flashmask.frontend import torch

        return torch.flashmask_attention(query, key, value, *args, **kwargs)
    from tilesieve.compat.flashmask.frontend import paddle

    return paddle.flashmask_attention(query, key, value, *args, **kwargs)
