"""`generate` with each kind of cache."""

import pytest
import torch
import transformers

from decoding.caches import decoding_launches
from integrations.tiny_models import (
    MAIN_FAMILIES,
    WINDOW,
    assert_logits_match,
    eager_copy,
    random_ids,
    tiny_model,
)

NEW_TOKENS = 6
LONG_PROMPT = 2 * WINDOW + 1


def check_generate(model, prompt_length, **options):
    """Each step's logits must be those of one eager pass, without a cache, over the tokens generated."""
    prompt = random_ids(3, prompt_length, model.device)
    keep = torch.ones_like(prompt)
    keep[1, :5] = keep[2, 3:5] = 0
    result = model.generate(
        prompt,
        attention_mask=keep,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    keep = torch.nn.functional.pad(keep, (0, NEW_TOKENS), value=1)
    positions = (keep.cumsum(1) - 1).clamp(min=0)

    def reference(eager):
        logits = eager(result.sequences, attention_mask=keep, position_ids=positions, use_cache=False).logits
        return logits[:, prompt_length - 1 : -1]

    assert_logits_match(torch.stack(result.logits, dim=1), model, reference)


@pytest.mark.parametrize(("family", "cache"), [("llama", "static"), ("gpt_oss", "dynamic")])
def test_generate_on_each_device(family, cache, device):
    check_generate(tiny_model(family, device), 140, cache_implementation=cache)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_padded_batch_takes_the_decoding_kernel_after_its_prompt(cache):
    model = tiny_model("llama", "cuda", layers=2)
    launches = decoding_launches(lambda: check_generate(model, 300, cache_implementation=cache))
    assert launches == 2 * (NEW_TOKENS - 1)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("prompt_length", "chunk"),
    [(WINDOW - 3, None), (LONG_PROMPT, None), (LONG_PROMPT, 7)],
    ids=["window fills while decoding", "window full at once", "prefill in chunks"],
)
def test_caches(family, cache, prompt_length, chunk):
    check_generate(tiny_model(family), prompt_length, cache_implementation=cache, prefill_chunk_size=chunk)


@pytest.mark.parametrize("prefill_chunk", [None, 7])
def test_chunked_attention_counts_from_the_end_of_the_padding(prefill_chunk):
    check_generate(tiny_model("llama4_text"), 2 * WINDOW - 2, prefill_chunk_size=prefill_chunk)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "drafts"]
)
def test_other_searches_choose_the_tokens_that_eager_does(options):
    model, prompt = tiny_model("gemma2"), random_ids(1, 5).repeat(1, 3)
    tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, **options)
    assert tokens.equal(eager_copy(model).generate(prompt, max_new_tokens=NEW_TOKENS, **options))


def test_without_a_cache():
    check_generate(tiny_model("gemma2"), LONG_PROMPT, use_cache=False)


def test_window_over_a_cache_that_keeps_every_key():
    check_generate(tiny_model("mistral"), LONG_PROMPT, past_key_values=transformers.DynamicCache())


def test_decoding_compiles_to_one_graph():
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    check_generate(
        tiny_model("llama"),
        LONG_PROMPT,
        cache_implementation="static",
        compile_config=config,
        disable_compile=False,
    )


def test_static_cache_called_directly():
    model, ids = tiny_model("llama"), random_ids(2, 20)
    cache = transformers.StaticCache(model.config, max_cache_len=32)
    with torch.no_grad():
        logits = [model(piece, past_key_values=cache).logits for piece in ids.split([9, 1, 10], dim=1)]
    assert_logits_match(torch.cat(logits, dim=1), model, lambda eager: eager(ids).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "layer_types"), [("llama", 1), ("gemma2", 2)])
def test_one_mask_a_token_for_each_layer_type(family, layer_types, cache, prepared_masks):
    check_generate(tiny_model(family, layers=4), LONG_PROMPT, cache_implementation=cache)
    assert len(prepared_masks) == NEW_TOKENS * layer_types
