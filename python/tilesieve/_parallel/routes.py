"""Which blocks of keys travel to whom in which round. Every rank works out the same."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

# Shorter rounds would be bound by their launches.
FEWEST_ROUND_BLOCKS = 64
# Each round costs a pass over the queries, so those after the first, which is kept, are larger.
# The library's balancing counts on this factor, as kLaterRoundFactor.
LATER_ROUND_FACTOR = 4


def _round_ends(blocks: int, capacity: int) -> list[int]:
    if blocks <= capacity:
        return [blocks] if blocks else []
    first = min(capacity, blocks // 2)
    later = -(-(blocks - first) // (LATER_ROUND_FACTOR * capacity))
    return [first + (blocks - first) * number // later for number in range(later + 1)]


class Routes:
    """A rank fetches from its predecessors, the nearest first, and at first no more than a rank holds.

    Args:
        needs: For each rank, a bit for every block of every rank in turn, set if it must fetch that.
        block_counts: How many blocks each rank holds.
    """

    def __init__(self, needs: Sequence[int], block_counts: Sequence[int]) -> None:
        self._needs = needs
        self._edges = list(pairwise(accumulate(block_counts, initial=0)))
        capacity = max(*block_counts, FEWEST_ROUND_BLOCKS)
        self._round_ends = [_round_ends(need.bit_count(), capacity) for need in needs]
        self.rounds = max(map(len, self._round_ends))

    def between(self, sender: int, receiver: int) -> Iterator[tuple[int, int]]:
        """For each of the sender's blocks that travels, in order, yield its round and its number."""
        need = self._needs[receiver]
        begin, end = self._edges[sender]
        below = (need % (1 << self._edges[receiver][0])).bit_count()
        # Counting down from the receiver's own blocks, and on from the last rank's.
        place = (below - (need % (1 << begin)).bit_count() - 1) % max(need.bit_count(), 1)
        for block, bit in enumerate(reversed(f"{need % (1 << end) >> begin:b}")):
            if bit == "1":
                yield bisect_right(self._round_ends[receiver], place), block
                place -= 1
