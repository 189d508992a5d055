"""The names and argument orders that the unfused operators had in NATTEN 0.14."""

from torch import Tensor

from tilesieve.compat.natten._unfused import na1d_av, na1d_qk, na2d_av, na2d_qk, na3d_av, na3d_qk


def natten1dqkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: int, dilation: int) -> Tensor:
    return na1d_qk(query, key, kernel_size, dilation, rpb=rpb)


def natten1dqk(query: Tensor, key: Tensor, kernel_size: int, dilation: int) -> Tensor:
    return na1d_qk(query, key, kernel_size, dilation)


def natten1dav(attn: Tensor, value: Tensor, kernel_size: int, dilation: int) -> Tensor:
    return na1d_av(attn, value, kernel_size, dilation)


def natten2dqkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size: int, dilation: int) -> Tensor:
    return na2d_qk(query, key, kernel_size, dilation, rpb=rpb)


def natten2dqk(query: Tensor, key: Tensor, kernel_size: int, dilation: int) -> Tensor:
    return na2d_qk(query, key, kernel_size, dilation)


def natten2dav(attn: Tensor, value: Tensor, kernel_size: int, dilation: int) -> Tensor:
    return na2d_av(attn, value, kernel_size, dilation)


def natten3dqkrpb(
    query: Tensor,
    key: Tensor,
    rpb: Tensor | None,
    kernel_size_d: int,
    kernel_size: int,
    dilation_d: int,
    dilation: int,
) -> Tensor:
    return na3d_qk(query, key, _cuboid(kernel_size_d, kernel_size), _cuboid(dilation_d, dilation), rpb=rpb)


def natten3dqk(
    query: Tensor, key: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int
) -> Tensor:
    return natten3dqkrpb(query, key, None, kernel_size_d, kernel_size, dilation_d, dilation)


def natten3dav(
    attn: Tensor, value: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int
) -> Tensor:
    return na3d_av(attn, value, _cuboid(kernel_size_d, kernel_size), _cuboid(dilation_d, dilation))


def _cuboid(depth: int, side: int) -> tuple[int, int, int]:
    return depth, side, side
