"""The interface of FlashMask 4.0, on Tilesieve's kernels."""

import sys
from typing import Any

__all__ = ["flashmask_attention"]
__version__ = "4.0.0"


def _is_tensor_of(framework: str, value: object) -> bool:
    # A framework that nobody has imported cannot have made the value.
    module = sys.modules.get(framework)
    return module is not None and isinstance(value, module.Tensor)


def flashmask_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the front end of the framework that `query` belongs to, with the other arguments unchanged."""
    if _is_tensor_of("torch", query):
        from tilesieve.compat.flashmask.frontend import torch

        return torch.flashmask_attention(query, key, value, *args, **kwargs)
    if _is_tensor_of("paddle", query):
        raise NotImplementedError(
            "query is a paddle.Tensor, but Tilesieve has only FlashMask's PyTorch front end"
        )
    raise TypeError(f"query must be a torch.Tensor, got {type(query).__name__}")
