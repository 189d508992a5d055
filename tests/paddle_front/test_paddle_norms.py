import pytest
import torch

from paddle_front.twins import assert_twins, learning, normal, ours, paddle

OFFSETS = torch.tensor([2, 2, 9], dtype=torch.int32)

# The code, and the shapes of its parameters. Each takes two tensors of rows first.
NORMS = {
    "rms": (lambda ts, x, _, w: ts.rms_norm(x, w, 1e-3), [(24,)]),
    "rms without a weight": (lambda ts, x, _: ts.rms_norm(x), []),
    "add": (lambda ts, x, y, w: ts.add_rms_norm(x, y, w, 1e-3), [(24,)]),
    "poly": (lambda ts, x, _, w, b: ts.poly_norm(x, w, b, 1e-3), [(3,), (1,)]),
    "gated": (lambda ts, x, y, w, b: ts.gated_poly_norm(x, y, w, b, 1e-3), [(3,), (1,)]),
}


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float64,) * 3,
        (torch.bfloat16,) * 3,
        (torch.float16, torch.float16, torch.float64),
        (torch.bfloat16, torch.float16, torch.bfloat16),
        (torch.float32, torch.float64, torch.float32),
    ],
)
@pytest.mark.parametrize("name", NORMS)
def test_dense_forms(name, dtypes):
    code, shapes = NORMS[name]
    rows = [normal(2, 5, 24, dtype=dtype) for dtype in dtypes[:2]]
    assert_twins(code, *rows, *(normal(*shape, dtype=dtypes[2]) for shape in shapes))


@pytest.mark.parametrize("frozen", [(0, 1), (2,)])
@pytest.mark.parametrize("name", ["add", "gated"])
def test_some_gradients_and_strided_rows(name, frozen):
    code, shapes = NORMS[name]
    inputs = normal(24, 7), normal(7, 30), *(normal(*shape) for shape in shapes)
    assert_twins(lambda ts, x, y, *others: code(ts, x.t(), y[:, 3:27], *others), *inputs, frozen=frozen)


def test_many_axes_and_no_rows():
    assert_twins(lambda ts, x: ts.rms_norm(x[:, :2, :2, :2, :2]), normal(2, 3, 3, 3, 3, 8))
    assert_twins(lambda ts, *inputs: ts.rms_norm(*inputs), normal(0, 8), normal(8))


@pytest.mark.parametrize("used", [[0], [1]])
def test_either_result_of_the_add_alone(used):
    assert_twins(NORMS["add"][0], normal(5, 24), normal(5, 24), normal(24), used=used)


def test_the_two_gradients_of_the_add_accumulate_apart():
    x, residual = learning(paddle.randn([3, 8])), learning(paddle.randn([3, 8]))
    ours.add_rms_norm(x, residual)[0].exp().sum().backward()
    before = residual.grad.tolist()
    x.sum().backward()
    x.grad.scale_(2.0)
    assert residual.grad.tolist() == before


def test_grouped_by_offsets():
    def code(ts, x, mul, weight, bias, scores, offsets):
        return ts.grouped_poly_norm(
            x, mul, weight, bias, offsets=offsets, first_expert=1, scores=scores, clamp=1.5
        )

    assert_twins(code, normal(10, 24), normal(10, 24), normal(4, 3), normal(4), normal(10).float(), OFFSETS)


def test_grouped_by_ids():
    def code(ts, x, mul, weight, bias, ids, expert_map):
        return ts.grouped_poly_norm(x, mul, weight, bias, ids=ids, expert_map=expert_map)

    routing = torch.tensor([2, -1, 0, 1]), torch.tensor([1, -1, 0])
    assert_twins(code, normal(4, 24), normal(4, 24), normal(2, 3), normal(2), *routing, frozen=range(4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours.rms_norm(None), TypeError, "x is a NoneType"),
        (lambda x: ours.rms_norm(x, x), ValueError, "weight"),
        (lambda x: ours.add_rms_norm(x, x[:1]), ValueError, "residual"),
        (lambda x: ours.grouped_poly_norm(x, x, x, x), ValueError, "exactly one of offsets and ids"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(paddle.ones([2, 3]))
