"""Small random models, and their comparison with eager attention."""

import copy

import torch
import transformers

import tilesieve.integrations.transformers  # noqa: F401

VOCABULARY = 97
WINDOW = 12
MAIN_FAMILIES = ("llama", "mistral", "gemma2", "gpt_oss")

# Every token goes to both experts, so that rounding cannot change the routing.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
SETTINGS = {
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 30},
    "gpt_oss": {"sliding_window": WINDOW, **EXPERTS},
    "llama4_text": {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 64, "moe_layers": []},
}


def tiny_model(family, device="cpu", layers=2, **settings):
    """In bfloat16 on a GPU. The weights are large enough for scale, softcap and sinks to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.1,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        **SETTINGS.get(family, {}) | settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tilesieve")
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=2.0)
    return model.to(device, torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16).eval()


def eager_copy(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return twin


def random_ids(batch, tokens, device="cpu"):
    return torch.randint(1, VOCABULARY, (batch, tokens), generator=torch.Generator().manual_seed(1)).to(
        device
    )


def positions_of(lengths, device="cpu"):
    return torch.cat([torch.arange(length) for length in lengths]).to(device)


def each_document_alone(ids, lengths):
    return lambda model: torch.cat([model(piece[None]).logits[0] for piece in ids.flatten().split(lengths)])


def worst_row(logits, truth):
    return ((logits.float() - truth).norm(dim=-1) / truth.norm(dim=-1)).max().item()


def assert_logits_match(logits, model, reference):
    """`reference` under eager attention is the truth in float32, and the yardstick in the model's dtype."""
    with torch.no_grad():
        truth, rounded = reference(eager_copy(model).float()), reference(eager_copy(model))
    assert logits.shape == truth.shape
    assert worst_row(logits, truth) <= 3 * worst_row(rounded, truth) + 1e-4


def _logits_and_gradients(model, run):
    model.zero_grad()
    logits = run(model).flatten(0, -2).float()
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits.device))
    return logits.detach(), {name: weight.grad.float() for name, weight in model.named_parameters()}


def assert_matches_eager(model, run, reference=None):
    """Compares logits token by token, and gradients weight by weight."""
    truth, true_gradients = _logits_and_gradients(eager_copy(model).float(), reference or run)
    rounded, rounded_gradients = _logits_and_gradients(eager_copy(model), reference or run)
    logits, gradients = _logits_and_gradients(model, run)

    def errors(given):
        return {
            name: ((given[name] - true).norm() / true.norm()).item() for name, true in true_gradients.items()
        }

    assert worst_row(logits, truth) <= 3 * worst_row(rounded, truth) + 1e-4
    limit = 3 * max(errors(rounded_gradients).values()) + 1e-4
    assert {name: error for name, error in errors(gradients).items() if not error <= limit} == {}
