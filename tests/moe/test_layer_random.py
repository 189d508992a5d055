"""Seeded random layers, routes and layouts."""

import random

import torch

from moe.harness import SITU, Case, fp4_under_test
from moe.test_layer_routing import LAYOUTS
from seeds import seeds


@seeds(cpu=12, cuda=140, warp_level=70, emulated=40, native=40)
def test_random_layer(backend, seed):
    rng = random.Random(seed)
    experts, tokens, top_k = rng.randint(1, 5), rng.randint(1, rng.choice([4, 30, 110])), rng.randint(1, 4)
    case = Case(
        backend,
        0,
        experts=experts,
        hidden=32 * rng.randint(1, 10),
        inner=32 * rng.randint(1, 6),
        quantize=rng.random() < 0.5 or fp4_under_test(),
        seed=seed,
        **rng.choice([{}, {}, SITU]),
    )
    # Some experts are far busier than others, routes may repeat, and some have the id -1.
    popularity = torch.rand(experts + 1, generator=case.generator) ** 2 + 0.01
    ids = torch.multinomial(popularity, tokens * top_k, replacement=True, generator=case.generator) - 1
    case.route(ids.view(tokens, top_k).to(rng.choice([torch.int32, torch.int64])))
    case.weights = case.weights.to(rng.choice([torch.float32, torch.bfloat16]))
    for name in rng.sample(["x", "ids", "weights"], rng.randint(0, 3)):
        setattr(case, name, rng.choice(list(LAYOUTS.values()))(getattr(case, name)))
    case.check()
