"""The norms as citizens of PyTorch. Most of this is blind to the device, so it runs on the CPU alone."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilesieve as ts
from norm.calls import SINGLE, Call
from norm.harness import LANES, OPERATORS, assert_same_bits
from tilesieve.torch._norm_operators import RMS

OPS = torch.ops.tilesieve
DOUBLE = torch.float64, torch.float64

every_norm = pytest.mark.parametrize("operator", OPERATORS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Calls(TorchDispatchMode):
    """Records the name and the results of each call of our operators."""

    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        if operator.namespace == "tilesieve":
            self.results[operator.overloadpacket.__name__] = results
        return results


@every_norm
def test_both_passes_match_the_reference(device, operator):
    call = Call(device, operator, 3, 7, LANES)
    results = call.differentiate()
    call.compare(results)
    assert results["out"].dtype == call.dtype
    with torch.no_grad():
        assert_same_bits(call.named(call.norm(*call.leaves())), results)


@every_norm
def test_gradcheck(operator):
    call = Call("cpu", operator, 9, 4, dtypes=DOUBLE)
    assert torch.autograd.gradcheck(call.norm, call.leaves())


def test_gradcheck_without_a_weight():
    x, residual, _ = Call("cpu", "add", 3, 4, dtypes=DOUBLE).leaves()
    assert torch.autograd.gradcheck(ts.rms_norm, x)
    assert torch.autograd.gradcheck(ts.add_rms_norm, (x, residual))


def test_opcheck_of_rms_norm():
    call = Call("cpu", "add", 5, 8, dtypes=(torch.bfloat16, torch.float32))
    x, residual, weight = call.leaves()
    transposed = call.x.T.contiguous().T.requires_grad_()
    torch.library.opcheck(OPS.rms_norm.default, (transposed, None, 1e-6))
    torch.library.opcheck(OPS.add_rms_norm.default, (x, residual, weight, 1e-6))
    torch.library.opcheck(OPS.rms_norm_backward.default, (call.x, call.weight, 1e-6, call.d_out, None, True))


def test_opcheck_of_poly_norm():
    call = Call("cpu", "grouped", 9, 8)
    options = None, None, call.first_expert, call.eps, call.clamp
    torch.library.opcheck(OPS.poly_norm.default, (*call.leaves(), *options))
    torch.library.opcheck(
        OPS.poly_norm_backward.default, (call.d_out, False, True, *call.tensors(), *options)
    )


@every_norm
def test_one_compiled_graph_serves_every_shape(operator):
    calls = [Call("cpu", operator, *shape, dtypes=SINGLE) for shape in [(2, 9, 24), (7, 11, 40)]]
    compiled = torch.compile(calls[0].norm, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, call in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            call.compare(call.differentiate(compiled))


def test_inductor_over_a_transposed_input(device):
    call = Call(device, "add", 21, LANES)
    call.x = call.x.T.contiguous().T
    call.compare(call.differentiate(torch.compile(call.norm, fullgraph=True)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(
            lambda module, inputs: torch.jit.trace(module, inputs),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has dropped it"),
        ),
        lambda module, inputs: make_fx(module)(*inputs),
        lambda module, inputs: torch.export.export(module, inputs).module(),
    ],
    ids=["jit", "make_fx", "export"],
)
def test_a_trace_holds_the_operator(trace):
    layer, (first, second) = ts.nn.RMSNorm(8).requires_grad_(False), torch.randn(2, 3, 8)
    assert torch.equal(trace(layer, (first,))(second), layer(second))


def test_an_ordinary_call_skips_the_dispatcher():
    call = Call("cpu", "rms", 3, 8)
    call.weight = torch.nn.Parameter(call.weight)
    with mock.patch.object(RMS, "dispatch", side_effect=AssertionError):
        call.norm(*call.tensors())
        with torch.inference_mode():
            call.norm(*call.tensors())


def test_a_function_mode_and_the_profiler_see_the_operator():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, x = [], torch.randn(3, 8)
    with Functions():
        ts.rms_norm(x)
    assert OPS.rms_norm.default in seen
    with torch.autograd.profiler.profile() as profile:
        ts.rms_norm(x)
    assert "tilesieve::rms_norm" in [event.name for event in profile.function_events]


def test_a_subclass_handles_the_operator():
    x, first, second = (torch.randn(8) for _ in range(3))
    out = ts.rms_norm(x, TwoTensor(first, second))
    assert torch.equal(out.a, ts.rms_norm(x, first))
    assert torch.equal(out.b, ts.rms_norm(x, second))


def test_a_lazily_negated_view():
    x = torch.randn(5, 1, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert torch.equal(ts.rms_norm(x), ts.rms_norm(x.resolve_neg()))


def test_vmap():
    x, weights = torch.randn(2, 3, 8), torch.randn(2, 8)
    assert torch.equal(torch.vmap(ts.rms_norm)(x, weights), torch.stack([*map(ts.rms_norm, x, weights)]))


@every_norm
def test_meta_tensors_give_shapes(operator):
    call = Call("cpu", operator, 9, 8)
    expected = call.differentiate()
    for name, x in call.inputs().items():
        setattr(call, name, x.to("meta"))
    for name, x in call.differentiate().items():
        assert (x.is_meta, x.shape, x.dtype) == (True, expected[name].shape, expected[name].dtype)


@every_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_changes_nothing(operator, dtype):
    call = Call("cpu", operator, 9, 8, dtypes=(dtype, torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        results = call.differentiate()
    torch.testing.assert_close(results, call.differentiate(), rtol=0, atol=0)


@every_norm
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(operator, reentrant):
    call = Call("cpu", operator, 9, 8)
    call.compare(call.differentiate(functools.partial(checkpoint, call.norm, use_reentrant=reentrant)))


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["add", "grouped"])
def test_a_cuda_graph_replays_both_passes(operator):
    call, other = (Call("cuda", operator, 21, LANES, seed=seed) for seed in range(2))
    call.differentiate()  # loads the kernels
    leaves, graph = call.leaves(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.named(call.norm(*leaves))
        d_results = [getattr(call, f"d_{name}") for name in results]
        wanted = leaves[0], leaves[call.names.index("weight")]
        d_x, d_weight = torch.autograd.grad(list(results.values()), wanted, d_results)
    for name, x in call.inputs().items():
        x.copy_(getattr(other, name))
    graph.replay()
    other.compare({"out": results["out"].detach(), "d_x": d_x, "d_weight": d_weight})


@pytest.mark.parametrize("operator", ["rms", "add", "grouped"])
def test_unwanted_gradients_are_not_computed(operator):
    call = Call("cpu", operator, 9, 8)
    x, *others = call.tensors()
    with Calls() as calls:
        call.named(call.norm(x.requires_grad_(), *others))["out"].backward(call.d_out)
    [gradients] = (results for name, results in calls.results.items() if name.endswith("_backward"))
    assert sum(each is not None for each in gradients) == (2 if operator == "grouped" else 1)


@pytest.mark.parametrize("name", ["weight", "bias", "scores", "mul"])
def test_one_input_alone_may_learn(name):
    call = Call("cpu", "grouped", 9, 8)
    leaf = getattr(call, name).requires_grad_()
    call.norm(*call.tensors()).backward(call.d_out)
    call.compare({f"d_{name}": leaf.grad})


def test_the_fused_add_saves_only_the_sum_and_the_weight():
    x, residual, weight = Call("cpu", "add", 3, 8).leaves()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.data_ptr()), lambda _: None):
        _, total = ts.add_rms_norm(x, residual, weight)
    assert saved == [total.data_ptr(), weight.data_ptr()]


def test_either_result_of_the_fused_add_may_go_unused():
    call = Call("cpu", "add", 3, 8)
    leaves = call.leaves()
    out, total = call.norm(*leaves)
    d_x, d_residual, d_weight = torch.autograd.grad(
        total, leaves, call.d_sum, retain_graph=True, allow_unused=True
    )
    assert torch.equal(d_x, call.d_sum)
    assert torch.equal(d_residual, call.d_sum)
    assert d_weight is None
    call.d_sum = None
    d_x, _, d_weight = torch.autograd.grad(out, leaves, call.d_out)
    call.compare({"d_x": d_x, "d_weight": d_weight})


def test_the_fused_adds_shared_gradient_accumulates_into_each_addend_separately():
    def plain(x, residual):
        return torch.nn.functional.rms_norm(x + residual, (8,), eps=1e-6), x + residual

    def gradients(norm):
        x, residual, _ = call.leaves()
        for _ in range(2):
            norm(x, residual)[0].backward(call.d_out)
        inner = x * 2, residual * 3
        torch.autograd.backward([inner[0].sin(), norm(*inner)[0]], [call.d_sum, call.d_out])
        return x.grad, residual.grad

    call = Call("cpu", "add", 3, 8, dtypes=DOUBLE)
    torch.testing.assert_close(gradients(ts.add_rms_norm), gradients(plain))


def test_a_gradient_with_no_memory():
    x = torch.randn(3, 8, requires_grad=True)
    ts.rms_norm(x).sgn().sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("changed", range(2))
def test_only_changing_the_sum_in_place_spoils_the_fused_add(changed):
    call = Call("cpu", "add", 3, 8)
    results = call.norm(*call.leaves())
    results[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace") if changed else contextlib.nullcontext():
        results[0].backward(call.d_out)


@every_norm
def test_a_second_derivative_raises(operator):
    call = Call("cpu", operator, 9, 8)
    leaves = call.leaves()
    (d_x,) = torch.autograd.grad(
        call.named(call.norm(*leaves))["out"], leaves[0], call.d_out, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="_norm has no second derivative"):
        d_x.sum().backward()


@every_norm
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_raises_instead_of_dropping_the_tangent(operator, mode):
    call = Call("cpu", operator, 9, 8)
    x, *others = call.tensors()
    with (
        mode(),
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="no forward-mode derivative"),
    ):
        call.norm(forward_ad.make_dual(x, call.d_out), *others)
