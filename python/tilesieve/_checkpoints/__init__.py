"""Checkpoints with paired-4:8 sparse NVFP4 experts: their format, and how to read and make them."""
