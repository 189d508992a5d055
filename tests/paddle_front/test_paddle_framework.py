"""What the front end promises as a part of Paddle."""

import ctypes
import gc
import inspect
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import tilesieve.torch
from paddle_front.twins import learning, ours, paddle


def test_works_without_pytorch():
    script = Path(__file__).with_name("without_pytorch.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", tilesieve.torch.__all__)
def test_takes_the_arguments_that_pytorch_users_pass(name):
    absent = {"decode_attention": "workspace", "neighborhood_attention": "group"}.get(name)

    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in listed if each.name != absent]

    assert parameters(ours) == parameters(tilesieve.torch)


def test_paddle_offers_tvm_ffi_its_current_stream():
    """No GPU test would notice the loss of this, and kernels would then run on the default stream."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = pointer_of(paddle.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    *_, current_work_stream = (ctypes.c_void_p * 7).from_address(table)
    assert current_work_stream is not None


def block(x):
    return ours.attention(ours.rms_norm(x), x, x, ours.masks.documents([4, 5]))


def leaf():
    paddle.seed(0)
    return learning(paddle.randn([1, 9, 2, 8]))


def gradient(function):
    x = leaf()
    function(x * 1).square().sum().backward()
    return x.grad.tolist()


def test_recompute():
    from paddle.distributed.fleet.utils import recompute

    for reentrant in (True, False):
        options = {"use_reentrant": reentrant, "preserve_rng_state": False}
        assert gradient(lambda x, options=options: recompute(block, x, **options)) == gradient(block)


def test_saved_tensors_pass_through_hooks():
    packed = []

    def offloading(x):
        with paddle.autograd.saved_tensors_hooks(lambda x: packed.append(x) or x.numpy(), paddle.to_tensor):
            return block(x)

    assert gradient(offloading) == gradient(block)
    assert packed


@pytest.mark.parametrize("asked", range(3))
def test_paddle_grad_may_ask_for_some_of_the_inputs(asked):
    inputs = [learning(paddle.randn([1, 9, 2, 8])) for _ in range(3)]
    (got,) = paddle.grad(ours.attention(*inputs).square().sum(), inputs[asked])
    assert all(x.grad is None for x in inputs)
    ours.attention(*inputs).square().sum().backward()
    assert got.tolist() == inputs[asked].grad.tolist()


def test_to_static_breaks_its_graph():
    assert gradient(paddle.jit.to_static(block, backend=None)) == gradient(block)


def test_no_grad_records_nothing():
    with paddle.no_grad():
        assert block(leaf()).stop_gradient


def test_a_graph_is_freed_without_the_collector():
    held = []

    class Box:
        def __init__(self, _):
            held.append(weakref.ref(self))

    gc.disable()
    try:
        with paddle.autograd.saved_tensors_hooks(Box, None):
            block(leaf())
        assert held
        assert not any(each() for each in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("changed", [0, 1])
def test_a_change_in_place_is_noticed(changed):
    q = leaf() * 1
    out = ours.attention(q, leaf(), leaf())
    (q, out)[changed].scale_(2.0)
    with pytest.raises(Exception, match="changed in place"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    x = leaf()
    (d_x,) = paddle.grad(block(x).square().sum(), x, create_graph=True)
    assert paddle.allclose(d_x, paddle.to_tensor(gradient(block)), atol=1e-5)
    with pytest.raises(Exception, match="no second derivative"):
        d_x.sum().backward()


def test_decoding_refuses_a_gradient():
    x = leaf()
    with pytest.raises(Exception, match="has no gradient"):
        ours.decode_attention(x[:, :1], x, x).sum().backward()


def test_auto_cast(monkeypatch):
    """Paddle's CPU package ignores auto_cast, so this stands in for its two queries."""
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: True)
    monkeypatch.setattr(paddle, "get_autocast_dtype", lambda: "bfloat16")
    x, others = leaf(), paddle.randn([1, 9, 2, 8])
    out, lse = ours.attention(x, others, others, return_lse=True)
    out.astype("float32").sum().backward()
    assert (out.dtype, lse.dtype, x.grad.dtype) == (paddle.bfloat16, paddle.float32, paddle.float32)
    assert ours.neighborhood_attention(x, x, x, 3).dtype == paddle.bfloat16
    assert ours.attention(*[x.astype("float64")] * 3).dtype == paddle.float64
    assert ours.rms_norm(x).dtype == paddle.float32


def test_a_static_graph_is_refused():
    def norm(x):
        return ours.rms_norm(x)

    with pytest.raises(NotImplementedError, match="dynamic graph mode"):
        paddle.jit.to_static(norm, full_graph=True)(leaf())
