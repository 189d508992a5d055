"""What the decoding tests share: a random cache with NaN wherever nothing is in use, and its check."""

import math

import torch

import tilesieve
from attention import reference
from attention.harness import Data, poisoned_allocations, same

STALE_PAGES = (-1, 2**31 - 1, 0)  # page 0 holds only NaN


class Cache(Data):
    """`k` and `v` stay clean and unpaged, for the reference. `stored` gives what the operator gets."""

    def __init__(self, device, lengths, queries=1, *, capacity=None, page_size=None, **shape):
        capacity = max(lengths) if capacity is None else capacity
        if page_size is not None:
            capacity = math.ceil(capacity / page_size) * page_size
        super().__init__(device, queries, capacity, batch=len(lengths), **{"heads": 8, "kv_heads": 2} | shape)
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.page_size = page_size
        self.shared = False

    def sharing_kv(self):
        self.v, self.shared = self.k[..., : self.v.shape[3]], True
        return self

    def visible(self, mask=None, causal=False, window=None):
        """[batch, mask heads, queries, capacity]."""
        queries, capacity = self.q.shape[1], self.k.shape[1]
        lengths = self.lengths.long().view(-1, 1, 1, 1)
        keys = torch.arange(capacity, device=self.device)
        ahead = keys - (torch.arange(queries, device=self.device)[:, None] + lengths - queries)
        left, right = (side or math.inf for side in (window if isinstance(window, tuple) else 2 * [window]))
        visible = (keys < lengths) & (-ahead < left) & (ahead < (1 if causal else right))
        return visible if mask is None else visible & mask.to_dense()

    def stored(self, within_reach, seen):
        """(k, v, page table). Keys that are not seen hold NaN, and pages out of reach have stale numbers."""
        k, v = (x.masked_fill(~seen[..., None, None], math.nan) for x in (self.k, self.v))
        table = None
        if self.page_size is not None:
            in_use = within_reach.unflatten(1, (-1, self.page_size)).any(2)
            order = torch.randperm(in_use.numel(), generator=self.generator).to(self.device)
            k, v = (x.view(-1, self.page_size, *x.shape[2:])[order] for x in (k, v))
            k, v = (torch.cat([torch.full_like(x[:1], math.nan), x]) for x in (k, v))
            table = 1 + order.argsort().view_as(in_use)
            stale = torch.tensor(STALE_PAGES, device=self.device)[table % len(STALE_PAGES)]
            table = table.where(in_use, stale).int()
        return k, k[..., : v.shape[3]] if self.shared else v, table

    def arguments(self, mask=None, *, causal=False, window=None, **options):
        within_reach, seen = (self.visible(each, causal, window).any(2).any(1) for each in (None, mask))
        k, v, table = self.stored(within_reach, seen)
        return {
            "q": self.q,
            "k": k,
            "v": v,
            "mask": mask,
            "lengths": self.lengths,
            "page_table": table,
            "sink": self.sink,
            "causal": causal,
            "window": window,
            **options,
        }

    def compare(self, results, mask=None, *, causal=False, window=None, **options):
        out, lse = results
        assert (out.dtype, lse.dtype) == (self.dtype, torch.promote_types(self.dtype, torch.float32))
        visible = self.visible(mask, causal, window)
        reference.check({"out": out, "lse": lse}, self.q, self.k, self.v, visible, sink=self.sink, **options)

    def check(self, mask=None, **options):
        results = guarded_decode(self.arguments(mask, **options))
        self.compare(results, mask, **options)
        return results


def guarded_decode(arguments):
    """(out, lse), computed into poisoned memory. Asserts that nothing else was written."""
    inputs = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in inputs]
    with poisoned_allocations():
        results = tilesieve.decode_attention(**arguments, return_lse=True)
    assert all(map(same, inputs, before)), "an input was overwritten"
    return results


def decoding_launches(run):
    """How many times `run()` launches the decoding kernel."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        run()
        torch.cuda.synchronize()
    return sum("sm80_attend" in event.name for event in profile.events())
