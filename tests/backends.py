"""The back ends that a test can run on."""

import pytest

from tilesieve._native import library

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "warp-level")]


def use(name):
    """Yields the back end's device, for a fixture."""
    before = library().warp_level_forced()
    library().set_warp_level_forced(before or name == "warp-level")
    yield "cpu" if name == "cpu" else "cuda"
    library().set_warp_level_forced(before)
