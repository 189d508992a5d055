"""FlashMask's attention over a group, whose mask has this rank's queries against all ranks' keys in turn."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

from tilesieve._common.dialect import Dialect, Tensor
from tilesieve._parallel.agreement import Call, LocalRows, agree_on_plan
from tilesieve._parallel.passes import Options, Passes
from tilesieve._parallel.peers import agree
from tilesieve.compat.flashmask._arguments import invalid_input_asserts
from tilesieve.compat.flashmask._frameworks import group_tools


def several_ranks(group: Any) -> Any:
    """`group`, or None if it has one rank."""
    if group is None:
        return None
    if not hasattr(group, "nranks") and not hasattr(group, "rank"):
        raise TypeError(f"group must be None or a process group, got {type(group).__name__}")
    return group if (group.nranks if hasattr(group, "nranks") else group.size()) > 1 else None


@contextmanager
def faults_reach(dialect: Dialect, group: Any, q: Tensor) -> Iterator[None]:
    """For checks ahead of the ranks' agreement, at which the others would wait for a rank that failed."""
    try:
        yield
    except Exception as error:
        if group is None:
            raise
        fault = error

        def report() -> NoReturn:
            raise fault

        device = q.device if isinstance(q, dialect.tensor_type) else dialect.device()
        agree(group_tools(dialect).peers(group, device), "attention", report)


def checking(dialect: Dialect, group: Any, q: Tensor) -> AbstractContextManager[None]:
    """FlashMask reports invalid input with AssertionError, but with ValueError over a group."""
    return invalid_input_asserts() if group is None else faults_reach(dialect, group, q)


def check_over_group(causal: bool, indices: Tensor | None, **unserved: object) -> None:
    if causal and indices is not None:
        raise ValueError("over a group, startend_row_indices must hold any causality, and causal be False")
    for name, value in unserved.items():
        if value is not None:
            raise NotImplementedError(f"{name} cannot be combined with a group of several ranks")


def forward_over(
    dialect: Dialect, group: Any, operands: tuple[Tensor, ...], mask: Any, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """From q, k, v and the sink to out and lse."""
    rows = mask and LocalRows(mask)
    return group_tools(dialect).attend_over(group, operands, rows, causal=causal, scale=scale, softcap=None)


def backward_over(
    dialect: Dialect,
    group: Any,
    operands: tuple[Tensor, ...],
    mask: Any,
    causal: bool,
    scale: float | None,
    results: tuple[Tensor, Tensor],
    d_out: Tensor,
    deterministic: bool,
) -> list[Tensor]:
    """The gradients of the four operands, with no forward pass to have kept any keys."""
    q, k, v, sink = operands
    tools = group_tools(dialect)
    framework, peers = tools.framework(q.device), tools.peers(group, q.device)
    call = Call(
        q, k, v, sink, mask and LocalRows(mask), causal, Options(scale, None, False), {"the pass": "backward"}
    )
    _, plan = agree_on_plan(framework, peers, lambda: call)
    told: Any = _Told(framework, deterministic)
    passes = Passes(told, peers, plan, call.options)
    first_round = passes._fetch(0, k, v)
    fetched = first_round.wait() if first_round else []
    return passes.backward(operands, [*results, *fetched], d_out, None, d_sink=sink is not None)


class _Told:
    """A `Framework` whose determinism is an argument, since the framework's flag is shared by all threads."""

    def __init__(self, framework: object, deterministic: bool) -> None:
        self._framework = framework
        self.is_deterministic = lambda: deterministic

    def __getattr__(self, name: str) -> Any:
        return getattr(self._framework, name)
