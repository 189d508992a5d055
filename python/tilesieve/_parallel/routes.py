"""Which blocks of keys travel to whom in which round. Every rank works out the same."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

# Shorter rounds would be bound by their launches.
FEWEST_ROUND_BLOCKS = 64


class Routes:
    """A rank fetches from its predecessors, the nearest first, about as much in a round as it holds itself.

    Args:
        needs: For each rank, a bit for every block of every rank in turn, set if it must fetch that.
        block_counts: How many blocks each rank holds.
    """

    def __init__(self, needs: Sequence[int], block_counts: Sequence[int]) -> None:
        self._needs = needs
        self._edges = list(pairwise(accumulate(block_counts, initial=0)))
        capacity = max(*block_counts, FEWEST_ROUND_BLOCKS)
        self._round_counts = [-(-need.bit_count() // capacity) for need in needs]
        self.rounds = max(self._round_counts)

    def between(self, sender: int, receiver: int) -> Iterator[tuple[int, int]]:
        """For each of the sender's blocks that travels, in order, yield its round and its number."""
        need = self._needs[receiver]
        begin, end = self._edges[sender]
        below = (need % (1 << self._edges[receiver][0])).bit_count()
        # Counting down from the receiver's own blocks, and on from the last rank's.
        place = (below - (need % (1 << begin)).bit_count() - 1) % max(total := need.bit_count(), 1)
        for block, bit in enumerate(reversed(f"{need % (1 << end) >> begin:b}")):
            if bit == "1":
                yield place * self._round_counts[receiver] // total, block
                place -= 1
