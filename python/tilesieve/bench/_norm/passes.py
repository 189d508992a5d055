"""A contender's forward and backward pass, ready to be replayed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from tilesieve.bench._norm.cases import Inputs
from tilesieve.bench._norm.operators import Function, Operator
from tilesieve.bench._replay import Replay

Tensors = tuple[Tensor, ...]


def forward(function: Function, inputs: Inputs) -> Tensors:
    results = function(inputs.operands)
    return (results,) if isinstance(results, Tensor) else results


def backward(results: Tensors, inputs: Inputs) -> Tensors:
    """Return every gradient, in the operands' order."""
    leaves = [tensor for tensor in inputs.operands.values() if tensor.requires_grad]
    return torch.autograd.grad(results, leaves, inputs.d_results, retain_graph=True)


def named(operator: Operator, results: Tensors, gradients: Tensors) -> dict[str, Tensor]:
    names = [*operator.results, *(f"d_{name}" for name in operator.operands)]
    return {name: tensor.detach() for name, tensor in zip(names, (*results, *gradients), strict=True)}


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def on_capture_stream(device: str) -> Iterator[None]:
    """Hold all of a case's work to one stream that can be captured.

    A backward node runs on the stream of its forward call, and a leaf's node on that of its first use.
    One on the default stream would spoil the capture of a backward pass.
    """
    with torch.cuda.stream(_side_stream() if device == "cuda" else None):
        yield


class Passes:
    """One call on each set of inputs. The backward graph reads what the forward graph saves."""

    def __init__(self, function: Function, sets: Sequence[Inputs]) -> None:
        self.forward = Replay(lambda inputs: forward(function, inputs), sets, keep_all=True)
        pairs = list(zip(self.forward.outs, sets, strict=True))
        self.backward = Replay(lambda pair: backward(*pair), pairs, keep_all=True)
