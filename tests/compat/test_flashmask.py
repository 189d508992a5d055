import inspect

import pytest
import torch

from attention import reference
from tilesieve.compat import flashmask
from tilesieve.compat.flashmask.frontend.torch import flashmask_attention

BATCH, HEADS, KV_HEADS, SIZE = 2, 4, 2, 64


def inputs(queries=6, keys=6, device="cpu", dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = [(queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS)]
    return [torch.randn(BATCH, *shape, SIZE).to(device, dtype).requires_grad_() for shape in shapes]


def hidden_pairs(indices, causal, queries, keys):
    """FlashMask's definition, written out."""
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    hidden = (j > i + keys - queries) & causal
    if indices is None:
        return hidden[None, None]
    bounds = indices[:, :, None].unbind(-1)
    match causal, bounds:
        case True, (start,):
            return hidden | (i >= start)
        case True, (start, end):
            return hidden | ((start <= i) & (i < end))
        case False, (start, end):
            return (i >= start) | (i < end)
    return ((bounds[0] <= i) & (i < bounds[1])) | ((bounds[2] <= i) & (i < bounds[3]))


def outside_window(queries, keys, left, right):
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    left, right = (queries + keys if side is None else side for side in (left, right))
    return ((ahead < -left) | (ahead > right))[None, None]


def check_both_passes(q, k, v, hidden, **options):
    def ours(q, k, v, sink):
        return flashmask_attention(q, k, v, **options, return_lse=True)

    d_out = torch.randn(*q.shape[:3], v.shape[3]).to(q)
    results = reference.differentiate(ours, q, k, v, d_out=d_out)
    reference.check(results, q.detach(), k.detach(), v.detach(), ~hidden.to(q.device), d_out=d_out)


@pytest.mark.parametrize(
    ("causal", "n", "mask_heads", "queries", "keys"),
    [
        (False, None, None, 70, 150),
        (True, None, None, 150, 70),
        (True, 1, 1, 70, 150),
        (True, 2, KV_HEADS, 150, 70),
        (False, 2, KV_HEADS, 150, 150),
        (False, 4, 1, 150, 131),
    ],
)
def test_every_form_of_mask_forward_and_backward(causal, n, mask_heads, queries, keys, device):
    q, k, v = inputs(queries, keys, device)
    sink, d_out = torch.randn(HEADS).to(device), torch.randn(q.shape).to(q)
    indices = n and torch.randint(0, queries + 2, (BATCH, mask_heads, keys, n), dtype=torch.int32)
    visible = ~hidden_pairs(indices, causal, queries, keys).to(device)
    indices = n and indices.to(device)

    def ours(q, k, v, sink):
        return flashmask_attention(
            q, k, v, indices, causal=causal, softmax_scale=0.2, learnable_sink=sink, return_lse=True
        )

    results = reference.differentiate(ours, q, k, v, sink=sink, d_out=d_out)
    assert (results["out"].dtype, results["lse"].dtype) == (torch.bfloat16, torch.float32)
    reference.check(results, q.detach(), k.detach(), v.detach(), visible, scale=0.2, sink=sink, d_out=d_out)


@pytest.mark.parametrize(
    ("size", "value_size"), [(8, 128), (80, 80), (192, 128), (256, 256), (512, 512), (576, 512)]
)
def test_flashmasks_head_sizes(device, size, value_size):
    q, k, v = (torch.randn(1, 140, 2, n).to(device, torch.bfloat16) for n in (size, size, value_size))
    indices = torch.randint(0, 142, (1, 1, 140, 2), dtype=torch.int32)
    hidden = hidden_pairs(indices, True, 140, 140)
    check_both_passes(q, k, v, hidden, startend_row_indices=indices.to(device), causal=True)


@pytest.mark.parametrize("size", [512, 576])
def test_a_buffer_that_is_both_keys_and_values_gets_both_gradients(device, size):
    q, kv = (torch.randn(1, 40, heads, size).to(device, torch.bfloat16).requires_grad_() for heads in (2, 1))
    k, v = (x.detach().clone().requires_grad_() for x in (kv, kv[..., :512]))
    flashmask_attention(q, k, v, causal=True).sum().backward()
    flashmask_attention(q, kv, kv[..., :512], causal=True).sum().backward()
    torch.testing.assert_close(kv.grad, k.grad + torch.nn.functional.pad(v.grad, (0, size - 512)))


@pytest.mark.parametrize(
    ("causal", "window_size", "left", "right"),
    [(False, 7, 7, 7), (False, (0, 30), 0, 30), (True, (9, 4), 9, 0)],
)
def test_version_3s_window_includes_both_ends(device, causal, window_size, left, right):
    hidden = outside_window(150, 150, left, right)
    check_both_passes(*inputs(150, 150, device), hidden, causal=causal, window_size=window_size)


def test_version_3s_block_mask_hides_squares_beside_the_columns(device):
    q, k, v = inputs(200, 300, device)
    indices = torch.randint(100, 202, (BATCH, KV_HEADS, 300, 1), dtype=torch.int32)
    keep = torch.randint(0, 2, (BATCH, KV_HEADS, 2, 3), dtype=torch.int32)
    squares = keep.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :200, :300]
    hidden = hidden_pairs(indices, True, 200, 300) | (squares == 0)
    options = {"startend_row_indices": indices.to(device), "block_mask": keep.to(device)}
    check_both_passes(q, k, v, hidden, causal=True, **options)


def test_causal_documents_example():
    q, v = torch.zeros(1, 4, 1, 4), torch.eye(4).view(1, 4, 1, 4)
    out = flashmask_attention(
        q, q, v, torch.tensor([2, 2, 4, 4], dtype=torch.int32).view(1, 1, 4, 1), causal=True
    )
    assert out[0, :, 0].tolist() == [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0, 0, 0.5, 0.5]]


def test_signature_is_flashmasks_with_two_keywords_from_version_3():
    parameters = inspect.signature(flashmask_attention).parameters.values()
    assert str(
        inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    ) == (
        "(q, k, v, startend_row_indices=None, *, causal=False, softmax_scale=None, learnable_sink=None, "
        "return_lse=False, group=None, window_size=None, block_mask=None)"
    )


def test_lse_is_not_differentiable():
    out, lse = flashmask_attention(*inputs(), return_lse=True)
    assert out.requires_grad
    assert not lse.requires_grad


def test_only_requested_gradients_are_made():
    q, k, v = inputs()
    flashmask_attention(q.requires_grad_(False), k, v.requires_grad_(False)).sum().backward()
    assert [tensor.grad is not None for tensor in (q, k, v)] == [False, True, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_sink_of_any_dtype_gets_its_gradient_in_that_dtype(dtype):
    sink = torch.zeros(HEADS, dtype=dtype, requires_grad=True)
    flashmask_attention(*inputs(), learnable_sink=sink).sum().backward()
    assert sink.grad.dtype == dtype
    assert sink.grad.ne(0).all()


def test_autocast_leaves_the_dtype_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert flashmask_attention(*inputs(dtype=torch.float16)).dtype == torch.float16


def test_group_of_one_acts_as_none():
    alone = torch.distributed.ProcessGroup(0, 1)
    assert flashmask_attention(*inputs(), group=alone).equal(flashmask_attention(*inputs()))


def indices_of(*shape, dtype=torch.int32):
    return {"startend_row_indices": torch.zeros(shape, dtype=dtype)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (indices_of(1, 1, 6, 2), r"startend_row_indices .* got \[1, 1, 6, 2\]"),
        (indices_of(BATCH, HEADS, 6, 2), r"startend_row_indices .* \[2, 1 or 2, 6, n\]"),
        (indices_of(BATCH, 1, 5, 2), r"startend_row_indices .* got \[2, 1, 5, 2\]"),
        (indices_of(BATCH, 6, 2), "startend_row_indices must have 4 axes"),
        (indices_of(BATCH, 1, 6, 2, dtype=torch.int64), "startend_row_indices must be int32"),
        (indices_of(BATCH, 1, 6, 1), "startend_row_indices .* 2 or 4"),
        (indices_of(BATCH, 1, 6, 4) | {"causal": True}, "startend_row_indices .* 1 or 2"),
        ({"startend_row_indices": [1, 2]}, r"startend_row_indices must be a torch\.Tensor"),
        ({"q": torch.zeros(6, HEADS, SIZE)}, "q must have 4 axes"),
        ({"q": torch.zeros(BATCH, 6, 3, SIZE, dtype=torch.bfloat16)}, "heads"),
        ({"k": torch.zeros(BATCH, 6, KV_HEADS, SIZE, dtype=torch.float16)}, "float16"),
        ({"learnable_sink": torch.zeros(HEADS + 1)}, "sink"),
        ({"q": torch.zeros(BATCH, 6, HEADS, SIZE).to(torch.float8_e4m3fn)}, "q must be float16 or bfloat16"),
        (indices_of(BATCH, 1, 6, 2) | {"window_size": 2}, "exclude each other"),
        ({"window_size": -1}, "window_size must .* got -1"),
        ({"window_size": (1, 2, 3)}, "a number or a pair"),
        ({"window_size": 2, "q": torch.zeros(BATCH, 5, HEADS, SIZE)}, "as many queries as keys"),
        ({"block_mask": torch.ones(BATCH, 1, 1, 1)}, "block_mask needs"),
        ({"block_mask": torch.ones(BATCH, 2, 1, 1).int(), "window_size": 2}, r"block_mask .* \[2, 1, 1, 1\]"),
    ],
)
def test_invalid_input_raises_assertion_error(changes, message):
    with pytest.raises(AssertionError, match=message):
        flashmask_attention(**dict(zip("qkv", inputs(), strict=True)) | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 64), (torch.bfloat16, 192), (torch.bfloat16, 60)]
)
def test_the_gpu_refuses_what_flashmask_does(dtype, size):
    q = torch.zeros(1, 4, 1, size, dtype=dtype, device="cuda")
    with pytest.raises(AssertionError, match="float32" if dtype == torch.float32 else str(size)):
        flashmask_attention(q, q, q)


def test_compiles_to_one_graph():
    indices = torch.full((BATCH, 1, 6, 1), 4, dtype=torch.int32)
    compiled = torch.compile(flashmask.flashmask_attention, fullgraph=True, backend="aot_eager")
    assert compiled(*inputs(), indices, causal=True).equal(
        flashmask_attention(*inputs(), indices, causal=True)
    )


def test_dispatcher_passes_arguments_on_untranslated():
    q, k, v = inputs()
    out, _ = flashmask.flashmask_attention(query=q, key=k, value=v, causal=True, return_lse=True)
    assert out.equal(flashmask_attention(q, k, v, causal=True))
    with pytest.raises(TypeError, match="return_softmax_lse"):
        flashmask.flashmask_attention(q, k, v, return_softmax_lse=True)


def test_dispatcher_refuses_other_types():
    with pytest.raises(TypeError, match=r"query must be a torch\.Tensor or a paddle\.Tensor, got list"):
        flashmask.flashmask_attention([], [], [])
