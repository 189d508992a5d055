"""A mixture-of-experts layer over paired-4:8 sparse NVFP4 weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilesieve._checkpoints import config
from tilesieve._checkpoints.format import BLOCK, Projection
from tilesieve._checkpoints.reader import Checkpoint
from tilesieve.nn._portable_experts import PortableExperts
from tilesieve.torch._expert_parallel import Dispatcher, Share, own_experts
from tilesieve.torch._experts import sparse_experts
from tilesieve.torch._workspace import Workspace

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Self

_SETTINGS = ("num_experts", "hidden_size", "inner_size", "quantize_activations", "activation")


class SparseExperts(PortableExperts):
    """The routed experts of one layer, each down(activation(gate(x), up(x))), for inference.

    The weights start as zeros. They come from `from_pretrained` or `load_state_dict`.

    Args:
        num_experts: In the whole layer, whichever of them this module owns.
        hidden_size: The width of a token: a multiple of 32.
        inner_size: The whole width between the projections: a multiple of 32.
        quantize_activations: Round each projection's input to NVFP4 (W4A4), or leave it in bfloat16 (W4A16).
        activation: "silu" or "situ".
        beta: SiTU bounds the gate by this.
        linear_beta: And the up projection by this, if it is given.
        experts: The experts that this module owns; all by default. Routes to others add nothing.
        inner: The inner channels that it owns, between multiples of 32; all by default.
        group: A process group whose ranks share out the experts, in place of `experts`. They all call the
            layer together, each with its own tokens, and each gets the whole layer's result for those.
        workspace: Scratch memory to share with other layers. Without one, each call allocates its own.
    """

    _dispatcher: Dispatcher | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        inner_size: int,
        *,
        quantize_activations: bool = True,
        activation: str = "silu",
        beta: float = 1.0,
        linear_beta: float | None = None,
        experts: range | None = None,
        inner: range | None = None,
        group: ProcessGroup | None = None,
        workspace: Workspace | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        _check_size("num_experts", num_experts, 1)
        _check_size("hidden_size", hidden_size, BLOCK)
        _check_size("inner_size", inner_size, BLOCK)
        _check_activation(activation, beta, linear_beta)
        if workspace is not None and not isinstance(workspace, Workspace):
            raise TypeError(
                f"workspace is a {type(workspace).__name__}, but must be a tilesieve.nn.Workspace"
            )
        experts, inner = (
            _owned_experts(experts, group, num_experts),
            _owned("inner", inner, inner_size, BLOCK),
        )
        super().__init__(experts, hidden_size, inner, bool(quantize_activations), device)
        self.num_experts = num_experts
        self.inner_size = inner_size
        self.activation = activation
        self.beta = float(beta)
        self.linear_beta = None if linear_beta is None else float(linear_beta)
        self.workspace = workspace
        if group is not None:
            self._dispatcher = Dispatcher(group)

    @property
    def group(self) -> ProcessGroup | None:
        return None if self._dispatcher is None else self._dispatcher.group

    @classmethod
    def from_pretrained(
        cls,
        folder: str | PathLike[str],
        layer: int | str,
        *,
        quantize_activations: bool | None = None,
        activation: str | None = None,
        beta: float | None = None,
        linear_beta: float | None = None,
        experts: range | None = None,
        inner: range | None = None,
        group: ProcessGroup | None = None,
        workspace: Workspace | None = None,
        device: torch.device | str | int | None = None,
    ) -> Self:
        """Reads one layer of a compressed checkpoint, and of it only what the module owns.

        `layer` is a number, or a module's name such as "model.layers.3.mlp.experts". The checkpoint's
        configuration decides the quantisation and the activation, except where they are given here.
        """
        checkpoint = Checkpoint(folder)
        if quantize_activations is None:
            quantize_activations = checkpoint.quantizes_activations
        if activation is None:
            activation = config.activation(checkpoint.config, checkpoint.config_path)
        if activation == "situ" and beta is None:
            beta = config.situ_bound(checkpoint.config, "beta", checkpoint.config_path)
        if activation == "situ" and linear_beta is None:
            linear_beta = config.situ_bound(checkpoint.config, "linear_beta", checkpoint.config_path)

        first = next(iter(_owned_experts(experts, group, checkpoint.expert_count(layer))), 0)
        module = cls(
            *checkpoint.layer_shape(layer, first),
            quantize_activations=quantize_activations,
            activation=activation,
            beta=1.0 if beta is None else beta,
            linear_beta=linear_beta,
            experts=experts,
            inner=inner,
            group=group,
            workspace=workspace,
            device=device,
        )
        for expert in () if module._global_scales.is_meta else module.experts:
            module._store(expert, checkpoint.read_expert(layer, expert, module.inner))
        return module

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Return each token's weighted sum over its experts, in the shape of `x`.

        Args:
            x: [..., hidden_size], bfloat16.
            topk_ids: [..., top_k], int32 or int64. An id that names no expert of this module or its group,
                such as -1, adds nothing.
            topk_weights: [..., top_k], float32 or bfloat16.
        """
        try:
            _check_routes(x, topk_ids, topk_weights)
        except (TypeError, ValueError) as fault:
            if self._dispatcher is not None:
                self._dispatcher.refuse(self._share(), x, fault)
            raise
        device_type = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type) and x.dtype in (
            torch.float32,
            torch.float16,
            torch.bfloat16,
        ):
            if topk_weights.dtype == torch.float16:
                topk_weights = topk_weights.float()
            return self._run(x.bfloat16(), topk_ids, topk_weights).to(torch.get_autocast_dtype(device_type))
        return self._run(x, topk_ids, topk_weights)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if x.ndim != 2:
            return self._run(*(each[None].flatten(0, -2) for each in (x, ids, weights))).view(x.shape)
        if self._dispatcher is None:
            return sparse_experts(self._layer_arguments(x, ids, weights), self.workspace)
        run = self._dispatcher.run
        if torch.compiler.is_dynamo_compiling():
            run = torch.compiler.disable(run)  # as a decorator, it would import the compiler for everyone
        return run(self._share(), x, ids, weights)

    def _share(self) -> Share:
        same = {name: getattr(self, name) for name in (*_SETTINGS, "beta", "linear_beta")}
        return Share(
            {**same, "inner": str(self.inner)},
            self.num_experts,
            self.hidden_size,
            self._global_scales.device if self.experts else None,
            self._buffers.get("_input_scales"),
            self._layer_arguments(),
            self.workspace,
        )

    def _store(self, expert: int, projections: Sequence[Projection]) -> None:
        super()._store(expert, projections)
        if self._dispatcher is not None:
            self._dispatcher.scales_changed()

    def _layer_arguments(self, *tokens: Tensor) -> tuple[Any, ...]:
        buffers = self._buffers  # many times quicker than attributes
        return (
            buffers["_gate_up_codes"],
            buffers["_gate_up_positions"],
            buffers["_gate_up_scales"],
            buffers["_down_codes"],
            buffers["_down_positions"],
            buffers["_down_scales"],
            self.hidden_size,
            self.inner.stop - self.inner.start,
            buffers["_gate_alphas"],
            buffers["_up_alphas"],
            buffers["_down_alphas"],
            buffers.get("_input_scales"),
            buffers.get("_inner_scales"),
            self.activation == "situ",
            self.beta,
            0.0 if self.linear_beta is None else self.linear_beta,
            self.experts.start,
            self.num_experts,
            *tokens,
        )

    def extra_repr(self) -> str:
        names = list(_SETTINGS)
        names += ["beta", "linear_beta"] if self.activation == "situ" else []
        names += ["experts"] if len(self.experts) < self.num_experts else []
        names += ["inner"] if len(self.inner) < self.inner_size else []
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _check_size(name: str, size: int, unit: int) -> None:
    if not isinstance(size, int) or size <= 0 or size % unit:
        kind = "integer" if unit == 1 else f"multiple of {unit}"
        raise ValueError(f"{name} is {size!r}, but must be a positive {kind}")


def _owned_experts(experts: range | None, group: ProcessGroup | None, num_experts: int) -> range:
    if group is None:
        return _owned("experts", experts, num_experts, 1)
    if experts is not None:
        raise ValueError(f"experts is {experts}, but must be None with a group, which shares them out itself")
    return own_experts(num_experts, group)


def _owned(name: str, part: range | None, size: int, unit: int) -> range:
    if part is None:
        return range(size)
    if not isinstance(part, range):
        raise TypeError(f"{name} is {part!r}, but must be a range")
    if part.step != 1 or not 0 <= part.start < part.stop <= size or part.start % unit or part.stop % unit:
        ends = "" if unit == 1 else f", between multiples of {unit}"
        raise ValueError(f"{name} is {part}, but must be a non-empty, unbroken part of {range(size)}{ends}")
    return part


def _check_activation(activation: str, beta: float, linear_beta: float | None) -> None:
    if activation not in ("silu", "situ"):
        raise ValueError(f"activation is {activation!r}, but must be 'silu' or 'situ'")
    if activation == "silu" and (beta != 1 or linear_beta is not None):
        raise ValueError(f"beta is {beta} and linear_beta is {linear_beta}, but only 'situ' takes them")
    for name, bound in ("beta", beta), ("linear_beta", 1 if linear_beta is None else linear_beta):
        if not 0 < bound < math.inf:
            raise ValueError(f"{name} is {bound}, but must be positive and finite")


def _check_routes(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """What the library cannot see, once the leading axes are merged."""
    for name, tensor in ("x", x), ("topk_ids", ids), ("topk_weights", weights):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if x.ndim == 0 or ids.ndim == 0 or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise ValueError(
            f"x, topk_ids and topk_weights have shapes {list(x.shape)}, {list(ids.shape)} and "
            f"{list(weights.shape)}, but must be [..., hidden_size], [..., top_k] and [..., top_k]"
        )
