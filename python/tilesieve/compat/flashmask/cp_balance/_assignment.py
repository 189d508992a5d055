"""Deals weighted chunks out to ranks."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from tilesieve._native import library

Bucket = list[tuple[int, int]]  # a rank's chunks, as (weight, index), in the order of their indices
Assignment = tuple[list[Bucket], list[int], int]


def listed(values: Any) -> list[Any]:
    """A list, an array or a tensor, as a list."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def assign_tasks_heap(tasks: Any, num_buckets: int) -> Assignment:
    """From the heaviest task down, give each to the lightest bucket with room.

    `tasks` is [n, 2], of (weight, index). Returns the buckets, their weights, and how often a task and the
    next by index lie in different buckets.
    """
    return _assign(library().parallel_assign_greedy, tasks, num_buckets)


def assign_tasks_ipo(tasks: Any, num_buckets: int) -> Assignment:
    """`assign_tasks_heap`, and then exchanges with the heaviest bucket for as long as they help."""
    return _assign(library().parallel_assign_refined, tasks, num_buckets)


def _assign(owners_of: Callable[[list[int], int], Sequence[int]], tasks: Any, count: int) -> Assignment:
    try:
        pairs = [(int(weight), int(index)) for weight, index in listed(tasks)]
    except (TypeError, ValueError) as error:
        raise ValueError(f"tasks must be [n, 2], of (weight, index): {error}") from None
    owners = owners_of([weight for weight, _ in pairs], count)
    dealt = sorted(zip(pairs, owners, strict=True), key=lambda each: each[0][1])
    buckets: list[Bucket] = [[] for _ in range(count)]
    for task, owner in dealt:
        buckets[owner].append(task)
    cuts = sum(one[1] != following[1] for one, following in pairwise(dealt))
    return buckets, [sum(weight for weight, _ in bucket) for bucket in buckets], cuts
