"""The operator as a citizen of PyTorch."""

import concurrent.futures
import functools
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tilesieve.torch
from attention.harness import Data, attention_with, deterministic_algorithms
from tilesieve import masks

FORWARD = torch.ops.tilesieve.attention.default
BACKWARD = torch.ops.tilesieve.attention_backward.default


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def operator_inputs(data, mask):
    storage, *lengths = (None, 0, 0) if mask is None else (mask._storage, mask.query_length, mask.key_length)
    return data.q, data.k, data.v, data.sink, storage, *[None] * 4, *lengths, mask is None, None, None, None


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(device, extras):
    data, mask = Data(device, 70, batch=2, heads=2, kv_heads=1), None
    if extras:
        mask = masks.documents([30, 40], device=device)
        data.with_sink().with_d_lse()
        data.q = data.q.transpose(1, 2).contiguous().transpose(1, 2)
    inputs = operator_inputs(data, mask)
    torch.library.opcheck(BACKWARD, (*FORWARD(*inputs)[:2], data.d_out, data.d_lse, extras, *inputs))
    for leaf in inputs[: 4 if extras else 3]:
        leaf.requires_grad_()
    torch.library.opcheck(FORWARD, inputs)


def check_compiled(device, function, mask_for):
    """One graph must serve every length."""
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate([200, 333, 128, 77]):
        data = Data(device, tokens, batch=3, heads=4, kv_heads=2).with_sink().with_d_lse()
        argument, mask = mask_for(tokens)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = data.differentiate(lambda *tensors, last=argument: compiled(*tensors, last))
        data.compare(results, mask and mask.to_dense(), causal=mask is None)


def test_compile_without_a_mask(device):
    def function(q, k, v, sink, _):
        return tilesieve.attention(q, k, v, causal=True, sink=sink, return_lse=True)

    check_compiled(device, function, lambda _: (None, None))


def test_compile_with_a_mask_passed_in(device):
    def function(q, k, v, sink, mask):
        return tilesieve.attention(q, k, v, mask, sink=sink, return_lse=True)

    check_compiled(device, function, lambda tokens: 2 * [masks.documents([50, tokens - 50], device=device)])


def test_compile_with_a_mask_built_inside(device):
    def function(q, k, v, sink, lengths):
        mask = masks.documents(lengths, tokens=q.shape[1])
        return tilesieve.attention(q, k, v, mask, sink=sink, return_lse=True)

    def mask_for(tokens):
        lengths = [10, 20, 5, 15, tokens - 50]
        return torch.tensor(lengths, device=device), masks.documents(lengths, device=device)

    check_compiled(device, function, mask_for)


def test_inductor_over_heads_first_tensors(device):
    @torch.compile(fullgraph=True)
    def function(q, k, v, mask):
        return tilesieve.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=0.05)

    data, mask = Data(device, 200, batch=2, heads=2), masks.documents([150, 50], device=device)
    leaves = [x.requires_grad_() for x in torch.stack([data.q, data.k, data.v]).transpose(2, 3).contiguous()]
    out = function(*leaves, mask)
    gradients = (x.transpose(1, 2) for x in torch.autograd.grad(out, leaves, data.d_out))
    data.compare(
        {"out": out, **dict(zip(["d_q", "d_k", "d_v"], gradients, strict=True))}, mask.to_dense(), scale=0.05
    )


def test_meta_tensors_give_shapes():
    q, k, v = (torch.empty(2, *shape, device="meta").half() for shape in [(5, 4, 8), (7, 2, 8), (7, 2, 3)])
    out, lse = tilesieve.attention(q, k, v, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 5, 4, 3), q.dtype, (2, 4, 5), torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype, compiled):
    def function(q, k, v, sink):
        with torch.autocast(device, dtype):
            return tilesieve.attention(q, k, v, causal=True, sink=sink, return_lse=True)

    data = Data(device, 150, heads=2, dtype=dtype).with_sink()
    mixed = Data(device, 150, heads=2, dtype=dtype).with_sink()
    mixed.q, mixed.k = data.q.float(), data.k.float()
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = mixed.differentiate(function)
    assert [name for name, x in results.items() if x.dtype == dtype] == ["out", "d_v"]
    data.compare(results, causal=True)


def test_autocast_leaves_float64_alone():
    data = Data("cpu", 5, dtype=torch.float64)
    with torch.autocast("cpu"):
        assert tilesieve.attention(data.q, data.k, data.v).dtype == torch.float64


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    def layer(q, k, v):
        return tilesieve.attention(q, k, v, masks.documents([120, 80], device=device))

    data = Data(device, 200, heads=2)
    q, k, v = (x.requires_grad_() for x in (data.q, data.k, data.v))
    checkpoint(layer, q, k, v, use_reentrant=reentrant).backward(data.d_out)
    visible = masks.documents([120, 80], device=device).to_dense()
    data.compare({"d_q": q.grad, "d_k": k.grad, "d_v": v.grad}, visible)


class Calls(TorchDispatchMode):
    """Records the arguments of each call of one operator."""

    def __init__(self, operator):
        super().__init__()
        self.operator, self.arguments = operator, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is self.operator:
            self.arguments.append(args)
        return operator(*args, **(kwargs or {}))


def test_selective_checkpointing_can_keep_the_output(device):
    def policy(_, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operator is FORWARD else CheckpointPolicy.PREFER_RECOMPUTE

    def function(*tensors):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(attention_with(), *tensors, use_reentrant=False, context_fn=contexts)

    data = Data(device, 150)
    with Calls(FORWARD) as calls:
        results = data.differentiate(function)
    assert len(calls.arguments) == 1
    data.compare(results)


def test_unused_gradients_are_not_materialised(device):
    data = Data(device, 20).with_sink()
    with Calls(BACKWARD) as calls:
        tilesieve.attention(data.q.requires_grad_(), data.k, data.v, sink=data.sink).backward(data.d_out)
    [(_, _, _, d_lse, sink_gradient, *_)] = calls.arguments
    assert d_lse is None
    assert not sink_gradient


def test_inference_mode(device):
    data = Data(device, 150)
    with torch.inference_mode():
        mask = masks.documents([100, 50], device=device)
        out = tilesieve.attention(data.q.clone(), data.k, data.v, mask)
    data.compare({"out": out}, mask.to_dense())


def test_backward_twice_over_a_retained_graph(device):
    data = Data(device, 150)
    out = tilesieve.attention(data.q.requires_grad_(), data.k, data.v)
    for _ in range(2):
        data.compare({"d_q": torch.autograd.grad(out, data.q, data.d_out, retain_graph=True)[0]})


def test_changing_the_output_in_place_is_noticed(device):
    data = Data(device, 20)
    out = tilesieve.attention(data.q.requires_grad_(), data.k, data.v).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(data.d_out)


def test_a_second_derivative_raises(device):
    data = Data(device, 20)
    out = tilesieve.attention(data.q.requires_grad_(), data.k, data.v)
    (d_q,) = torch.autograd.grad(out, data.q, data.d_out, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        d_q.sum().backward()


def test_forward_mode_raises_instead_of_dropping_the_tangent(device):
    data = Data(device, 20)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        tilesieve.attention(forward_ad.make_dual(data.q, data.d_out), data.k, data.v)


def test_both_passes_from_fresh_threads(device):
    """A new thread has no CUDA context. Autograd would run the backward pass elsewhere, so bypass it."""

    def in_fresh_thread(*call):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(*call).result()

    data = Data(device, 150, heads=2)
    inputs = operator_inputs(data, None)
    data.run(causal=True)  # leaves memory in PyTorch's cache, so that allocating binds no context either
    out, lse, _ = in_fresh_thread(FORWARD, *inputs)
    gradients = in_fresh_thread(BACKWARD, out, lse, data.d_out, None, False, *inputs)
    data.compare({"out": out, **dict(zip(["d_q", "d_k", "d_v"], gradients[:3], strict=True))}, causal=True)


def test_calls_from_several_threads_at_once(device):
    problems = [Data(device, 200 + 50 * seed, heads=2, seed=seed) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: data.differentiate(attention_with(causal=True)), problems))
    for data, each in zip(problems, results, strict=True):
        data.compare(each, causal=True)


@pytest.mark.parametrize("warn_only", [False, True])
def test_the_cpu_is_deterministic_without_complaint(warn_only):
    data = Data("cpu", 300, heads=4, kv_heads=1).with_sink()
    usual = data.run(causal=True)
    with deterministic_algorithms(warn_only=warn_only), warnings.catch_warnings():
        warnings.simplefilter("error")
        for results in data.run(causal=True), data.differentiate(attention_with(causal=True)):
            torch.testing.assert_close(results, usual, rtol=0, atol=0)


def test_deterministic_mode_does_not_fill_the_results_first():
    data = Data("cpu", 300, heads=4)
    with deterministic_algorithms(), torch.profiler.profile(record_shapes=True) as trace:
        data.differentiate(attention_with(causal=True))
        control = data.q.new_empty(7, 5)
    filled = [event.input_shapes[0] for event in trace.events() if event.name == "aten::fill_"]
    assert list(control.shape) in filled
    assert list(data.q.shape) not in filled


@pytest.mark.gpu
def test_a_deterministic_gpu_backward_repeats_its_bits():
    data = Data("cuda", 1500, heads=4, kv_heads=2).with_sink()
    mask = masks.documents([1100, 400], device="cuda")
    with deterministic_algorithms(), warnings.catch_warnings():
        warnings.simplefilter("error")
        first, *others = (data.differentiate(attention_with(mask)) for _ in range(4))
    torch.testing.assert_close(others, 3 * [first], rtol=0, atol=0)
    data.compare(first, mask.to_dense())
