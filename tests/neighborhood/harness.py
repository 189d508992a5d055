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
    if mask is None:
        return x
    return x + x.new_zeros(mask.shape).masked_fill(~mask, math.nan)[..., None, None]


class JointData(Data):
    """One sequence, as a diffusion transformer has it: the grid's tokens, and then the text."""

    def __init__(self, device, grid, text, lengths, **shape):
        super().__init__(device, grid.tokens + text, **shape)
        self.grid, self.text, self.present = grid, text, None
        if lengths is not None:
            ends = grid.tokens + torch.tensor(lengths, device=device)
            self.present = torch.arange(grid.tokens + text, device=device) < ends[:, None]

    def attention(self, operator=None, **options):
        """A function for `differentiate`. It has no lse to give."""

        def function(q, k, v, _sink):
            tokens, packed = self.grid.tokens, (q, _poisoned(k, self.present), _poisoned(v, self.present))
            out, text_out = (operator or tilesieve.joint_attention)(
                *(x[:, :tokens].unflatten(1, self.grid.shape) for x in packed),
                *(x[:, tokens:] for x in packed),
                **self.grid.options,
                text_mask=None if self.present is None else self.present[:, tokens:],
                **options,
            )
            return torch.cat([out.flatten(1, -3), text_out], 1), q.new_zeros(())

        return function

    def compare(self, results, **options):
        in_window = (self.grid.entries() >= 0).to(self.device)
        visible = torch.nn.functional.pad(in_window, (0, self.text, 0, self.text), value=True)
        visible = visible & _present(self.k, self.present)[:, None, None]
        exact = reference.evaluate(
            self.q, self.k, self.v, visible, d_out=self.d_out, dtype=torch.float64, **options
        )
        assert_rows_close({name: x for name, x in results.items() if name != "lse"}, exact)


def assert_rows_close(results, exact):
    """For merged results, which are rounded more often than `reference.check` allows for."""
    tolerance = max(3 * torch.finfo(results["out"].dtype).eps, 1e-5)
    for name, result in results.items():
        sizes = exact[name].norm(dim=-1)
        wrong = ~((result - exact[name]).norm(dim=-1) <= tolerance * sizes.clamp_min(sizes.mean()))
        assert not wrong.any(), f"{name} is wrong in rows {wrong.nonzero()[:8].tolist()}"
