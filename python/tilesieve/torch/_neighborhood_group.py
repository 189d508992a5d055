"""Neighborhood attention over a process group: ranks trade slabs of the grid for heads, and back."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tilesieve._parallel.peers import Terms, agree
from tilesieve.torch._head_exchange import Slabs
from tilesieve.torch._library import library_for
from tilesieve.torch._neighborhood_operator import attend, native_inputs
from tilesieve.torch._operands import Descale
from tilesieve.torch._peers import TorchPeers

_CALL = "neighborhood_attention"
_SLABS = "q", "k", "v", "key_mask"
_OPTIONS = "window", "stride", "dilation", "causal", "scale"


class _Tensors(NamedTuple):
    """The operator's first inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    extra_k: Tensor | None
    extra_v: Tensor | None
    key_mask: Tensor | None
    extra_mask: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_over(
    group: ProcessGroup, inputs: Sequence[Any], descale: Descale | None, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """`inputs` are the operator's, with this rank's slabs."""
    given, options = _Tensors(*inputs[: len(_Tensors._fields)]), inputs[len(_Tensors._fields) :]
    peers = TorchPeers(group, given.q.device)
    slabs = Slabs(peers, agree(peers, _CALL, lambda: _terms(given, options, descale, return_lse)))
    _check_whole_call(given, options, sum(slabs.thicknesses))

    heads = given.q.shape[-2]
    per_kv_head = heads // given.k.shape[-2]
    bounds = [heads * rank // peers.size for rank in range(peers.size + 1)]
    shares = list(itertools.starmap(range, itertools.pairwise(bounds)))
    own = _own_heads(slabs, given, shares, per_kv_head)
    out, lse = _attend(own, options, shares[peers.rank], per_kv_head)

    if not return_lse:
        return slabs.to_slabs([out], [shares])[0]
    out, lse = slabs.to_slabs([out, lse.movedim(1, -1)[..., None]], [shares, shares])
    return out, lse.squeeze(-1).movedim(-1, 1).contiguous()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def refuse(group: ProcessGroup, x: object, fault: Exception) -> None:
    """Takes the place of `attend_over` on a rank whose arguments are wrong. `x` should be on its device."""

    def check() -> NoReturn:
        raise fault

    agree(TorchPeers(group, x.device if isinstance(x, Tensor) else torch.device("cpu")), _CALL, check)


def _terms(given: _Tensors, options: Sequence[Any], descale: Descale | None, return_lse: bool) -> Terms:
    """All that the library checks, so that it then refuses the call on every rank or on none."""
    device = given.q.device
    tensors = {name: x for name, x in given._asdict().items() if x is not None}
    same: dict[str, object] = {"the tensors given": " ".join(tensors), "the device": device.type}
    for name, x in tensors.items():
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but must be on q's device, {device}")
        sizes = ("slab" if axis == 1 and name in _SLABS else str(size) for axis, size in enumerate(x.shape))
        same[name] = f"{str(x.dtype).removeprefix('torch.')} [{', '.join(sizes)}]"
    learning = [name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()]
    *windows, scale = options
    same |= zip(_OPTIONS, (*windows, _number(scale)), strict=True)
    same["descale"] = [None if isinstance(factor, Tensor) else _number(factor) for factor in descale or ()]
    same |= {"return_lse": bool(return_lse), "what needs a gradient": " ".join(learning) or "nothing"}
    return Terms(same, given.q.shape[1])


def _number(value: float | None) -> str | None:
    """As text, in which NaN equals itself."""
    return None if value is None else str(float(value))


def _check_whole_call(given: _Tensors, options: Sequence[Any], length: int) -> None:
    """Asking for the workspace runs the library's checks, and reads no tensor."""
    slabs = {name: x for name in _SLABS if (x := getattr(given, name)) is not None}
    wholes = {name: x.new_empty(1).expand(len(x), length, *x.shape[2:]) for name, x in slabs.items()}
    library_for(given.q).neighborhood_forward_workspace(*native_inputs(*given._replace(**wholes), *options))


def _kv_heads(heads: range, per_kv_head: int) -> range:
    return range(heads.start // per_kv_head, heads[-1] // per_kv_head + 1) if heads else range(0)


def _own_heads(slabs: Slabs, given: _Tensors, shares: Sequence[range], per_kv_head: int) -> _Tensors:
    """With this rank's heads of the whole grid in place of its slabs."""
    kv_shares = [_kv_heads(heads, per_kv_head) for heads in shares]
    sent = [] if given.key_mask is None else [given.key_mask[..., None, None]]
    mask_shares = [[range(1)] * len(shares)] * len(sent)
    q, k, v, *received = slabs.to_heads([*given[:3], *sent], [shares, kv_shares, kv_shares, *mask_shares])
    return given._replace(q=q, k=k, v=v, key_mask=received[0][..., 0, 0].contiguous() if received else None)


def _attend(own: _Tensors, options: Sequence[Any], heads: range, per_kv_head: int) -> tuple[Tensor, Tensor]:
    if not heads:
        return _attend_with_no_heads(own, options)
    q_runs = _runs(heads, per_kv_head)
    kv_runs = [_kv_heads(run, per_kv_head) for run in q_runs]
    operands = _split(own.q, q_runs), _split(own.k, kv_runs), _split(own.v, kv_runs)
    results = [
        attend(*_with_heads(own._replace(q=q, k=k, v=v), run, kv_run), *options)
        for q, k, v, run, kv_run in zip(*operands, q_runs, kv_runs, strict=True)
    ]
    outs, lses = zip(*results, strict=True)
    return (outs[0], lses[0]) if len(results) == 1 else (torch.cat(outs, -2), torch.cat(lses, 1))


def _runs(heads: range, per_kv_head: int) -> list[range]:
    """A call gives its KV heads equally many query heads, but a rank's first and last may have fewer."""
    by_kv_head = (list(each) for _, each in itertools.groupby(heads, lambda head: head // per_kv_head))
    runs = (list(each) for _, each in itertools.groupby(by_kv_head, len))
    return [range(run[0][0], run[-1][-1] + 1) for run in runs]


def _split(x: Tensor, runs: Sequence[range]) -> Sequence[Tensor]:
    """Splitting into one would still copy the gradient."""
    return [x] if len(runs) == 1 else torch.split(x, [len(run) for run in runs], -2)


def _with_heads(own: _Tensors, heads: range, kv_heads: range) -> _Tensors:
    """Cuts the tensors that every rank has whole. Their gradients are then zero in the other heads."""

    def cut(x: Tensor | None, axis: int, part: range) -> Tensor | None:
        return x if x is None or x.ndim == 0 or x.shape[axis] == 1 else x.narrow(axis, part.start, len(part))

    return own._replace(
        bias=cut(own.bias, 0, heads),
        extra_k=cut(own.extra_k, 2, kv_heads),
        extra_v=cut(own.extra_v, 2, kv_heads),
        q_descale=cut(own.q_descale, -1, heads),
        k_descale=cut(own.k_descale, -1, kv_heads),
        v_descale=cut(own.v_descale, -1, kv_heads),
    )


def _attend_with_no_heads(own: _Tensors, options: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """As one head of an empty batch, so that the backward pass takes this rank the same way as the others."""
    batch, *grid = own.q.shape[:-2]
    q, k, v = (x.reshape(0, *grid, 1, x.shape[-1]) for x in own[:3])
    bias, *extras = _with_heads(own, range(1), range(1))[3:6]
    extra_k, extra_v = (None if x is None else x[:0] for x in extras)
    out, lse = attend(*_Tensors(q, k, v, bias, extra_k, extra_v, None, None, None, None, None), *options)
    return out.reshape(batch, *grid, 0, out.shape[-1]), lse.reshape(batch, 0, *grid)
