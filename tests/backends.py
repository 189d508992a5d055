"""The back ends that a test can run on."""

import pytest

from tilesieve._native import library

GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "warp-level")]

# Only the experts have these: Blackwell's FP4 instructions, and sm_120's kernel on its software twin.
FP4_USES = {"native": "forced", "emulated": "emulated"}
FP4_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in FP4_USES]


def use(name):
    """Yields the back end's device, for a fixture."""
    native = library()
    if name == "native" and not native.moe_has_native_fp4(0):
        pytest.skip("needs a Blackwell GPU")
    warp_level, fp4_use = native.warp_level_forced(), native.native_fp4_use()
    native.set_warp_level_forced(name == "warp-level" or (warp_level and name not in FP4_USES))
    native.set_native_fp4_use(FP4_USES.get(name, fp4_use))
    yield "cpu" if name == "cpu" else "cuda"
    native.set_warp_level_forced(warp_level)
    native.set_native_fp4_use(fp4_use)
