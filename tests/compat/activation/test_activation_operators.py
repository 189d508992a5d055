"""torch.ops._activation."""

import functools

import pytest
import torch

from compat.activation import definitions
from compat.activation.definitions import EPS, assert_rows_close, exact, normal, passes
from tilesieve.compat.activation import ops

WIDTH = 512
ROWS = (2, 7, WIDTH)


def poisoned(*tensors):
    return [torch.full_like(x, torch.nan, memory_format=torch.contiguous_format) for x in tensors]


def truth(name, inputs, d_outs):
    return passes(functools.partial(getattr(definitions, name), eps=EPS), exact(inputs), exact(d_outs))


def test_poly_norm(device):
    d_out, *inputs = normal(ROWS, ROWS, (3,), (1,), device=device, dtype=torch.bfloat16)
    out, *gradients = poisoned(d_out, *inputs)
    assert ops.poly_norm(out, *inputs, EPS) is None
    ops.poly_norm_backward(*gradients, d_out, *inputs[:2], EPS)
    assert_rows_close([out, *gradients], truth("poly_norm", inputs, [d_out]))


def test_fused_mul_poly_norm(device):
    d_out, *inputs = normal(ROWS, ROWS, ROWS, (3,), (1,), device=device, dtype=torch.bfloat16)
    out, *gradients = poisoned(d_out, *inputs)
    ops.fused_mul_poly_norm(out, *inputs, EPS)
    ops.fused_mul_poly_norm_backward(*gradients, d_out, *inputs, EPS)
    assert_rows_close([out, *gradients], truth("fused_mul_poly_norm", inputs, [d_out]))


def test_rms_norm():
    d_out, *inputs = normal(ROWS, ROWS, (WIDTH,))
    given = [ops.rms_norm(*inputs, EPS), *ops.rms_norm_backward(d_out, *inputs, EPS)]
    assert_rows_close(given, truth("rms_norm", inputs, [d_out]))


@pytest.mark.parametrize("sum_is_used", [True, False])
def test_fused_add_rms_norm(sum_is_used):
    d_out, d_sum, x, residual, weight = normal(ROWS, ROWS, ROWS, ROWS, (WIDTH,))
    y, h = ops.fused_add_rms_norm(x, residual, weight, EPS)
    d_x, d_weight = ops.fused_add_rms_norm_backward(d_out, d_sum if sum_is_used else None, h, weight, EPS)
    true = truth("fused_add_rms_norm", [x, residual, weight], [d_out, d_sum * sum_is_used])
    assert_rows_close([y, h, d_x, d_x, d_weight], true)


def test_views_are_read_and_written_where_they_lie():
    x, mul, d_row, parameters = normal((8, 5), (5, 16), (5, 1), (4, 2))
    inputs, d_out = [x.T, mul[:, 8:], parameters[:3, 0], parameters[3:, 0]], d_row.expand(5, 8)
    buffer = torch.full((5, 4, 8), torch.nan)
    out, d_x, d_mul, untouched = buffer.unbind(1)
    gradients = [d_x, d_mul, *poisoned(*inputs[2:])]
    ops.fused_mul_poly_norm(out, *inputs, EPS)
    ops.fused_mul_poly_norm_backward(*gradients, d_out, *inputs, EPS)
    assert_rows_close([out, *gradients], truth("fused_mul_poly_norm", inputs, [d_out]))
    assert untouched.isnan().all()


@pytest.mark.parametrize(
    ("out", "message"),
    [(torch.empty(4, 8), "out has shape"), (torch.empty(5, 8, dtype=torch.half), "out has dtype")],
)
def test_an_output_that_does_not_fit_is_refused(out, message):
    with pytest.raises(ValueError, match=message):
        ops.poly_norm(out, *normal((5, 8), (3,), (1,)), EPS)


@pytest.mark.parametrize("backward", [False, True])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(backward):
    out, factor, x, weight, bias = normal((5, 8), (5, 8), (5, 8), (3,), (1,))
    loss = (factor.requires_grad_() * out).sum()
    if backward:
        ops.poly_norm_backward(out, *poisoned(weight, bias), x, x, weight, EPS)
    else:
        ops.poly_norm(out, x, weight, bias, EPS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


ROW, COLUMNS, POLY, TABLES = (4, 8), (8,), ((3,), (1,)), ((2, 3), (2, 1))
OFFSETS, IDS = torch.tensor([1, 3], dtype=torch.int32), torch.tensor([[0, 1], [1, 1]], dtype=torch.int32)
# Each operator's floating tensors, its other arguments, and whether it is differentiable.
CALLS = {
    "poly_norm": ((ROW, ROW, *POLY), (EPS,), False),
    "poly_norm_backward": ((ROW, *POLY, ROW, ROW, POLY[0]), (EPS,), False),
    "fused_mul_poly_norm": ((ROW, ROW, ROW, *POLY), (EPS,), False),
    "fused_mul_poly_norm_backward": ((ROW, ROW, *POLY, ROW, ROW, ROW, *POLY), (EPS,), False),
    "rms_norm": ((ROW, COLUMNS), (EPS,), True),
    "rms_norm_backward": ((ROW, ROW, COLUMNS), (EPS,), False),
    "fused_add_rms_norm": ((ROW, ROW, COLUMNS), (EPS,), True),
    "fused_add_rms_norm_backward": ((ROW, ROW, ROW, COLUMNS), (EPS,), False),
    "fused_mul_grouped_poly_norm": ((ROW, ROW, *TABLES), (OFFSETS, EPS, 0, torch.arange(4.0), 1.5), True),
    "grouped_poly_norm_forward": ((ROW, ROW, *TABLES), (IDS, None, 2, EPS, 1.5), False),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    shapes, others, differentiable = CALLS[name]
    tensors = [x.requires_grad_(differentiable) for x in normal(*shapes)]
    torch.library.opcheck(getattr(ops, name).default, (*tensors, *others))


def test_compiled_whole():
    def block(x, mul, weight, bias, scale):
        out = torch.empty_like(x)
        ops.fused_mul_poly_norm(out, x, mul, weight, bias, EPS)
        return ops.rms_norm(out, scale, EPS)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = normal(ROW, ROW, *POLY, COLUMNS)
    *operands, scale = exact(inputs)
    true = definitions.rms_norm(definitions.fused_mul_poly_norm(*operands, EPS), scale, EPS)
    assert_rows_close([compiled(*inputs)], [true])
