"""The PyTorch front end."""

from tilesieve.torch._attention import attention

__all__ = ["attention"]
