"""Whatever transformers passes is honoured or refused by name."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

from integrations.tiny_models import (
    assert_logits_match,
    assert_matches_eager,
    positions_of,
    random_ids,
    tiny_model,
)

TOKENS = 24
ROWS, KEYS = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
CAUSAL = KEYS <= ROWS
# A prompt of 6 tokens with answers of 10 and 8: the first answer is hidden above and below itself.
SHARED_PROMPT = CAUSAL & ((KEYS < 6) | ((KEYS < 16) == (ROWS < 16)))
OFFSETS = torch.tensor([0, 10, TOKENS])

attend = transformers.AttentionInterface()["tilesieve"]


def as_bias(visible, hidden=-torch.inf):
    return torch.where(visible, 0.0, hidden)


def seen_pairs(mask, queries=TOKENS, batch=1, device="cpu", module=None, **arguments):
    """With equal scores and one-hot values, a row of the output is positive at the keys that it sees."""
    q = torch.zeros(batch, 1, queries, 64, device=device, dtype=torch.bfloat16)
    v = torch.eye(TOKENS, 64, device=device, dtype=torch.bfloat16).expand(batch, 1, -1, -1)
    out, _ = attend(module, q, torch.zeros_like(v), v, mask, **arguments)
    return out[:, :, 0, :TOKENS] > 0


def causal_mask(batch=1, device="cpu", attention_mask=None, **arguments):
    config = transformers.LlamaConfig(attn_implementation="tilesieve")
    embeddings = torch.empty(batch, TOKENS, 0, device=device)
    return masking_utils.create_causal_mask(config, embeddings, attention_mask, None, **arguments)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_4d_mask_is_the_whole_pattern(hidden, prepared_masks):
    ids, bias = random_ids(2, TOKENS), as_bias(SHARED_PROMPT, hidden)[None, None]
    positions = torch.cat([torch.arange(16), torch.arange(6, 14)])[None]
    assert_matches_eager(
        tiny_model("gemma2"), lambda model: model(ids, attention_mask=bias, position_ids=positions).logits
    )
    assert len(prepared_masks) == 1


def test_boolean_4d_mask_for_each_entry_and_head(device):
    model, ids = tiny_model("llama", device), random_ids(2, TOKENS, device)
    visible = ((ROWS - KEYS).abs() <= torch.arange(8).view(2, 4, 1, 1)).to(device)
    assert_logits_match(
        model(ids, attention_mask=visible).logits,
        model,
        lambda eager: eager(ids, attention_mask=as_bias(visible).to(eager.dtype)).logits,
    )


def test_4d_mask_of_one_row_holds_for_every_query():
    assert seen_pairs((KEYS % 3 > 0).view(1, 1, 1, TOKENS))[0].equal((KEYS % 3 > 0).expand(TOKENS, -1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_4d_mask_changed_in_place_is_read_again(mode):
    with mode():
        visible = CAUSAL.clone()[None, None]
        assert seen_pairs(visible)[0].equal(CAUSAL)
        visible.copy_(SHARED_PROMPT)
        assert seen_pairs(visible)[0].equal(SHARED_PROMPT)


@pytest.mark.parametrize(
    ("overlay", "expected"),
    [
        ({"or_mask_function": lambda b, h, i, j: j < 5}, CAUSAL | (KEYS < 5)),
        ({"and_mask_function": lambda b, h, i, j: i - j < 4}, CAUSAL & (ROWS - KEYS < 4)),
        (
            {"block_sequence_ids": torch.where(KEYS // 6 == 1, 0, -1)[None]},
            CAUSAL | ((ROWS // 6 == 1) & (KEYS // 6 == 1)),
        ),
    ],
    ids=["or", "and", "blocks"],
)
def test_custom_mask_functions_combine_with_padding_and_packing(overlay, expected):
    keep = KEYS < 21
    mask = causal_mask(attention_mask=keep[None], **overlay)
    seen = seen_pairs(mask, position_ids=positions_of([14, 10])[None])
    assert seen[0].equal(expected & keep & ((ROWS < 14) == (KEYS < 14)))


def test_mask_function_beyond_two_intervals_is_refused():
    mask = causal_mask(and_mask_function=lambda b, h, i, j: (i - j) % 2 == 0)
    with pytest.raises(NotImplementedError, match=r"mask function hides key 0 .* more than two runs"):
        seen_pairs(mask)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"is_causal": True}, CAUSAL),
        ({"is_causal": False}, torch.ones_like(CAUSAL)),
        ({"is_causal": True, "queries": 5}, CAUSAL[-5:]),
        ({"is_causal": True, "sliding_window": 3, "queries": 5}, (CAUSAL & (ROWS - KEYS < 3))[-5:]),
        ({"is_causal": False, "sliding_window": 3}, (ROWS - KEYS).abs() < 3),
        (
            {"is_causal": False, "cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
            (ROWS < 10) == (KEYS < 10),
        ),
        (
            {"is_causal": True, "position_ids": positions_of([10, 14])[None]},
            CAUSAL & ((ROWS < 10) == (KEYS < 10)),
        ),
        ({"is_causal": True, "position_ids": torch.zeros(3, 1, TOKENS, dtype=torch.long)}, CAUSAL),
    ],
)
def test_without_a_mask_the_arguments_give_the_pattern(arguments, expected):
    assert seen_pairs(None, **arguments)[0].equal(expected)


def test_without_a_mask_the_module_says_whether_it_is_causal():
    module = torch.nn.Module()
    module.is_causal = False
    assert seen_pairs(None, module=module).all()


class RecordOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "packing",
    [{"position_ids": positions_of([10, 14])[None]}, {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}],
    ids=["position ids", "cumulative lengths"],
)
def test_padding_and_packing_read_nothing_back(packing, device):
    keep = (KEYS >= 2)[None].to(device)
    packing = {name: tensor.to(device) for name, tensor in packing.items()}
    with RecordOperators() as operators:
        seen = seen_pairs(causal_mask(device=device, attention_mask=keep), device=device, **packing)
    assert not operators.names & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"}
    assert seen[0].cpu().equal(CAUSAL & (KEYS >= 2) & ((ROWS < 10) == (KEYS < 10)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_padding_and_packing_never_wait_for_the_gpu():
    keep, positions = (KEYS >= 2)[None].cuda(), positions_of([10, 14], "cuda")[None]
    q = torch.zeros(1, 1, TOKENS, 64, device="cuda", dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _ = attend(
            None, q, q, q + 1, causal_mask(device="cuda", attention_mask=keep), position_ids=positions
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(out[0, :, 0, 0], keep[0].bfloat16())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"output_attentions": True}, NotImplementedError, "output_attentions"),
        ({"position_bias": torch.zeros(1, 4, TOKENS, TOKENS)}, NotImplementedError, "position_bias"),
        ({"a_future_feature": 0.5}, NotImplementedError, "a_future_feature"),
        ({"sliding_window": 4}, NotImplementedError, "sliding_window=4"),
        ({"cu_seq_lens_q": OFFSETS}, ValueError, r"cu_seq_lens_k .* got \[3\] and None"),
        (
            {"attention_mask": as_bias(CAUSAL, -1.0)[None, None]},
            NotImplementedError,
            "attention_mask adds a bias",
        ),
        (
            {"attention_mask": as_bias(CAUSAL)[None, None].requires_grad_()},
            NotImplementedError,
            "no gradient",
        ),
        (
            {"attention_mask": CAUSAL.long()[None, None]},
            ValueError,
            "attention_mask must be bool or floating",
        ),
        (
            {"attention_mask": CAUSAL[None, None, :, 1:]},
            ValueError,
            r"attention_mask .* got \[1, 1, 24, 23\]",
        ),
        ({"attention_mask": CAUSAL[None]}, ValueError, "attention_mask must have 2 or 4 axes"),
        (
            {"attention_mask": ((ROWS + KEYS) % 2 == 0)[None, None]},
            NotImplementedError,
            "attention_mask hides key 0",
        ),
        (
            {"attention_mask": CAUSAL[None, None], "cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS},
            ValueError,
            "excludes cu_seq_lens_q",
        ),
    ],
)
def test_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        tiny_model("llama")(random_ids(1, TOKENS), **arguments)


def test_cumulative_lengths_over_cached_keys_are_refused():
    with pytest.raises(NotImplementedError, match=r"cu_seq_lens_q .* got 5 and 24"):
        seen_pairs(None, queries=5, cu_seq_lens_q=torch.tensor([0, 2, 5]), cu_seq_lens_k=OFFSETS)


def test_dropout_is_refused_only_while_training():
    model, ids = tiny_model("llama", attention_dropout=0.1), random_ids(1, TOKENS)
    assert_logits_match(model(ids).logits, model, lambda eager: eager(ids).logits)
    with pytest.raises(NotImplementedError, match=r"dropout=0\.1"):
        model.train()(ids)


def test_arguments_meant_for_the_rest_of_the_model_pass():
    model, ids = tiny_model("gpt_oss"), random_ids(1, TOKENS)
    result = model(
        ids,
        labels=ids,
        num_items_in_batch=torch.tensor(TOKENS),
        token_type_ids=torch.zeros_like(ids),
        output_attentions=False,
        output_hidden_states=True,
        output_router_logits=True,
    )
    assert_logits_match(result.logits, model, lambda eager: eager(ids).logits)


def test_model_with_its_own_attention_is_refused():
    config = transformers.BloomConfig(vocab_size=97, n_layer=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilesieve")
    with pytest.raises(NotImplementedError, match="works on its attention mask as a tensor"):
        model(random_ids(1, TOKENS))
