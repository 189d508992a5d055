import numpy as np
import pytest
import torch

import tilesieve
from paddle_front.twins import assert_same, assert_twins, normal, ours, paddle, to_paddle

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def qkv(queries=150, keys=150, dtype=torch.float64, batch=2):
    shapes = (queries, 4, 16), (keys, 2, 16), (keys, 2, 8)
    return [normal(batch, *shape, dtype=dtype) for shape in shapes]


BUILDERS = {
    "lengths": lambda m, t: m.documents([[100, 30, 20], [140]], window=40),
    "a range": lambda m, t: m.documents(range(1, 9), causal=False),
    "offsets": lambda m, t: m.documents(offsets=t([0, 7, 150])),
    "position_ids": lambda m, t: m.documents(position_ids=t([0, 1, 2, 0, 1]), keep=t([True] * 4 + [False])),
    "no documents": lambda m, t: m.documents([], tokens=3),
    "sliding_window": lambda m, t: m.sliding_window(
        150, (9, 3), causal=False, global_tokens=2, query_length=70
    ),
    "prefix_lm": lambda m, t: m.prefix_lm([3, 20], t([50, 100]), device="cpu"),
    "shared_prompt": lambda m, t: m.shared_prompt([[10, 20, 30], [5, 6]]),
    "key_padding": lambda m, t: m.key_padding(lengths=t([150, 3]), causal=True),
    "intervals": lambda m, t: m.intervals(t([[[[3], [2], [4], [9]]]]), causal=True),
    "blocks": lambda m, t: m.blocks(
        t([[[[1, 0], [1, 1]], [[1, 1], [0, 1]]]]),
        m.blocks(t([[[[1, 1], [1, 0]], [[0, 1], [1, 1]], [[1, 1], [1, 1]]]]), tokens=150),
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_masks(name):
    got, expected = (
        BUILDERS[name](ours.masks, paddle.to_tensor),
        BUILDERS[name](tilesieve.masks, torch.tensor),
    )
    assert isinstance(got, ours.masks.Mask)
    assert repr(got) == repr(expected).replace("cuda:0", "cpu")
    assert_same(got.to_dense(), expected.to_dense().cpu())


def test_a_device_may_be_a_place():
    for device in paddle.CPUPlace(), paddle.ones([1]).place, paddle.device("cpu"):
        assert ours.masks.documents([3], device=device).device == "cpu"


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_attention(dtype):
    def code(ts, q, k, v, sink):
        mask = ts.masks.documents([[100, 30, 20], [140]], device="cpu")
        return ts.attention(q, k, v, mask, scale=0.3, sink=sink, softcap=5.0, return_lse=True)

    assert_twins(code, *qkv(dtype=dtype), normal(4, dtype=torch.float32))


@pytest.mark.parametrize("used", [[0], [1]])
@pytest.mark.parametrize("frozen", [(), (0, 3), (0, 1, 2)])
def test_any_subset_of_gradients(frozen, used):
    def code(ts, q, k, v, sink):
        return ts.attention(q, k, v, causal=True, sink=sink, return_lse=True)

    assert_twins(code, *qkv(20, 33), normal(4), frozen=frozen, used=used)


@pytest.mark.parametrize("return_lse", [False, True])
def test_block_maxima_have_no_gradient(return_lse):
    assert_twins(lambda ts, *x: ts.attention(*x, block_maxima=16, return_lse=return_lse), *qkv(9, 40))


def test_fp8():
    q, k, v = (normal(1, 40, 2, 16, dtype=torch.float8_e4m3fn) for _ in range(3))
    factor = torch.tensor([[0.5, 2.0]])
    assert_twins(
        lambda ts, q, k, v, f: ts.attention(q, k, v, descale=(0.5, f, None)), q, k, v, factor, frozen=range(4)
    )


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_tensors(batch, queries, keys):
    assert_twins(lambda ts, *x: ts.attention(*x), *qkv(queries, keys, batch=batch))


def test_slices_of_a_packed_tensor_with_heads_first():
    def code(ts, packed):
        x = packed.permute(0, 2, 1, 3)
        return ts.attention(x[:, 1:, :2], x[:, :, 2:4], x[:, :, 4:, 1::2], causal=True).permute(0, 2, 1, 3)

    assert_twins(code, normal(2, 6, 21, 16))


def test_reversed_views():
    q, k, v = map(to_paddle, qkv(9, 9))
    lengths = paddle.to_tensor([2, 7])[::-1]
    got = ours.attention(q[:, ::-1], k[::-1], v[..., ::-1], ours.masks.documents(lengths))
    expected = ours.attention(q.flip(1), k.flip(0), v.flip(3), ours.masks.documents([7, 2]))
    np.testing.assert_array_equal(got.numpy(), expected.numpy())


def test_decoding():
    def code(ts, q, k, v, sink, lengths, pages):
        options = {"causal": True, "window": 20, "softcap": 4.0, "return_lse": True}
        return ts.decode_attention(q, k, v, lengths=lengths, page_table=pages, sink=sink, **options)

    cache = normal(4, 16, 2, 16), normal(4, 16, 2, 8)
    tables = torch.tensor([30, 5]).int(), torch.tensor([[3, 1], [0, 2]]).int()
    assert_twins(code, normal(2, 2, 4, 16), *cache, normal(4), *tables, frozen=range(4))


def test_merging_with_rows_that_have_no_keys():
    def code(ts, q, k, v):
        parts = [
            ts.attention(q, k[:, s], v[:, s], causal=True, return_lse=True) for s in (slice(4), slice(4, 9))
        ]
        return ts.merge_attentions(*zip(*parts, strict=True))

    assert_twins(code, *qkv(9, 9), tolerance=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: ours.attention(q, q, torch.zeros(1)), TypeError, "v is a torch.Tensor"),
        (lambda q: ours.attention(q, q, q, sink=[0]), TypeError, "sink is a list"),
        (
            lambda q: ours.attention(q, q, q, tilesieve.masks.documents([5])),
            TypeError,
            "tilesieve.paddle.masks",
        ),
        (lambda q: ours.attention(q[0], q, q), ValueError, "q has shape"),
        (lambda q: ours.attention(q, q.astype("float64"), q), ValueError, "float64"),
        (lambda q: ours.attention(q, q, q, ours.masks.documents([6])), ValueError, "mask"),
        (lambda q: ours.attention(q, q.to_sparse_coo(4), q), NotImplementedError, "k is sparse"),
        (lambda q: ours.masks.documents(["a"]), ValueError, "lengths must hold integers"),
        (lambda q: ours.masks.documents([1.5]), ValueError, "lengths"),
        (lambda q: ours.masks.intervals(torch.zeros(1)), TypeError, "bounds is a torch.Tensor"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(paddle.ones([1, 5, 2, 8]))
