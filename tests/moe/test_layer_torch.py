"""The layer among PyTorch's features, and its scratch memory."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

from moe.harness import PRECISIONS, Case, same
from tilesieve.nn import SparseExperts, Workspace


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@PRECISIONS
def test_opcheck(device, quantize):
    case = Case(device, 9, quantize=quantize)
    arguments = (*case.layer._layer_arguments(*case.inputs), None)
    results = torch.library.opcheck(torch.ops.tilesieve.sparse_experts.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("shared", [False, True], ids=["own scratch", "workspace"])
def test_one_compiled_graph_serves_any_number_of_tokens(device, shared):
    case, workspace = Case(device, 0, activation="situ", beta=4.0), Workspace() if shared else None
    first, second = case.new_layer(workspace=workspace), case.new_layer(workspace=workspace, inner=range(64))

    def model(x, ids, weights):
        return second(first(x[None], ids[None], weights[None])[0], ids, weights)

    from torch._dynamo.testing import CompileCounterWithBackend  # slow, so not during collection

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    frames = set()
    for tokens in 5, 300, 17:
        assert same(compiled(*case.draw(tokens).inputs), model(*case.inputs))
        frames.add(counter.frame_count)
    assert len(frames) == 1


def test_compiled_code_tells_layers_apart():
    case = Case("cpu", 9, activation="situ")
    compiled = torch.compile(lambda layer: layer(*case.inputs), backend="aot_eager", fullgraph=True)
    for options in {}, {"beta": 2.0}, {"beta": 3.0}, {"experts": range(2)}, {"experts": range(2, 4)}:
        layer = case.new_layer(**options)
        assert same(compiled(layer), case.run(layer))


def test_inductor(device):
    case = Case(device, 9)
    compiled = torch.compile(case.new_layer(workspace=Workspace()), fullgraph=True, dynamic=True)
    assert same(compiled(*case.inputs), case.check())


def test_export():
    case = Case("cpu", 9)
    exported = torch.export.export(case.new_layer(workspace=Workspace()), case.inputs)
    assert same(exported.module()(*case.draw(9).inputs), case.check())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("trained", ["x", "weights"])
def test_forward_works_with_gradients_on_and_backward_says_why_it_cannot(device, compiled, trained):
    case = Case(device, 9)
    expected = case.run()
    layer = torch.compile(case.layer, backend="aot_eager", fullgraph=True) if compiled else case.layer
    getattr(case, trained).requires_grad_()
    out = layer(*case.inputs)
    assert same(out.detach(), expected)
    with pytest.raises(NotImplementedError, match="SparseExperts is for inference"):
        out.sum().backward()


def test_forward_mode_says_so_too():
    case = Case("cpu", 3)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="is for inference"):
        case.layer(forward_ad.make_dual(case.x, case.x), case.ids, case.weights)


def test_what_follows_the_layer_can_be_trained():
    case, scale = Case("cpu", 3), torch.ones((), requires_grad=True)
    out = case.layer(*case.inputs).float()
    (out * scale).sum().backward()
    assert scale.grad == out.sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_built_and_run_without_gradients(device, mode):
    case = Case(device, 9)
    with mode():
        layer = case.new_layer(workspace=Workspace())
        out = layer(*case.inputs)
    assert same(out, case.check())
    assert same(layer(*case.inputs), out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("given", [torch.float32, torch.float16])
def test_autocast_computes_in_bfloat16_and_returns_its_own_dtype(device, dtype, given):
    case = Case(device, 9)
    x, weights = case.x.to(given), case.weights.to(given)
    with torch.autocast(device, dtype):
        out = case.layer(x, case.ids, weights)
    assert same(out, case.layer(x.bfloat16(), case.ids, weights.float()).to(dtype))


def test_deterministic_mode(device):
    case = Case(device, 9)
    expected = case.check()
    torch.use_deterministic_algorithms(True)
    try:
        assert same(case.layer(*case.inputs), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_shapes_on_the_meta_device():
    out = SparseExperts(4, 256, 128, device="meta")(*(each.to("meta") for each in Case("cpu", 9).inputs))
    assert (out.shape, out.dtype, out.device.type) == ((9, 256), torch.bfloat16, "meta")


def scratch_bytes(device, tokens, top_k, experts):
    workspace = Workspace()
    layer = SparseExperts(experts, 512, 256, workspace=workspace, device=device)
    ids = torch.full((tokens, top_k), -1, device=device)
    layer(torch.zeros(tokens, 512, dtype=torch.bfloat16, device=device), ids, ids.float())
    return workspace.nbytes


def test_scratch_grows_with_routes_and_not_with_experts_times_tokens(backend):
    one, two, three = (scratch_bytes(backend, 8192 * i, 2, experts=4) for i in (1, 2, 3))
    assert three - two == pytest.approx(two - one, rel=0.01)
    # A route's token, inner row and result, in bfloat16.
    assert 0 < (two - one) / (8192 * 2) < 1.1 * 2 * (512 + 256 + 512)
    assert scratch_bytes(backend, 8192, 2, experts=64) < 1.1 * one


def test_layers_share_a_workspace_that_fits_the_largest_call(backend):
    cases = [Case(backend, 700), Case(backend, 3, hidden=1024, quantize=False), Case(backend, 90, experts=7)]
    shared, alone = Workspace(), [Workspace() for _ in cases]
    assert shared.nbytes == 0
    for case, own in 2 * list(zip(cases[::-1], alone, strict=True)):
        case.layer.workspace = own
        expected = case.check()
        case.layer.workspace = shared
        assert same(case.run(), expected)
    assert shared.nbytes == max(each.nbytes for each in alone) > 0


def test_threads_take_turns_with_a_workspace(device):
    cases, workspace = [Case(device, 20 + 50 * seed, seed=seed) for seed in range(3)], Workspace()
    expected = [case.run() for case in cases]
    for case in cases:
        case.layer.workspace = workspace
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda case: case.layer(*case.inputs), 10 * cases))
    assert all(map(same, results, 10 * expected))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copied_layers_share_a_new_workspace(duplicate):
    case, workspace = Case("cpu", 9), Workspace()
    layers = [case.new_layer(workspace=workspace) for _ in range(2)]
    expected = layers[0](*case.inputs)
    first, second = duplicate(layers)
    assert first.workspace is second.workspace is not workspace
    assert first.workspace.nbytes == 0
    assert same(second(*case.inputs), expected)
    assert first.workspace.nbytes == workspace.nbytes


def test_a_workspace_goes_with_its_last_layer():
    case = Case("cpu", 9)
    layer = case.new_layer(workspace=Workspace())
    layer(*case.inputs)
    workspace = weakref.ref(layer.workspace)
    del layer
    gc.collect()
    assert workspace() is None
