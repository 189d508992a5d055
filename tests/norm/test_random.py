"""Seeded random norms. On a GPU they keep to the listed kernels, and a few for other dtypes and offsets."""

import random

import torch

from attention.harness import random_lengths
from norm.harness import DTYPES, OPERATORS, ROW_INPUTS, ROW_RESULTS, Data, spaced
from seeds import seeds

BF16 = torch.bfloat16, torch.bfloat16
# Those that share their kernels, and the most rows to try.
WIDTHS = [(range(72, 129, 8), 600), (range(1032, 1281, 8), 100), (range(3080, 4097, 8), 30)]
CLUSTER_WIDTHS = range(57352, 65537, 8), 2
# (operator, dtypes, alignment in elements), for the narrowest of those.
UNLISTED = [
    ("add", BF16, 1),
    ("grouped", BF16, 1),
    ("add", (torch.float16, torch.float16), 8),
    ("rms", (torch.float32, torch.float32), 4),
]


def draw_kernel(rng, device):
    """(operator, dtypes, alignment, widths, most rows)."""
    if device == "cpu":
        return rng.choice(OPERATORS), rng.choice(DTYPES), 1, range(1, 2100), 40
    if rng.random() < 0.25:
        return *rng.choice(UNLISTED), *WIDTHS[0]
    dtypes = torch.bfloat16, rng.choice([torch.bfloat16, torch.float32])
    return rng.choice(OPERATORS), dtypes, 8, *rng.choice([*WIDTHS, *WIDTHS, CLUSTER_WIDTHS])


@seeds(cpu=20, cuda=450)
def test_random_norm(backend, seed):
    rng = random.Random(seed)
    operator, dtypes, alignment, widths, most_rows = draw_kernel(rng, backend)
    outer = rng.choice([[], [], [2], [2, 1]])
    rows = rng.randint(1, most_rows // (2 if outer else 1))
    data = Data(backend, operator, *outer, rows, rng.choice(widths), dtypes=dtypes, seed=seed)
    data.eps = rng.choice([1e-6, 1e-5, 0.1])
    if operator == "grouped":
        routed = rng.choice([data.rows, rng.randint(0, data.rows)])
        counts = random_lengths(data.generator, 1, routed, rng.randint(1, 9))[0].tolist()
        data.with_groups(counts, first_expert=rng.randint(0, 2), dtype=rng.choice([torch.int32, torch.int64]))

    for name in rng.sample([*ROW_INPUTS, *ROW_RESULTS], rng.randint(0, 5)):
        gap = rng.choice([alignment * rng.randint(0, 5), 2 * data.width])  # the second as in packed QKV
        data.lay_out(spaced(start=alignment * rng.randint(0, 3), gap=gap), name)
    if alignment == 1:
        data.lay_out(spaced(start=1), "x", "d_x")  # so that both passes move single elements
    data.avoid_the_clamps_edge("cpu")
    data.compare(data.run(), "cpu")
