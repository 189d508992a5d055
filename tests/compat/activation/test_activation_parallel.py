"""Sequence parallelism, as the second of two ranks sees it. It needs no traffic, so the group is a mock."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from compat.activation import definitions
from compat.activation.definitions import EPS, assert_rows_close, exact, normal, passes
from tilesieve.compat import activation

SHARD = (4, 6, 16)


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.mark.parametrize(("axis", "local"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize("fused", [False, True])
def test_rows_stay_sharded_and_the_weights_gradient_is_partial(mesh, fused, axis, local):
    layer = activation.layers.FusedAddRMSNorm if fused else activation.layers.RMSNorm
    style = activation.parallel_style.ResidualSequenceParallel if fused else SequenceParallel
    definition = definitions.fused_add_rms_norm if fused else definitions.rms_norm
    *rows, weight = normal(*[SHARD] * 4, SHARD[-1:])
    inputs, d_outs = rows[: 1 + fused], rows[2 : 3 + fused]

    module = layer(SHARD[-1], EPS)
    module.load_state_dict({"weight": weight})
    parallelize_module(module, mesh, style(sequence_dim=axis, use_local_output=local))
    results = module(*(x.requires_grad_() for x in inputs))
    results = results if fused else (results,)
    if not local:
        assert all(each.placements == (Shard(axis),) for each in results)
        results = [each.to_local() for each in results]
    torch.autograd.backward(results, d_outs)

    assert module.weight.grad.placements == (Partial(),)
    true = passes(functools.partial(definition, eps=EPS), exact([*inputs, weight]), exact(d_outs))
    assert_rows_close([*results, *(x.grad for x in inputs), module.weight.grad.to_local()], true)
