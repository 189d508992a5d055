"""Sequence parallelism for layers with several inputs or results."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.parallel import ParallelStyle


class SequenceParallel(ParallelStyle):
    """PyTorch's style of this name, but for every input and result; that one drops all inputs but the first.

    Parameters are replicated from the mesh's first rank. An ordinary tensor is taken for this rank's part of
    an evenly divided sequence, and a DTensor is redistributed if need be.

    Args:
        sequence_dim: The axis that is sharded.
        use_local_output: Return each rank's part of the results, rather than DTensors.
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_dim, self.use_local_output = sequence_dim, use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        placements = (Shard(self.sequence_dim),)

        def sharded(x: Any) -> Any:
            if isinstance(x, DTensor):
                return x if x.placements == placements else x.redistribute(placements=placements)
            return DTensor.from_local(x, device_mesh, placements) if isinstance(x, Tensor) else x

        def shard_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return tuple(sharded(x) for x in args), {name: sharded(x) for name, x in kwargs.items()}

        def local_results(_: nn.Module, _args: object, results: Any) -> Any:
            return tuple(x.to_local() for x in results) if isinstance(results, tuple) else results.to_local()

        distribute_module(module, device_mesh)
        module.register_forward_pre_hook(shard_inputs, with_kwargs=True)
        if self.use_local_output:
            module.register_forward_hook(local_results)
        return module
