"""FlashMask's low-level calls, on PyTorch tensors."""
