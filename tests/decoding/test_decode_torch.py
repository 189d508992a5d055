"""The operator as a citizen of PyTorch."""

import pytest
import torch

import tilesieve.torch
from decoding.caches import Cache
from tilesieve import masks


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def decode(arguments, **options):
    return tilesieve.decode_attention(**arguments, **options, return_lse=True)


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(device, extras):
    cache = Cache(device, [64, 64], 2, page_size=16 if extras else None)
    given = cache.with_sink().arguments()
    tensors = [given[name] for name in ("q", "k", "v", "sink", "lengths", "page_table")]
    options = (None, None, 0, 0, False, None, None, None, None, None)
    if extras:
        mask = masks.blocks(
            torch.ones(2, 1, 1, 1, dtype=torch.bool, device=device), tokens=64, query_length=2
        )
        options = (mask._storage, mask._blocks, 2, 64, True, 20, 1, 0.1, None, None)
    else:
        tensors[3:] = None, None, None
    torch.library.opcheck(torch.ops.tilesieve.decode_attention.default, (*tensors, *options))


@pytest.mark.parametrize("page_size", [None, 16])
def test_one_compiled_graph_serves_every_length(device, page_size):
    workspace = tilesieve.nn.Workspace()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def function(arguments):
        return decode(arguments, workspace=workspace)

    for index, lengths in enumerate([[200, 9, 77], [333, 0, 12, 50, 1], [90, 90, 90]]):
        cache = Cache(device, lengths, page_size=page_size)
        mask = masks.sliding_window(cache.k.shape[1], 150, query_length=1, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = function(cache.arguments(mask, window=(60 + index, 1)))
        cache.compare(results, mask, window=(60 + index, 1))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "sink"])
def test_a_gradient_is_refused(name, compiled):
    cache = Cache("cpu", [40, 5]).with_sink()
    arguments = cache.arguments()
    arguments[name] = arguments[name].clone().requires_grad_()
    function = torch.compile(decode, fullgraph=True, backend="aot_eager") if compiled else decode
    out, lse = function(arguments)
    cache.compare((out, lse))
    with pytest.raises(NotImplementedError, match="decode_attention is for inference and has no gradient"):
        out.sum().backward()


def test_autocast(device):
    cache = Cache(device, [150, 20], dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        results = decode(cache.arguments() | {"q": cache.q.float()})
    cache.compare(results)


def test_meta_tensors_give_shapes():
    q, k, v = (
        torch.empty(shape, device="meta").half() for shape in [(2, 5, 4, 8), (9, 16, 2, 8), (9, 16, 2, 3)]
    )
    table = torch.empty(2, 4, dtype=torch.int32, device="meta")
    out, lse = tilesieve.decode_attention(q, k, v, page_table=table, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 5, 4, 3), q.dtype, (2, 4, 5), torch.float32)


def test_a_workspace_depends_on_shapes_alone(device):
    workspace, sizes = tilesieve.nn.Workspace(), []
    for lengths in [0, 1], [2000, 2000], [3, 1999]:
        cache = Cache(device, lengths, capacity=2000, page_size=16)
        cache.compare(decode(cache.arguments(), workspace=workspace))
        sizes.append(workspace.nbytes)
    assert sizes[0] == sizes[1] == sizes[2] > 0
