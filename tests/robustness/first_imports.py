"""Several threads are the first to use the package, each through another of its lazy names."""

import sys

import torch

import tilesieve
from robustness.together import together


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
    sys.setswitchinterval(1e-5)
    assert all(together(uses))
