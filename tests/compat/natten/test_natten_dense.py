import pytest
import torch

from compat.natten.definitions import assert_same_passes, attend, normal
from tilesieve.compat import natten
from tilesieve.compat.natten.utils.varlen import generate_varlen_parameters

QUERY_LENGTHS, KEY_LENGTHS = [5, 0, 3, 9], [2, 4, 7, 9]


def qkv(queries, keys, batch=1, device="cpu"):
    return normal((batch, queries, 4, 32), (batch, keys, 2, 32), (batch, keys, 2, 32), device=device)


def pairs(queries, keys, causal):
    every = torch.ones(queries, keys, dtype=torch.bool)
    return every.tril() if causal else every


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(7, 11, False), (9, 9, True), (5, 140, True), (140, 5, True)]
)
def test_causality_is_anchored_top_left(device, queries, keys, causal):
    assert_same_passes(
        lambda *x: natten.attention(*x, causal, 0.4, return_lse=True),
        lambda *x: attend(*x, pairs(queries, keys, causal), 0.4),
        qkv(queries, keys, 2, device),
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["lengths", "offsets"])
def test_packed_sequences_see_only_themselves_and_the_rest_gives_zeros(device, form, causal):
    lengths = int32(QUERY_LENGTHS, device), int32(KEY_LENGTHS, device)
    visible = torch.block_diag(
        *(pairs(*sizes, causal) for sizes in zip(QUERY_LENGTHS, KEY_LENGTHS, strict=True))
    )

    def ours(*x):
        given = lengths if form == "lengths" else (None, None, *generate_varlen_parameters(*x, *lengths))
        return natten.attention(*x, causal, None, *given, return_lse=True)

    def definition(q, k, v):
        results = attend(q[:, :17], k[:, :22], v[:, :22], visible)
        return tuple(torch.cat([x, torch.zeros_like(x[:, :3])], 1) for x in results)

    assert_same_passes(ours, definition, qkv(20, 26, device=device))


def test_keys_after_the_last_sequence_may_hold_nan():
    q, k, v = (x.detach() for x in qkv(4, 6))
    k[:, 4:] = v[:, 4:] = torch.nan
    out = natten.attention(q, k, v, seqlens_Q=int32([4]), seqlens_KV=int32([4]))
    torch.testing.assert_close(out, natten.attention(q, k[:, :4], v[:, :4]))


def test_sequences_that_are_all_empty_give_zeros():
    offsets = int32([0, 0, 0])
    out, lse = natten.attention(*qkv(3, 3), True, None, None, None, offsets, offsets, 0, 0, return_lse=True)
    assert not out.any()
    assert not lse.any()


def test_lengths_become_offsets_and_maxima():
    inputs = qkv(17, 22)
    first, second, *maxima = generate_varlen_parameters(*inputs, int32([5, 12]), int32([15, 7]))
    assert (first.tolist(), second.tolist(), maxima) == ([0, 5, 17], [0, 15, 22], [12, 15])
    assert first.dtype == second.dtype == torch.int32
    assert generate_varlen_parameters(*inputs) == (None, None, 0, 0)


OFFSETS = {"cumulative_seqlen_Q": int32([0, 4]), "cumulative_seqlen_KV": int32([0, 4])}


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (2, {"seqlens_Q": int32([4]), "seqlens_KV": int32([4])}, "batch of 1"),
        (1, {"seqlens_Q": int32([4])}, "both seqlens_Q and seqlens_KV"),
        (1, {"seqlens_Q": torch.tensor([4]), "seqlens_KV": int32([4])}, "int32"),
        (1, {"seqlens_Q": int32([2, 2]), "seqlens_KV": int32([4])}, "2 and 1 entries"),
        (1, OFFSETS, "need max_seqlen_Q"),
        (1, {**OFFSETS, "max_seqlen_Q": 4, "max_seqlen_KV": 0}, "both be 0"),
        (1, {"max_seqlen_Q": 4, "max_seqlen_KV": 4}, "need cumulative_seqlen_Q"),
        (1, {"kv_tile_size": 64}, "q_tile_size"),
    ],
)
def test_bad_lengths_are_refused(batch, options, message):
    with pytest.raises(ValueError, match=message):
        natten.attention(*qkv(4, 4, batch), **options)


def merged_parts(q, k, v, **flags):
    parts = [natten.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in ((0, 2), (2, 3), (3, 9))]
    return natten.merge_attentions([out for out, _ in parts], [lse for _, lse in parts], **flags)


@pytest.mark.parametrize("fix", [True, False])
def test_merged_parts_equal_the_whole_in_both_passes(device, fix):
    assert_same_passes(
        lambda *x: merged_parts(*x, use_autograd_fix=fix),
        lambda *x: attend(*x, pairs(6, 9, False)),
        qkv(6, 9, 2, device),
    )


def test_a_merge_has_the_dtype_of_the_first_output():
    ones, lse = torch.ones(1, 2, 1, 4), torch.zeros(1, 2, 1)
    out, merged_lse = natten.merge_attentions([ones.half(), 3 * ones], [lse, lse.half()])
    torch.testing.assert_close((out, merged_lse), (2 * ones.half(), (lse + 2).log()))


OUT, LSE = torch.zeros(1, 3, 2, 4), torch.zeros(1, 3, 2)


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([OUT], [LSE], "at least 2"),
        ([OUT, OUT], [LSE] * 3, "as many of each"),
        ([OUT, OUT[0]], [LSE, LSE], r"outputs\[1\] .* 4 axes"),
        ([OUT, OUT], [LSE, LSE.mT], "must have"),
        ([OUT, OUT.mT.contiguous().mT], [LSE, LSE], "contiguous"),
        ([OUT, OUT.clone().requires_grad_()], [LSE, LSE], "requires gradients"),
    ],
)
def test_bad_merges_are_refused(outputs, lses, message):
    with pytest.raises(ValueError, match=message):
        natten.merge_attentions(outputs, lses)


def test_every_form_compiles_as_one_graph():
    lengths, offsets = int32([2, 3]), int32([0, 4, 6])

    def call(*x):
        return (
            natten.attention(*x, is_causal=True, backend="hopper-fmha"),
            natten.attention(*x, True, seqlens_Q=lengths, seqlens_KV=lengths),
            *natten.attention(*x, False, None, None, None, offsets, offsets, 4, 4, return_lse=True),
            *merged_parts(*x),
        )

    assert_same_passes(torch.compile(call, fullgraph=True, backend="aot_eager"), call, qkv(6, 9))


def test_lengths_are_not_read_back_while_compiling(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with pytest.raises(RuntimeError, match=r"outside torch\.compile"):
        generate_varlen_parameters(*qkv(4, 4), int32([4]), int32([4]))
