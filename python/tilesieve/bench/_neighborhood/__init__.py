"""The benchmark of neighborhood attention, and of the warp-level attention kernels."""
