import pytest
import torch

from compat.natten.definitions import assert_same_passes, attend, bias_of_pairs, normal, window_mask
from tilesieve.compat.natten import functional


def test_rpb_is_indexed_by_the_keys_offset_from_the_query():
    zeros = torch.zeros(1, 1, 3, 3, 8)
    scores = functional.natten2dqkrpb(zeros, zeros, torch.arange(25.0).view(1, 5, 5), 3, 1)
    assert scores.shape == (1, 1, 3, 3, 9)
    assert scores[0, 0].diagonal().T.tolist() == [
        [12, 13, 14, 17, 18, 19, 22, 23, 24],
        [6, 7, 8, 11, 12, 13, 16, 17, 18],
        [0, 1, 2, 5, 6, 7, 10, 11, 12],
    ]


def test_logits_are_unscaled_and_weights_need_no_normalising():
    position = torch.arange(5.0).view(1, 1, 5, 1)
    scores = functional.na1d_qk(torch.ones(1, 1, 5, 2), position.expand(1, 1, 5, 2), 3)
    assert scores[0, 0].tolist() == [[0, 2, 4], [0, 2, 4], [2, 4, 6], [4, 6, 8], [4, 6, 8]]
    assert functional.na1d_av(torch.ones(1, 1, 5, 3), position, 3).flatten().tolist() == [3, 3, 6, 9, 9]


def test_causal_slots_past_the_query_hold_minus_infinity():
    ones = torch.ones(1, 1, 4, 1)
    scores = functional.na1d_qk(ones, ones, 3, is_causal=True)
    assert scores[0, 0].exp().count_nonzero(-1).tolist() == [1, 2, 3, 3]
    assert scores[0, 0, 0].tolist() == [1, -torch.inf, -torch.inf]


def heads_first_definition(q, k, v, visible, bias=0):
    return attend(*(x.movedim(1, -2) for x in (q, k, v)), visible, 1, bias)[0].movedim(-2, 1)


@pytest.mark.parametrize(
    ("grid", "window", "dilation", "causal"),
    [((11,), 5, 2, True), ((5, 7), (5, 3), (1, 2), False), ((4, 3, 5), 3, 1, (True, False, False))],
)
def test_the_halves_make_attention_with_additional_keys(device, grid, window, dilation, causal):
    qk, av = (getattr(functional, f"na{len(grid)}d_{half}") for half in ("qk", "av"))
    near = window_mask(grid, window, 1, dilation, causal)
    visible = torch.cat([near, torch.ones(len(near), 4, dtype=torch.bool)], 1)

    def ours(q, k, v, more_k, more_v):
        return av(qk(q, k, window, dilation, more_k, causal).softmax(-1), v, window, dilation, more_v, causal)

    def definition(q, k, v, more_k, more_v):
        k, v = torch.cat([k.flatten(2, -2), more_k], 2), torch.cat([v.flatten(2, -2), more_v], 2)
        return heads_first_definition(q, k, v, visible)

    assert_same_passes(
        ours, definition, normal(*[(2, 3, *grid, 12)] * 3, *[(2, 3, 4, 12)] * 2, device=device)
    )


@pytest.mark.parametrize(
    ("grid", "arguments", "window", "dilation"),
    [
        ((12,), (5, 2), (5,), (2,)),
        ((6, 7), (3, 2), (3, 3), (2, 2)),
        ((5, 6, 7), (5, 3, 1, 2), (5, 3, 3), (1, 2, 2)),
    ],
)
def test_the_oldest_names_take_their_own_argument_order(grid, arguments, window, dilation):
    qkrpb, qk, av = (getattr(functional, f"natten{len(grid)}d{half}") for half in ("qkrpb", "qk", "av"))
    visible = window_mask(grid, window, 1, dilation)

    def ours(q, k, v, rpb):
        scores = qkrpb(q, k, rpb, *arguments), qk(q, k, *arguments)
        return tuple(av(each.softmax(-1), v, *arguments) for each in scores)

    def definition(q, k, v, rpb):
        biases = bias_of_pairs(rpb, grid, dilation), 0
        return tuple(heads_first_definition(q, k, v, visible, bias) for bias in biases)

    assert_same_passes(ours, definition, normal(*[(1, 2, *grid, 12)] * 3, (2, *(2 * n - 1 for n in window))))


def test_float32_rpb_and_weights_meet_16_bit_tensors_as_under_autocast():
    q, k, v, rpb = normal(*[(1, 2, 9, 8)] * 3, (2, 5))

    def call(q, k, v):
        return functional.natten1dav(functional.natten1dqkrpb(q, k, rpb, 3, 1).float().softmax(-1), v, 3, 1)

    out = call(q.half(), k.half(), v.half())
    torch.testing.assert_close(out, call(q, k, v).half(), atol=1e-2, rtol=1e-2)
    assert torch.autograd.grad(out.sum(), rpb)[0].dtype == torch.float32


def test_shapes_that_do_not_fit_are_refused():
    x = torch.zeros(1, 2, 6, 8)
    with pytest.raises(ValueError, match="must have 5 axes"):
        functional.na2d_qk(query=x, key=x, kernel_size=3)
    with pytest.raises(ValueError, match=r"additional_keys has shape \[1, 1, 2, 8\]"):
        functional.na1d_qk(x, x, 3, additional_keys=torch.zeros(1, 1, 2, 8))
    with pytest.raises(ValueError, match=r"additional_values is torch\.float16"):
        functional.na1d_av(torch.zeros(1, 2, 6, 9), x, 3, additional_values=x.half())
    with pytest.raises(ValueError, match="attn has 4 weights for each query, but must have 3"):
        functional.na1d_av(torch.zeros(1, 2, 6, 4), x, 3)


def test_both_halves_compile_as_one_graph():
    def call(q, k, v, rpb, more):
        scores = functional.na2d_qk(q, k, 3, additional_keys=more, rpb=rpb)
        return functional.na2d_av(scores.softmax(-1), v, 3, additional_values=more)

    inputs = normal(*[(1, 2, 4, 5, 8)] * 3, (2, 5, 5), (1, 2, 3, 8))
    assert_same_passes(torch.compile(call, fullgraph=True, backend="aot_eager"), call, inputs)
