"""Finds the framework of a tensor, and imports no other."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tilesieve._common.dialect import Dialect, Tensor, type_name
from tilesieve._parallel.framework import Framework
from tilesieve._parallel.peers import Peers


def _is_tensor_of(framework: str, value: object) -> bool:
    # A framework that nobody has imported cannot have made the value.
    module = sys.modules.get(framework)
    return module is not None and isinstance(value, module.Tensor)


def dialect_of(name: str, value: object) -> Dialect:
    if _is_tensor_of("torch", value):
        from tilesieve.torch._dialect import TORCH

        return TORCH
    if _is_tensor_of("paddle", value):
        from tilesieve.paddle._dialect import PADDLE

        return PADDLE
    raise TypeError(f"{name} must be a torch.Tensor or a paddle.Tensor, got {type_name(value)}")


def front_end(dialect: Dialect) -> Any:
    """The module with `attention` and `masks` for this framework."""
    if dialect.name == "torch":
        import tilesieve.masks

        return tilesieve
    import tilesieve.paddle

    return tilesieve.paddle


class GroupTools(NamedTuple):
    framework: Callable[[Any], Framework]  # of a device
    peers: Callable[[Any, Any], Peers]  # of a group and a device
    world: Callable[[], Any]
    attend_over: Callable[..., tuple[Tensor, Tensor]]
    moved: Callable[[Tensor, Any, Any, int], Tensor]  # applies a move along an axis, differentiably


def group_tools(dialect: Dialect) -> GroupTools:
    distributed = dialect.module.distributed
    if dialect.name == "torch":
        from tilesieve.torch import _balanced, _framework, _group_attention, _peers

        return GroupTools(
            _framework.TorchFramework,
            _peers.TorchPeers,
            lambda: distributed.group.WORLD,
            _group_attention.attend_over,
            _balanced._Moved.apply,
        )
    from tilesieve.paddle._framework import PaddleFramework
    from tilesieve.paddle._group_attention import attend_over
    from tilesieve.paddle._peers import PaddlePeers
    from tilesieve.paddle.distributed import _moved

    return GroupTools(PaddleFramework, PaddlePeers, distributed.get_group, attend_over, _moved)
