"""Calls in a CUDA graph, so that none of the host's time is in theirs."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

import torch
from torch import Tensor

from tilesieve.bench._results import Timing
from tilesieve.bench._timing import per_call

Given = TypeVar("Given")
Out = TypeVar("Out", bound=Tensor | tuple[Tensor, ...])


def _tensors(out: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (out,) if isinstance(out, Tensor) else out


def _capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Stay on the current stream if it can be captured: autograd's nodes return to the one that made them."""
    graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
    side = None if stream == torch.cuda.default_stream() else stream
    try:
        # In the stricter modes, the garbage collector could spoil this graph by freeing an old one.
        with torch.cuda.graph(graph, pool, side, capture_error_mode="relaxed"):
            work()
    except Exception:
        # A spoilt capture leaves its stream current, and the allocator unable to give memory back.
        torch.cuda.set_stream(stream)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        raise
    return graph


class Replay(Generic[Given, Out]):
    """`function` on each of `operands` in turn: as one graph on a GPU, and as plain calls on the CPU.

    With `keep_all`, every call's results stay in `outs`, so no two calls write to the same memory.
    """

    def __init__(
        self, function: Callable[[Given], Out], operands: Sequence[Given], *, keep_all: bool = False
    ) -> None:
        self._function, self._operands = function, operands  # a graph does not keep its inputs alive
        self._graph = None
        self.outs = deque([function(operands[0])], len(operands) if keep_all else 1)  # loads the kernels
        if _tensors(self.out)[0].is_cuda:
            self.outs.clear()
            self._graph = _capture(self._call_each)
            for tensor in _tensors(self.out):
                tensor.data.fill_(torch.nan)  # a kernel that escaped the capture must not pass a check
            self.run()
        elif len(self.outs) != self.outs.maxlen:
            self.run()

    @property
    def out(self) -> Out:
        return self.outs[-1]

    def _call_each(self) -> None:
        self.outs.extend(map(self._function, self._operands))

    def run(self) -> None:
        if self._graph is None:
            self._call_each()
        else:
            self._graph.replay()

    def per_call(self, timing: Timing) -> Timing:
        """Share the time of `run` among its calls."""
        return per_call(timing, len(self._operands))
