import pytest
import torch

from paddle_front.twins import assert_twins, learning, normal, ours, paddle, to_paddle, values

CASES = [
    ((11,), {"window": 4, "causal": True}),
    ((6, 7), {"window": (3, 2), "dilation": (2, 1), "stride": (1, 2)}),
    ((3, 4, 5), {"window": (2, 3, 3), "causal": (True, False, False)}),
]


def bias_for(window, heads=2):
    return normal(heads, *(2 * each - 1 for each in (window if isinstance(window, tuple) else [window])))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("grid", "options"), CASES)
def test_fused(grid, options, dtype):
    def code(ts, q, k, v, *others):
        names = "bias", "extra_k", "extra_v", "key_mask", "extra_mask"
        named = dict(zip(names, others, strict=True))
        return ts.neighborhood_attention(q, k, v, scale=0.4, return_lse=True, **named, **options)

    q, k, v = (normal(2, *grid, *shape, dtype=dtype) for shape in ((2, 8), (1, 8), (1, 4)))
    extras = normal(2, 3, 1, 8, dtype=dtype), normal(2, 3, 1, 4, dtype=dtype)
    masks = normal(2, *grid) > -1, normal(2, 3) > -1
    assert_twins(code, q, k, v, bias_for(options["window"]), *extras, *masks)


def test_a_cropped_grid():
    def code(ts, x):
        return ts.neighborhood_attention(x[:, 1:, :5, :1], x[:, 1:, 1:, 1:2], x[:, :4, :5, 2:], 3)

    assert_twins(code, normal(1, 5, 6, 3, 8))


@pytest.mark.parametrize(("grid", "options"), CASES)
def test_unfused(grid, options):
    def code(ts, q, k, v, bias, weights):
        return ts.neighborhood_scores(q, k, bias=bias, **options), ts.neighborhood_sum(weights, v, **options)

    slots = torch.tensor(options["window"]).prod()
    qkv = [normal(2, *grid, 2, 8) for _ in range(3)]
    assert_twins(code, *qkv, bias_for(options["window"]), normal(2, *grid, 2, slots), tolerance=1e-12)


def test_unfused_scores_in_bfloat16():
    q, k = (normal(1, 9, 2, 8, dtype=torch.bfloat16) for _ in range(2))
    assert_twins(
        lambda ts, q, k, b: ts.neighborhood_scores(q, k, 3, bias=b), q, k, bias_for(3), tolerance=1e-5
    )


def test_unfused_has_a_second_derivative():
    q, k = (learning(to_paddle(normal(1, 9, 1, 4))) for _ in range(2))
    ones = paddle.ones([1, 9, 1, 3], "float64")
    (d_q,) = paddle.grad(ours.neighborhood_scores(q, k, 3), q, ones, create_graph=True)
    (got,) = paddle.grad(d_q.sum(), k)
    assert (values(got)[0, :, 0, 0] == [2, 3, 4, 3, 3, 3, 4, 3, 2]).all()  # how many queries see each key


def test_joint():
    def code(ts, *tensors):
        return ts.joint_attention(*tensors[:6], (3, 2), text_mask=tensors[6], dilation=(1, 2), scale=0.2)

    visual, text = [normal(2, 4, 5, 2, 8) for _ in range(3)], [normal(2, 3, 2, 8) for _ in range(3)]
    assert_twins(code, *visual, *text, torch.tensor([[True, True, False], [False] * 3]), tolerance=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.neighborhood_attention(x, x.permute(0, 2, 1, 3, 4), x, 2), "k has the grid"),
        (lambda x: ours.neighborhood_attention(x, x, x, 5), "window"),
        (
            lambda x: ours.neighborhood_attention(x, x, x, 2, key_mask=paddle.ones([1, 3, 2], "bool")),
            "key_mask",
        ),
        (lambda x: ours.neighborhood_scores(x, x, -2), "window"),
        (lambda x: ours.neighborhood_scores(x, x, 2, bias=x), "bias has shape"),
        (lambda x: ours.joint_attention(x, x, x, x, x, x, 2), "text_q has shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(paddle.ones([1, 2, 3, 1, 8]))
