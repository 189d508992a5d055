"""Padded and packed batches, forward and backward."""

import pytest
import torch
import transformers

from integrations.tiny_models import (
    MAIN_FAMILIES,
    assert_logits_match,
    assert_matches_eager,
    each_document_alone,
    eager_copy,
    positions_of,
    random_ids,
    tiny_model,
    worst_row,
)

LENGTHS = [37, 1, 1, 95, 16]
TOKENS = sum(LENGTHS)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_padding_on_either_side_and_in_the_middle(family, device):
    ids = random_ids(4, TOKENS, device)
    keep = torch.ones_like(ids)
    keep[1, :131] = keep[2, 70:] = keep[3, 20:25] = 0
    assert_matches_eager(
        tiny_model(family, device), lambda model: model(ids, attention_mask=keep).logits[keep == 1]
    )


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_packed_documents_match_each_alone(family, device):
    ids, positions = random_ids(1, TOKENS, device), positions_of(LENGTHS, device)[None]
    assert_matches_eager(
        tiny_model(family, device),
        lambda model: model(ids, position_ids=positions, use_cache=False).logits,
        each_document_alone(ids, LENGTHS),
    )


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "llama4_text"])
def test_plain_batch(family):
    assert_matches_eager(tiny_model(family), lambda model: model(random_ids(2, 40)).logits)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("use_cache", [False, True])
def test_each_row_has_its_own_documents(family, use_cache):
    model, ids, lengths = tiny_model(family), random_ids(2, 30), [7, 23, 20, 1, 9]
    logits = model(ids, position_ids=positions_of(lengths).view(2, 30), use_cache=use_cache).logits
    assert_logits_match(logits.flatten(0, 1), model, each_document_alone(ids, lengths))


def test_position_ids_need_not_start_at_zero():
    model, ids, lengths = tiny_model("llama"), random_ids(1, 30), [7, 14, 9]
    positions = torch.cat([torch.arange(40, 47), torch.arange(2, 16), torch.arange(5, 14)])
    logits = model(ids, position_ids=positions[None]).logits[0]
    assert_logits_match(logits, model, each_document_alone(ids, lengths))


@pytest.mark.parametrize("padding_position", [0, 1, 500])
def test_packed_rows_may_be_padded(padding_position):
    model, ids, lengths = tiny_model("gemma2"), random_ids(2, 30), [5, 18, 14, 9]
    keep = torch.ones_like(ids, dtype=torch.bool)
    keep[0, :7] = keep[1, 23:] = False
    positions = torch.full_like(ids, padding_position).masked_scatter(keep, positions_of(lengths))
    logits = model(ids, attention_mask=keep, position_ids=positions).logits[keep]
    assert_logits_match(logits, model, each_document_alone(ids[keep], lengths))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_flattening_collator(family):
    model, ids, lengths = tiny_model(family), random_ids(1, 30), [7, 14, 9]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": piece.tolist()} for piece in ids[0].split(lengths)])
    assert_logits_match(model(**batch).logits[0], model, each_document_alone(ids, lengths))


@pytest.mark.parametrize("offsets", [[0, 7, 20, 29, 40], [0, 7, 7, 20, 29]])
def test_cumulative_lengths_alone_separate_documents(offsets):
    # Rotary embeddings are relative, so position ids that run on across documents change nothing.
    model, ids, offsets = tiny_model("mistral"), random_ids(2, 20), torch.tensor(offsets, dtype=torch.int32)
    logits = model(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets.clone()).logits
    assert_logits_match(logits.flatten(0, 1), model, each_document_alone(ids, [7, 13, 9, 11]))


def test_seq_idx_alone_separates_documents():
    model, ids = tiny_model("llama"), random_ids(1, 20)
    logits = model(ids, seq_idx=torch.tensor([[3] * 7 + [0] * 13], dtype=torch.int32)).logits[0]
    assert_logits_match(logits, model, each_document_alone(ids, [7, 13]))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_is_causal_false_makes_attention_two_sided(family):
    ids = random_ids(2, 40)
    keep = torch.arange(40) < torch.tensor([[40], [29]])
    assert_matches_eager(
        tiny_model(family), lambda model: model(ids, attention_mask=keep, is_causal=False).logits[keep]
    )


def test_encoder_and_cross_attention():
    config = transformers.BartConfig(
        vocab_size=97,
        d_model=64,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        init_std=0.2,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="tilesieve").eval()
    keep = torch.arange(20) < torch.tensor([[20], [11]])

    def run(model):
        return model(random_ids(2, 20), attention_mask=keep, decoder_input_ids=random_ids(2, 9)).logits

    assert_logits_match(run(model), model, run)


def test_autocast_with_float32_weights(device):
    ids, positions = random_ids(1, TOKENS, device), positions_of(LENGTHS, device)[None]
    model = tiny_model("llama", device).float()
    truth = each_document_alone(ids, LENGTHS)(eager_copy(model))
    with torch.autocast(ids.device.type, torch.bfloat16):
        rounded = each_document_alone(ids, LENGTHS)(eager_copy(model))
        logits = model(ids, position_ids=positions).logits[0]
    assert worst_row(logits, truth) <= 3 * worst_row(rounded, truth)


@pytest.mark.parametrize(
    ("family", "layer_types"), [("llama", 1), ("mistral", 1), ("gemma2", 2), ("gpt_oss", 2)]
)
def test_one_mask_a_step_for_each_layer_type(family, layer_types, prepared_masks):
    model, ids = tiny_model(family, layers=4).train(), random_ids(1, 30)
    for step, lengths in enumerate([[10, 20], [25, 5]], start=1):
        model(ids, position_ids=positions_of(lengths)[None], labels=ids).loss.backward()
        assert len(prepared_masks) == step * layer_types


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_reuses_the_masks(reentrant, prepared_masks):
    model, ids, lengths = tiny_model("gpt_oss", layers=4).train(), random_ids(1, 40), [25, 15]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches_eager(
        model,
        lambda model: model(ids, position_ids=positions_of(lengths)[None]).logits,
        lambda model: each_document_alone(ids, lengths)(model.eval()),
    )
    assert len(prepared_masks) == 2


def test_compiled_model_follows_new_documents():
    model, ids = tiny_model("mistral").train(), random_ids(1, 40)
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, backend="aot_eager")
    for lengths in ([25, 15], [3, 30, 7]):
        assert_matches_eager(
            model,
            lambda _, lengths=lengths: compiled(ids, position_ids=positions_of(lengths)[None]).logits,
            lambda model, lengths=lengths: each_document_alone(ids, lengths)(model.eval()),
        )
