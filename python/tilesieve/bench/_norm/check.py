"""Every result and gradient of a case, from float64."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tilesieve.bench._measure import worst_row_error
from tilesieve.bench._norm.cases import Inputs
from tilesieve.bench._norm.operators import Operator
from tilesieve.bench._norm.passes import backward, forward, named

TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4}
_CHUNK_ELEMENTS = 2**24  # autograd keeps some twenty float64 tensors of this size
_NOT_BY_ROW = ("weight", "bias", "offsets")
_SUMS = ("d_weight", "d_bias")
_BY_ELEMENT = (*_SUMS, "d_scores")  # in a norm, a wrong element could hide among the rest


def _in_float64(inputs: Inputs, rows: slice) -> Inputs:
    operands = {}
    for name, whole in inputs.operands.items():
        part = whole.detach() if name in _NOT_BY_ROW else whole.detach()[rows]
        operands[name] = part.double().requires_grad_() if whole.requires_grad else part
    return Inputs(operands, tuple(tensor[rows].double() for tensor in inputs.d_results))


class Reference:
    """Works through the rows in chunks, and keeps what it finds in float32."""

    def __init__(self, operator: Operator, inputs: Inputs) -> None:
        rows, width = inputs.operands["x"].shape
        step = max(_CHUNK_ELEMENTS // width, 1)
        parts: dict[str, list[Tensor]] = {}
        for first in range(0, rows, step):
            chunk = _in_float64(inputs, slice(first, first + step))
            results = forward(operator.formula, chunk)
            for name, part in named(operator, results, backward(results, chunk)).items():
                parts.setdefault(name, []).append(part if name in _SUMS else part.float())
        self._expected = {
            name: torch.stack(each).sum(0) if name in _SUMS else torch.cat(each)
            for name, each in parts.items()
        }

    def errors(self, actual: Mapping[str, Tensor]) -> dict[str, float]:
        """Return the error of each tensor's worst row, or worst element."""
        errors = {}
        for name, expected in self._expected.items():
            last = 1 if name in _BY_ELEMENT else expected.shape[-1]
            errors[name] = worst_row_error(actual[name].reshape(-1, last), expected.reshape(-1, last))
        return errors
