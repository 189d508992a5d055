"""The public norms, called on a harness's data."""

import torch

import tilesieve as ts
from norm.harness import Data

NORMS = {
    "rms": (ts.rms_norm, ("x", "weight")),
    "add": (ts.add_rms_norm, ("x", "residual", "weight")),
    "poly": (ts.poly_norm, ("x", "weight", "bias")),
    "gated": (ts.gated_poly_norm, ("x", "mul", "weight", "bias")),
    "grouped": (ts.grouped_poly_norm, ("x", "mul", "weight", "bias", "scores", "offsets")),
}
SINGLE = torch.float32, torch.float32


class Call(Data):
    """By default its dtypes are those whose kernels the library's own tests compile."""

    def __init__(self, device, operator, *shape, **options):
        super().__init__(device, operator, *shape, **options)
        function, self.names = NORMS[operator]
        self.avoid_the_clamps_edge()
        names, options = self.names, {"eps": self.eps}
        if operator == "grouped":
            options |= {"first_expert": self.first_expert, "clamp": self.clamp}

        def norm(*tensors):
            return function(**dict(zip(names, tensors, strict=True)), **options)

        self.norm = norm

    def tensors(self):
        return [getattr(self, name) for name in self.names]

    def leaves(self):
        return [x.detach().requires_grad_(x.is_floating_point()) for x in self.tensors()]

    def named(self, results):
        return (
            dict(zip(("out", "sum"), results, strict=True))
            if isinstance(results, tuple)
            else {"out": results}
        )

    def differentiate(self, norm=None):
        """The results and every gradient, under the reference's names."""
        leaves = self.leaves()
        results = self.named((norm or self.norm)(*leaves))
        torch.autograd.backward(list(results.values()), [getattr(self, f"d_{name}") for name in results])
        gradients = {
            f"d_{name}": x.grad for name, x in zip(self.names, leaves, strict=True) if x.requires_grad
        }
        if "d_residual" in gradients:
            torch.testing.assert_close(gradients.pop("d_residual"), gradients["d_x"], rtol=0, atol=0)
        return {name: x.detach() for name, x in results.items()} | gradients
