"""`tilesieve precompile --model`: the kernels that one model needs."""
