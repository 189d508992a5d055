"""Several threads are the first to use the package, each through another of its lazy names."""

import _imp
import sys
import time

import torch

import tilesieve
from robustness.together import together


class SlowFinder:
    """Lets the other threads reach the front end's modules while one is still looking for their package."""

    @staticmethod
    def find_spec(name, *_):
        if name == "tilesieve.torch":
            _imp.release_lock()
            time.sleep(0.2)
            _imp.acquire_lock()


def race():
    x = torch.ones(1, 4, 1, 8)
    uses = [
        lambda: tilesieve.attention(x, x, x).equal(x),
        lambda: tilesieve.masks.documents([4], device="cpu").key_length == 4,
        lambda: tilesieve.nn.RMSNorm(8)(x).allclose(x),
        lambda: tilesieve.rms_norm(x).allclose(x),
        lambda: tilesieve.neighborhood_attention(x, x, x, 3).allclose(x),
        lambda: tilesieve.nn.Workspace().nbytes == 0,
    ]
    sys.meta_path.insert(0, SlowFinder)
    assert all(together(uses))
