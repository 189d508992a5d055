"""FlashMask's low-level calls, on the tensors of either framework."""
