"""Moves chunks of activations to the ranks that were dealt them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilesieve._common.dialect import Tensor
from tilesieve._parallel.balanced import digest
from tilesieve._parallel.framework import Framework
from tilesieve._parallel.peers import Peers, Terms, agree
from tilesieve.compat.flashmask._frameworks import dialect_of, group_tools
from tilesieve.compat.flashmask.cp_balance._assignment import Bucket

Places = Mapping[int, Sequence[int]]  # for each rank, some of this rank's chunks


def get_send_dict(buckets: Sequence[Bucket], cp_size: int, rank: int) -> dict[int, list[int]]:
    """For each rank, the chunks that it gets from this one. Ranks start with equal, consecutive parts."""
    sizes = [len(bucket) for bucket in buckets]
    if len(sizes) != cp_size or len(set(sizes)) != 1 or not 0 <= rank < cp_size:
        raise ValueError(
            f"buckets must be cp_size={cp_size} lists of equally many chunks, one of them rank {rank}'s; "
            f"got lengths {sizes}"
        )
    held = sizes[0]
    return {
        target: [int(chunk) % held for _, chunk in bucket if chunk // held == rank]
        for target, bucket in enumerate(buckets)
    }


def get_recv_dict(bucket: Bucket, cp_size: int) -> dict[int, list[int]]:
    """For each rank, where in this rank's `bucket` the chunks from it go."""
    places: dict[int, list[int]] = {source: [] for source in range(cp_size)}
    for place, (_, chunk) in enumerate(bucket):
        if not 0 <= chunk < cp_size * len(bucket):
            raise ValueError(
                f"bucket holds chunk {chunk}, but {cp_size} such buckets have {cp_size * len(bucket)}"
            )
        places[int(chunk) // len(bucket)].append(place)
    return places


def balance_alltoall(
    input_tensor: Tensor, cp_size: int, cp_group: Any, chunk_size: int, send_dict: Places, recv_dict: Places
) -> Tensor:
    """Exchange the chunks of [batch, tokens, ...]. It is differentiable, and swapping the maps undoes it."""
    tools = group_tools(dialect_of("input_tensor", input_tensor))
    peers = tools.peers(tools.world() if cp_group is None else cp_group, input_tensor.device)

    def move() -> _ChunkMove:
        leaving, arriving = (
            [list(each.get(rank, ())) for rank in range(cp_size)] for each in (send_dict, recv_dict)
        )
        return _ChunkMove(chunk_size, leaving, arriving)

    def check() -> Terms:
        if cp_size != peers.size:
            raise ValueError(f"cp_size is {cp_size}, but cp_group has {peers.size} ranks")
        return move().terms(input_tensor)

    sent_counts, expected = zip(*agree(peers, "balance_alltoall", check), strict=True)
    for rank, counts in enumerate(zip(*sent_counts, strict=True)):
        if digest(list(counts)) != expected[rank]:
            raise ValueError(
                f"the ranks send {list(counts)} chunks to rank {rank}, but its recv_dict differs"
            )
    return tools.moved(input_tensor, move(), peers, 1)


class _ChunkMove(NamedTuple):
    """Like `Move`, but between any orders of chunks."""

    size: int
    leaving: list[list[int]]
    arriving: list[list[int]]

    def terms(self, x: Tensor) -> Terms:
        shape = list(x.shape)
        if len(shape) < 2 or self.size < 1 or shape[1] % self.size:
            raise ValueError(
                f"input_tensor must be [batch, whole chunks of {self.size} tokens, ...], got {shape}"
            )
        count = shape.pop(1) // self.size
        for name, places in ("send_dict", self.leaving), ("recv_dict", self.arriving):
            if sorted(_joined(places)) != list(range(count)):
                raise ValueError(f"{name} must name each of input_tensor's {count} chunks once, got {places}")
        same = {"chunk_size": self.size, "the shape of a token": shape, "the dtype": str(x.dtype)}
        return Terms(
            same, [[len(each) for each in self.leaving], digest([len(each) for each in self.arriving])]
        )

    def reversed(self) -> "_ChunkMove":
        return _ChunkMove(self.size, self.arriving, self.leaving)

    def __call__(self, framework: Framework, peers: Peers, x: Tensor, axis: int) -> Tensor:
        def picked(tokens_first: Tensor, chunks: list[int]) -> list[Tensor]:
            return [
                tokens_first[:0],
                *(tokens_first[each * self.size : (each + 1) * self.size] for each in chunks),
            ]

        sent = framework.concat(picked(framework.swapped(x, axis), _joined(self.leaving)), 0).contiguous()
        received = framework.empty(sent.shape, x.dtype)
        rows = [[len(each) * self.size for each in places] for places in (self.arriving, self.leaving)]
        peers.start_exchange(received, sent, rows[0], rows[1]).wait()
        places = _joined(self.arriving)
        pieces = picked(received, sorted(range(len(places)), key=places.__getitem__))
        return framework.concat([framework.swapped(piece, axis) for piece in pieces], axis)


def _joined(lists: list[list[int]]) -> list[int]:
    return [each for inner in lists for each in inner]
