"""One rank's part in attention over a group: what it sends, and the masks of what it computes."""

from collections.abc import Sequence
from typing import NamedTuple

from tilesieve._parallel.framework import Array, Framework
from tilesieve._parallel.layout import BLOCK, Layout, Span, token_count
from tilesieve._parallel.routes import Routes
from tilesieve._parallel.tiles import MaskParts, count_tiles, select

# Beyond this share of the queries, picking them out costs more than passing over the rest.
_MOST_PICKED = 0.75


class Stage(NamedTuple):
    """Attention to the local keys, or to those fetched in one round."""

    mask: MaskParts
    most_queries_per_key: int
    rows: Array | None = None  # the queries that see them, or None for all
    places: Array | None = None  # of each block of queries among `rows`


class Round(NamedTuple):
    sent_counts: list[int]  # of tokens, for each rank
    received_counts: list[int]
    sent: Array  # the tokens
    places: Array  # of each block of keys among `sent`
    stage: Stage | None  # if anything is received


class Plan(NamedTuple):
    local: Stage
    rounds: list[Round]


def _stage(mask: MaskParts, tiles_of_keys: list[int]) -> Stage:
    planes = max(mask.storage.shape[0] * mask.storage.shape[1], 1)
    return Stage(mask, min(max(tiles_of_keys, default=0) * BLOCK // planes, mask.query_length))


class Planner:
    """Works in two steps, between which the ranks share their needs."""

    def __init__(
        self, framework: Framework, mask: MaskParts, queries: list[Span], keys: Layout, rank: int
    ) -> None:
        """`queries` are this rank's blocks of the mask's rows."""
        self._framework, self._mask, self._queries, self._rank = framework, mask, queries, rank
        self._keys = [keys.blocks(each) for each in range(len(keys.spans))]
        self._in_block = framework.integers(range(BLOCK))
        self.block_count = sum(map(len, self._keys))

    def need(self) -> int:
        """This rank's entry for `Routes`."""
        owners = [owner for owner, blocks in enumerate(self._keys) for _ in blocks]
        everything = self._select(self._queries, [block for blocks in self._keys for block in blocks])
        ((_, counts),) = count_tiles(self._framework, [everything])
        bits = ["01"[count > 0 and owner != self._rank] for count, owner in zip(counts, owners, strict=True)]
        return int("0" + "".join(reversed(bits)), 2)

    def plan(self, needs: Sequence[int]) -> Plan:
        routes = Routes(needs, [len(blocks) for blocks in self._keys])
        peers = range(len(needs))
        sent: list[list[list[int]]] = [[[] for _ in peers] for _ in range(routes.rounds)]
        received: list[list[list[Span]]] = [[[] for _ in peers] for _ in range(routes.rounds)]
        for peer in peers:
            for number, block in routes.between(self._rank, peer):
                sent[number][peer].append(block)
            for number, block in routes.between(peer, self._rank):
                received[number][peer].append(self._keys[peer][block])

        own_keys = self._keys[self._rank]
        local, stages = self._stages(
            own_keys, [[block for blocks in each for block in blocks] for each in received]
        )
        rounds = []
        for outgoing, incoming, stage in zip(sent, received, stages, strict=True):
            blocks = [block for each in outgoing for block in each]
            sent_counts = [len(each) * BLOCK for each in outgoing]
            received_counts = [len(each) * BLOCK for each in incoming]
            rounds.append(Round(sent_counts, received_counts, *self._picks(blocks, own_keys), stage))
        return Plan(local, rounds)

    def _select(self, queries: Sequence[Span], keys: Sequence[Span]) -> MaskParts:
        return select(self._framework, self._mask, queries, keys, padded=True)

    def _stages(self, own_keys: list[Span], fetched: list[list[Span]]) -> tuple[Stage, list[Stage | None]]:
        local = select(self._framework, self._mask, self._queries, own_keys, padded=False)
        masks = [self._select(self._queries, keys) for keys in fetched if keys]
        (_, local_counts), *counts = count_tiles(self._framework, [local, *masks])
        stages: list[Stage | None] = []
        for keys, mask, (of_queries, of_keys) in zip(fetched, masks, counts, strict=False):
            stage = _stage(mask, of_keys)
            seeing = [block for block, count in enumerate(of_queries) if count > 0]
            if len(seeing) <= _MOST_PICKED * len(of_queries):
                picked = self._select([self._queries[block] for block in seeing], keys)
                rows, places = self._picks(seeing, self._queries)
                stage = stage._replace(mask=picked, rows=rows[: picked.query_length], places=places)
            stages.append(stage)
        return _stage(local, local_counts), stages + [None] * (len(fetched) - len(stages))

    def _picks(self, picked: list[int], blocks: list[Span]) -> tuple[Array, Array]:
        """Return the picked blocks' tokens, and each block's places among them. The last token pads."""
        tokens = self._framework.integers(picked)[:, None] * BLOCK + self._in_block
        places: list[list[int]] = [[] for _ in blocks]
        for place, block in enumerate(picked):
            places[block].append(place)
        width = max([1, *map(len, places)])
        table = self._framework.integers(
            [place for row in places for place in row + [-1] * (width - len(row))]
        )
        last = token_count(blocks) - 1
        return tokens.reshape([len(picked) * BLOCK]).clip(max=last), table.reshape([len(blocks), width])
