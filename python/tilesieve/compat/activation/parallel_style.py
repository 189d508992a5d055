"""Sequence parallelism for a layer that has two inputs."""

from tilesieve.distributed import SequenceParallel as ResidualSequenceParallel

__all__ = ["ResidualSequenceParallel"]
