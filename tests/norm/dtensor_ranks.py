"""What each of two gloo ranks checks. Both draw the same numbers, and compare with unsharded calls."""

import copy
import datetime
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import tilesieve as ts
from norm.calls import SINGLE, Call
from tilesieve import distributed

DENSE = "rms", "add", "poly", "gated"


def spread(x, mesh, *placements):
    if placements == (Partial(),):
        return DTensor.from_local(x * (2, -1)[mesh.get_rank()], mesh, placements)
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def check(call, mesh, given, expected, *, other=None, parameters=None, norm=None):
    """x is placed as `given`, and the other input as `other`. Returns how many collectives were taken."""
    whole = [Replicate()] * mesh.ndim
    placed = {"x": given, "residual": other or given, "mul": other or given}
    leaves = [
        spread(x, mesh, *placed.get(name, parameters or whole)).requires_grad_()
        for name, x in zip(call.names, call.tensors(), strict=True)
    ]
    with torch.compiler.set_stance("default") if norm else CommDebugMode() as collectives:
        results = call.named((norm or call.norm)(*leaves))
        d_results = [spread(getattr(call, f"d_{name}"), mesh, *expected) for name in results]
        torch.autograd.backward(list(results.values()), d_results)
    assert all(x.placements == tuple(expected) and x.is_contiguous() for x in results.values())
    results |= {f"d_{name}": x.grad for name, x in zip(call.names, leaves, strict=True) if name != "residual"}
    if parameters is None:
        summed = tuple(Partial() if each.is_shard() else each for each in expected)
        assert results["d_weight"].placements == summed
    call.compare({name: x.detach().full_tensor() for name, x in results.items()})
    return None if norm else collectives.get_total_counts()


def row_shards_stay_where_they_are(mesh):
    # Axis 0 leaves one rank with nothing, axis 1 divides unevenly, and axis 2 evenly.
    for operator, placement in itertools.product(DENSE, [Shard(0), Shard(1), Shard(2), Replicate()]):
        assert check(Call("cpu", operator, 1, 3, 4, 8, dtypes=SINGLE), mesh, [placement], [placement]) == 0


def other_placements_are_redistributed(mesh):
    for operator in DENSE:
        call = Call("cpu", operator, 4, 3, 8, dtypes=SINGLE)
        check(call, mesh, [Shard(2)], [Replicate()])
        check(call, mesh, [Partial()], [Replicate()])
        check(call, mesh, [Shard(1)], [Shard(1)], other=[Shard(0)], parameters=[Shard(0)])
    check(Call("cpu", "add", 4, 3, 8, dtypes=SINGLE), mesh, [Partial()], [Shard(1)], other=[Shard(1)])


def a_mesh_of_two_axes(_):
    mesh, call = init_device_mesh("cpu", (1, 2)), Call("cpu", "add", 4, 3, 8, dtypes=SINGLE)
    check(call, mesh, [Shard(2), Shard(1)], [Replicate(), Shard(1)])


def compiled(mesh):
    call = Call("cpu", "add", 2, 6, 8, dtypes=SINGLE)
    check(
        call, mesh, [Shard(1)], [Shard(1)], norm=torch.compile(call.norm, fullgraph=True, backend="aot_eager")
    )


def gradients_accumulate_into_each_addend_separately(mesh):
    call = Call("cpu", "add", 4, 8, dtypes=SINGLE)
    x, residual, d_out = (spread(each, mesh, Shard(0)) for each in (call.x, call.residual, call.d_out / 2))
    for _ in range(2):
        ts.add_rms_norm(x.requires_grad_(), residual.requires_grad_(), eps=call.eps)[0].backward(d_out)
    call.weight = call.d_sum = None
    for leaf in x, residual:
        call.compare({"d_x": leaf.grad.full_tensor()})


def a_change_in_place_is_noticed(mesh):
    x = spread(torch.randn(4, 8), mesh, Shard(0)).requires_grad_().clone()
    for out, needed in ts.add_rms_norm(x, x), (ts.rms_norm(x), x):
        needed.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward(out.detach())


def refusals(mesh):
    x, weight = spread(torch.ones(3, 8), mesh, Shard(0)), torch.ones(8)
    with pytest.raises(TypeError, match="weight is a Tensor, but must be a DTensor"):
        ts.rms_norm(x, weight)
    with pytest.raises(TypeError, match="x is a Tensor, but must be a DTensor"):
        ts.rms_norm(weight, spread(weight, mesh, Replicate()))
    with pytest.raises(ValueError, match=r"residual has shape \[4, 8\]"):  # the first rank's shards agree
        ts.add_rms_norm(x, spread(torch.ones(4, 8), mesh, Shard(0)))
    with pytest.raises(NotImplementedError, match="grouped_poly_norm takes no DTensor"):
        ts.nn.GroupedPolyNorm(1)(x, x, torch.tensor([3]))


def sequence_parallel_layers(mesh):
    layers = {
        "rms": (lambda eps: ts.nn.RMSNorm(8, eps), SequenceParallel),
        "poly": (ts.nn.PolyNorm, SequenceParallel),
        "add": (lambda eps: ts.nn.AddRMSNorm(8, eps), distributed.SequenceParallel),
        "gated": (ts.nn.GatedPolyNorm, distributed.SequenceParallel),
    }
    for (operator, (make, style)), (axis, local) in itertools.product(
        layers.items(), [(0, False), (1, True)]
    ):
        call = Call("cpu", operator, 4, 6, 8, dtypes=SINGLE)
        layer, expected = make(call.eps), call.differentiate()
        layer.load_state_dict({name: getattr(call, name) for name in layer.state_dict()})
        parallelize_module(layer, mesh, style(sequence_dim=axis, use_local_output=local))

        def mine(x, axis=axis):
            return x.chunk(2, axis)[mesh.get_rank()]

        x = mine(call.x).requires_grad_()
        # The second input comes by keyword, and on the wrong axis.
        others = {"residual", "mul"} & {*call.names}
        results = call.named(layer(x, **{n: spread(getattr(call, n), mesh, Shard(1 - axis)) for n in others}))
        assert all(isinstance(each, DTensor) != local for each in results.values())
        results = {name: each if local else each.to_local() for name, each in results.items()}
        torch.autograd.backward(list(results.values()), [mine(getattr(call, f"d_{n}")) for n in results])
        for name, result in (results | {"d_x": x.grad}).items():
            torch.testing.assert_close(result, mine(expected[name]))
        call.compare({f"d_{name}": each.grad.full_tensor() for name, each in layer.named_parameters()})


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rms, self.add = ts.nn.RMSNorm(7), ts.nn.AddRMSNorm(7)
        self.poly, self.gated, self.grouped = (
            ts.nn.PolyNorm(),
            ts.nn.GatedPolyNorm(),
            ts.nn.GroupedPolyNorm(3),
        )
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        y, h = self.add(self.poly(self.rms(x)), x)
        return self.grouped(self.gated(y, h), x, torch.tensor([1, 1, 4]))


def fully_sharded(mesh):
    for dtype in torch.float32, torch.bfloat16:
        block, batches = Block(), torch.randn(2, 4, 7)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        twins = [copy.deepcopy(block).to(dtype) for _ in batches]
        outs = [twin(x.to(dtype)) for twin, x in zip(twins, batches, strict=True)]
        for module in block.add, block.grouped, block:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        out = block(batches[mesh.get_rank()])
        assert torch.equal(out, outs[mesh.get_rank()])
        for each in out, *outs:
            each.square().sum().backward()
        for ours, first, second in zip(*(each.parameters() for each in (block, *twins)), strict=True):
            torch.testing.assert_close(
                ours.grad.full_tensor(), (first.grad.float() + second.grad.float()) / 2
            )


def run_rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    for case in (
        compiled,  # first, so that nothing has been imported for it
        row_shards_stay_where_they_are,
        other_placements_are_redistributed,
        a_mesh_of_two_axes,
        gradients_accumulate_into_each_addend_separately,
        a_change_in_place_is_noticed,
        refusals,
        sequence_parallel_layers,
        fully_sharded,
    ):
        case(mesh)
    dist.barrier()
    dist.destroy_process_group()
