"""The original's tile names and cluster rules. They decide which tactics are accepted, and nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

Tactic = tuple[int, int, int]

_SPLIT_COLUMNS = 256


class Architecture(NamedTuple):
    number: int
    default_tactic: Tactic
    cluster_sides: tuple[int, ...]
    configs: tuple[str, ...]
    fused_configs: tuple[str, ...]

    def clusters(self, config: str, max_product: int = 16) -> list[tuple[int, int]]:
        multiple = 2 if "_2sm_" in config else 1
        sides = self.cluster_sides
        return [(m, n) for m in sides for n in sides if m % multiple == 0 and m * n <= max_product]

    def tactics(self, configs: Sequence[str], max_product: int) -> list[Tactic]:
        return [(i, m, n) for i, config in enumerate(configs) for m, n in self.clusters(config, max_product)]

    def suggest(self, capacity: int) -> Tactic:
        if self.number == 120 and capacity >= 768:
            return self.configs.index("sparse_1sm_256x128"), 1, 1
        return self.default_tactic

    def check(self, configs: Sequence[str], tactic: Tactic, k: int) -> None:
        config_id, m, n = tactic
        if not 0 <= config_id < len(configs):
            raise RuntimeError(f"config_id is {config_id}, but must be from 0 to {len(configs) - 1}")
        config = configs[config_id]
        if (m, n) not in self.clusters(config):
            rule = "a 1x1 cluster" if self.cluster_sides == (1,) else "sides of 1, 2 or 4"
            even = " and an even cluster_m" if "_2sm_" in config else ""
            raise RuntimeError(f"the cluster is {m}x{n}, but {config} needs {rule}{even}")
        fewest = (int(config.partition("_sk")[2] or 1) - 1) * _SPLIT_COLUMNS
        if k <= fewest and "_sk" in config:
            raise RuntimeError(f"can_implement: k is {k}, but must exceed {fewest} for {config}")


def _names(prefix: str, tiles: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{tile}" for tile in tiles.split())


SM100 = Architecture(
    number=100,
    default_tactic=(0, 2, 1),
    cluster_sides=(1, 2, 4),
    configs=_names(
        "sparse",
        "2sm_256x128 2sm_256x256 1sm_128x128 1sm_128x256 2sm_256x64 1sm_128x64 2sm_256x64_k512 "
        "1sm_128x64_k512",
    ),
    fused_configs=_names("fused", "2sm_256x64_k512 2sm_256x64 1sm_128x64 2sm_256x128"),
)
SM120 = Architecture(
    number=120,
    default_tactic=(2, 1, 1),
    cluster_sides=(1,),
    configs=_names(
        "sparse_1sm",
        "128x128 128x128_batched 128x64 256x128 128x64_sk2 128x64_sk4 128x128_sk2 128x128_sk4",
    ),
    fused_configs=_names("fused_1sm", "128x64 256x128"),
)

# A tactic that was tuned on either Blackwell stays valid there. Every other device passes for SM100.
LOADED = SM120 if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 12 else SM100
