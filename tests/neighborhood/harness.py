"""Random neighborhood problems, compared with masked attention's reference over all their keys."""

import math

import torch

import tilesieve
from attention import reference
from attention.harness import Data


class GridData(Data):
    """Its tensors and results have the grid flattened; the operator gets views of them."""

    def __init__(self, device, grid, *, size=32, **shape):
        super().__init__(device, grid.tokens, size=size, **shape)
        self.grid = grid
        self.bias = self.key_mask = self.extra_k = self.extra_v = self.extra_mask = None

    def with_bias(self, dtype=None):
        dtype = dtype or torch.promote_types(self.dtype, torch.float32)
        self.bias = self.randn(self.q.shape[2], *self.grid.bias_shape, dtype=dtype)
        return self

    def with_key_mask(self, present=0.7):
        self.key_mask = self.flags(self.grid.tokens, present)
        return self

    def with_extra_keys(self, count, *, masked=False):
        self.extra_k, self.extra_v = (self.randn(len(x), count, *x.shape[2:]) for x in (self.k, self.v))
        self.extra_mask = self.flags(count, 0.6) if masked else None
        return self

    def flags(self, count, share):
        return (torch.rand(len(self.q), count, generator=self.generator) < share).to(self.device)

    def on_grid(self, x):
        return None if x is None else x.unflatten(1, self.grid.shape)

    def attention(self, operator=None, **options):
        """A function for `differentiate`. Missing keys hold NaN by the time the operator sees them."""

        def function(q, k, v, _sink, bias, extra_k, extra_v):
            out, lse = (operator or tilesieve.neighborhood_attention)(
                *map(self.on_grid, (q, _poisoned(k, self.key_mask), _poisoned(v, self.key_mask))),
                **self.grid.options,
                bias=bias,
                key_mask=self.on_grid(self.key_mask),
                extra_k=_poisoned(extra_k, self.extra_mask),
                extra_v=_poisoned(extra_v, self.extra_mask),
                extra_mask=self.extra_mask,
                return_lse=True,
                **options,
            )
            assert out.shape[1:-2] == lse.shape[2:] == self.grid.shape
            return out.flatten(1, -3), lse.flatten(2)

        return function

    def differentiate(self, function):
        names = "d_out", "d_lse", "bias", "extra_k", "extra_v"
        return reference.differentiate(
            function, self.q, self.k, self.v, **{n: getattr(self, n) for n in names}
        )

    def run(self, **options):
        return self.guarded(self.attention(**options))

    def compare(self, results, **options):
        results, k, v = dict(results), self.k, self.v
        entries = self.grid.entries().to(self.device)
        in_window, present = entries >= 0, _present(k, self.key_mask)
        if self.extra_k is not None:
            k, v = torch.cat([k, self.extra_k], 1), torch.cat([v, self.extra_v], 1)
            extra = 0, self.extra_k.shape[1]
            entries = torch.nn.functional.pad(entries, extra, value=-1)
            in_window = torch.nn.functional.pad(in_window, extra, value=True)
            present = torch.cat([present, _present(self.extra_k, self.extra_mask)], 1)
            for name in {"k", "v"} if "d_k" in results else ():
                results[f"d_{name}"] = torch.cat([results[f"d_{name}"], results.pop(f"d_extra_{name}")], 1)
        if self.bias is not None:
            options |= {"bias": self.bias.flatten(1), "entries": entries}
        visible = in_window & present[:, None, None]
        reference.check(results, self.q, k, v, visible, d_out=self.d_out, d_lse=self.d_lse, **options)
        for name in results.keys() & {"d_k", "d_v"}:
            assert not results[name][~present].any(), f"{name} of a missing key is not 0"

    def check(self, **options):
        results = self.run(**options)
        self.compare(results, **options)
        return results


def _present(keys, mask):
    return torch.ones(keys.shape[:2], dtype=torch.bool, device=keys.device) if mask is None else mask


def _poisoned(x, mask):
    """By a sum, which unlike masked_fill hands the missing keys' gradients back untouched."""
    return x if mask is None else x + torch.where(mask, 0, math.nan).to(x.dtype)[..., None, None]
