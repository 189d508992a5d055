"""Brings the ranks of a group to one plan for a call of attention."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tilesieve._parallel.balanced import Balanced, digest
from tilesieve._parallel.framework import Array, Framework
from tilesieve._parallel.layout import BLOCK, Layout
from tilesieve._parallel.passes import Options
from tilesieve._parallel.peers import Peers, Terms, agree
from tilesieve._parallel.plan import Plan, Planner
from tilesieve._parallel.tiles import MaskParts, build


class LocalRows(NamedTuple):
    """A mask of this rank's queries alone, against the keys of all ranks in turn."""

    mask: Array


class Call(NamedTuple):
    q: Array
    k: Array
    v: Array
    sink: Array | None
    mask: Array | Balanced | LocalRows | None
    causal: bool
    options: Options
    others: Mapping[str, object]  # whatever else the ranks must agree on

    def base_mask(self) -> Array | None:
        return self.mask.mask if isinstance(self.mask, Balanced | LocalRows) else self.mask


class _Kept(NamedTuple):
    lengths: list[list[int]]
    digest: str  # tells plans apart that were made together
    plan: Plan


# The latest plan for each mask and place in a group.
_plans: WeakKeyDictionary[object, dict[object, _Kept]] = WeakKeyDictionary()
_plans_without_mask: dict[Framework, dict[object, _Kept]] = {}


def agree_on_plan(framework: Framework, peers: Peers, check: Callable[[], Call]) -> tuple[Call, Plan]:
    """`check` is the framework's own part of the checks, whose faults reach all ranks too."""
    checked = functools.cache(check)

    def terms() -> Terms:
        call = checked()
        same = _checked_terms(framework, call)
        kept = _shelf(framework, call).get(_place(peers, call))
        return Terms(
            same, [call.q.shape[1], call.k.shape[1], kept and kept.digest, call.options.shared_values]
        )

    *lengths, digests, shared = map(list, zip(*agree(peers, "attention", terms), strict=True))
    call = checked()
    shelf, place = _shelf(framework, call), _place(peers, call)
    kept = shelf.get(place)
    if kept is None or set(digests) != {kept.digest} or kept.lengths != lengths:
        kept = shelf[place] = _make_plan(framework, peers, call, lengths)
    return call._replace(options=call.options._replace(shared_values=all(shared))), kept.plan


def _shelf(framework: Framework, call: Call) -> dict[object, _Kept]:
    if (mask := call.base_mask()) is None:
        return _plans_without_mask.setdefault(framework, {})
    if mask._blocks is not None:
        return {}  # its flags may have changed
    return _plans.setdefault(call.mask if isinstance(call.mask, Balanced) else mask, {})


def _place(peers: Peers, call: Call) -> object:
    return peers.rank, peers.size, call.causal, isinstance(call.mask, LocalRows)


def _checked_terms(framework: Framework, call: Call) -> dict[str, object]:
    q, k, v, sink = call[:4]
    framework.library().attention_forward_workspace(*call.options.inputs(q, k, v, sink, None))
    mask = call.base_mask()
    if mask is not None:
        if call.causal:
            raise ValueError("causal is set beside a mask; ask for causality when building the mask instead")
        if mask.batch not in (1, q.shape[0]) or q.shape[2] % mask.heads != 0:
            raise ValueError(
                f"mask has batch size {mask.batch} and {mask.heads} heads, but q has shape {list(q.shape)}"
            )
    is_local = isinstance(call.mask, LocalRows)
    if is_local and mask is not None and mask.query_length != q.shape[1]:
        raise ValueError(f"mask was built for {mask.query_length} queries, but q has {q.shape[1]}")
    return {
        "the batch size": q.shape[0],
        "the heads and their sizes": [*q.shape[2:], *v.shape[2:]],
        "the dtype": str(q.dtype),
        "the mask's lengths": mask and ["local" if is_local else mask.query_length, mask.key_length],
        "whether the mask has blocks": mask and mask._blocks is not None,
        "the balanced mask": call.mask.digest if isinstance(call.mask, Balanced) else None,
        "causal": call.causal,
        "scale": repr(call.options.scale),
        "softcap": repr(call.options.softcap),
        "whether there is a sink": sink is not None,
        **call.others,
    }


def _make_plan(framework: Framework, peers: Peers, call: Call, lengths: list[list[int]]) -> _Kept:
    """Whatever this raises, it raises on every rank."""
    queries, keys = (Layout.in_order(each) for each in lengths)
    totals = [sum(each) for each in lengths]
    own_rows = queries.blocks(peers.rank)
    if call.mask is None:
        storage = build(framework, "mask_sliding_window", totals[1], totals[0], None, None, call.causal, 0)
        mask = MaskParts(storage, None, totals[0], totals[1])
    else:
        mask = MaskParts.of(call.base_mask())

    if isinstance(call.mask, Balanced):
        for each in lengths:
            call.mask.check_lengths(each)
        queries = keys = call.mask.layout
        own_rows = queries.blocks(peers.rank)
    elif isinstance(call.mask, LocalRows):
        queries, totals[0] = Layout.in_order([mask.query_length]), mask.query_length
        own_rows = queries.blocks(0)
    if totals != [mask.query_length, mask.key_length]:
        raise ValueError(
            f"mask was built for {mask.query_length} queries and {mask.key_length} keys, but the ranks hold "
            f"{lengths[0]} and {lengths[1]}"
        )
    spans = [span for layout in (queries, keys) for each in layout.spans for span in each]
    if mask.blocks is not None and any(begin % BLOCK and begin < end for begin, end in spans):
        raise ValueError(
            f"the ranks hold {lengths[0]} queries and {lengths[1]} keys, but under a block mask each rank's "
            f"must start at a multiple of {BLOCK}; a balanced mask sees to that"
        )

    planner = Planner(framework, mask, own_rows, keys, peers.rank)
    notes = peers.share(planner.need().to_bytes(planner.block_count // 8 + 1, "little"))
    needs = [int.from_bytes(note, "little") for note in notes]
    return _Kept(lengths, digest((lengths, notes)), planner.plan(needs))
