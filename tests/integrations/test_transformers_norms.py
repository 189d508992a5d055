"""swap_rms_norms."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import tilesieve as ts
from integrations.tiny_models import random_ids, tiny_model
from tilesieve.integrations.transformers import swap_rms_norms

WIDTH = 16
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LLAMA_NORMS = ["model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm"]


@pytest.fixture
def calls(monkeypatch):
    """Collects the input of every call to our kernel."""
    inputs, rms_norm = [], ts.rms_norm
    monkeypatch.setattr(ts, "rms_norm", lambda x, *others: inputs.append(x) or rms_norm(x, *others))
    return inputs


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def with_uneven_weights(model):
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += normal(len(weight)).to(weight) / 4
    return model


def small(family, device="cpu"):
    if family != "t5":
        return with_uneven_weights(tiny_model(family, device, layers=1, rms_norm_eps=1e-3))
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return with_uneven_weights(transformers.T5ForConditionalGeneration(config).eval())


def logits_and_gradients(model):
    ids = random_ids(2, 9, model.device)
    result = model(ids, labels=ids)
    result.loss.backward()
    return {"logits": result.logits, **{name: weight.grad for name, weight in model.named_parameters()}}


@pytest.mark.parametrize(("family", "count"), [("llama", 3), ("qwen3", 5), ("olmo2", 5), ("t5", 7)])
def test_logits_and_gradients_stay_the_same(family, count, calls):
    model = small(family)
    original = copy.deepcopy(model)
    assert len(swap_rms_norms(model)) == count
    given, true = logits_and_gradients(model), logits_and_gradients(original)
    torch.testing.assert_close(given, true, rtol=1e-4, atol=1e-5)
    assert len(calls) == count


def test_gemma_is_left_alone():
    assert swap_rms_norms(small("gemma2")) == []


def test_a_layer_in_bfloat16(device):
    layer = with_uneven_weights(LlamaRMSNorm(512)).to(device, torch.bfloat16)
    x = normal(2, 7, 512).to(device, torch.bfloat16)
    true = layer(x)
    assert swap_rms_norms(layer) == [""]
    torch.testing.assert_close(layer(hidden_states=x), true, rtol=2e-2, atol=1e-5)


def test_nothing_else_changes():
    model = small("llama")
    model.model.layers.train()
    seen = []
    model.model.norm.register_forward_hook(lambda *_: seen.append(True))

    def facts():
        return (
            [(name, id(weight), weight._version, weight.grad) for name, weight in model.named_parameters()],
            [(name, id(each), type(each).__name__, each.training) for name, each in model.named_modules()],
            list(model.state_dict()),
            torch.get_rng_state().tolist(),
            len(seen),
        )

    before = facts()
    assert swap_rms_norms(model) == LLAMA_NORMS
    assert swap_rms_norms(model) == []
    assert facts() == before
    assert isinstance(model.model.norm, LlamaRMSNorm)
    assert repr(model.model.norm) == "TilesieveLlamaRMSNorm((128,), eps=0.001)"
    model(random_ids(1, 3))
    assert seen == [True]


@pytest.mark.parametrize(
    "context",
    [lambda: torch.device("meta"), torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")],
    ids=["meta", "inference_mode", "no_grad", "autocast"],
)
def test_the_callers_context_does_not_matter(context, calls):
    with context():
        layer = LlamaRMSNorm(WIDTH + 1)
        assert swap_rms_norms(layer) == [""]
    layer.load_state_dict({"weight": torch.full((WIDTH + 1,), 2.0)}, assign=True)
    torch.testing.assert_close(layer(torch.full((1, WIDTH + 1), 3.0)), torch.full((1, WIDTH + 1), 2.0))
    assert len(calls) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_swapped_too_and_has_its_own_weights(clone, calls):
    model = small("llama")
    swap_rms_norms(model)
    twin, ids = clone(model), random_ids(1, 5)
    true = model(ids).logits
    nn.init.zeros_(model.model.norm.weight)
    assert torch.equal(twin(ids).logits, true)
    assert len(calls) == 6


def test_a_saved_model_loads_as_an_ordinary_one(tmp_path):
    model, ids = small("llama"), random_ids(1, 5)
    swap_rms_norms(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded.model.norm) is LlamaRMSNorm
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)


def test_compiled_whole():
    layer, x = with_uneven_weights(LlamaRMSNorm(WIDTH)), normal(3, WIDTH).bfloat16()
    swap_rms_norms(layer)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_a_forward_wrapped_as_accelerate_does_it(calls):
    layer, x = LlamaRMSNorm(WIDTH), normal(3, WIDTH)
    layer._old_forward = layer.forward
    layer.forward = functools.partial(lambda module, x: -module._old_forward(x), layer)
    true = layer(x)
    assert swap_rms_norms(layer) == [""]
    torch.testing.assert_close(layer(x), true)
    assert len(calls) == 1


def test_a_patched_layer_is_left_alone():
    layer = LlamaRMSNorm(WIDTH)
    layer.forward = torch.tanh
    assert swap_rms_norms(layer) == []


def test_eps_is_read_from_the_layers_own_attribute():
    layer = LlamaRMSNorm(WIDTH)
    vars(layer).update(decoy=1e-6, variance_epsilon=vars(layer).pop("variance_epsilon"))
    swap_rms_norms(layer)
    layer.variance_epsilon = 3.0
    torch.testing.assert_close(layer(torch.ones(1, WIDTH)), torch.full((1, WIDTH), 0.5))


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Olmo2RMSNorm, T5LayerNorm])
@pytest.mark.parametrize("weight_dtype", DTYPES)
def test_mixed_dtypes_give_what_the_model_expects(kind, weight_dtype):
    layer = with_uneven_weights(kind(WIDTH))
    original = copy.deepcopy(layer).to(weight_dtype)
    assert swap_rms_norms(layer) == [""]
    layer.to(weight_dtype)
    for x in (normal(3, WIDTH).to(dtype) for dtype in DTYPES):
        torch.testing.assert_close(layer(x), original(x), rtol=2e-2, atol=1e-5)


def unit(x, axes=-1, eps=1e-5):
    return x * torch.rsqrt(x.float().square().mean(axes, keepdim=True) + eps).to(x.dtype)


class Custom(nn.Module):
    """As a model's own code might have it: an unknown class, with its own name for the weight."""

    def __init__(self, formula, shape=(WIDTH,), **members):
        super().__init__()
        self.formula, self.scale = formula, shape and nn.Parameter(torch.ones(shape))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.formula(self, x)


class Gated(Custom):
    def forward(self, x, gate=None):
        return self.scale * unit(x if gate is None else x * gate)


def plain(layer, x):
    return layer.scale * unit(x)


SAME = {
    "eps in the code": lambda: Custom(plain),
    "no eps": lambda: Custom(lambda m, x: m.scale * unit(x, eps=0)),
    "no weight": lambda: Custom(lambda m, x: unit(x), None),
    "PyTorch's": lambda: nn.RMSNorm(WIDTH, 1e-5),
    "PyTorch's, with its own eps": lambda: nn.RMSNorm(WIDTH),
    "PyTorch's, with no weight": lambda: nn.RMSNorm(WIDTH, 1e-5, elementwise_affine=False),
}
DIFFERENT = {
    "one plus the weight": lambda: Custom(lambda m, x: (1 + m.scale) * unit(x)),
    "centred": lambda: nn.LayerNorm(WIDTH, bias=False),
    "a bias of zero": lambda: Custom(lambda m, x: plain(m, x) + m.b, b=nn.Parameter(torch.zeros(WIDTH))),
    "a buffer of zero": lambda: Custom(lambda m, x: plain(m, x) + m.b, b=nn.Buffer(torch.zeros(WIDTH))),
    "an optional gate": lambda: Gated(None),
    "groups": lambda: Custom(lambda m, x: m.scale * unit(x.unflatten(-1, (2, -1))).flatten(-2)),
    "groups, no weight": lambda: Custom(lambda m, x: unit(x.unflatten(-1, (-1, 7))).flatten(-2), None),
    "two axes": lambda: nn.RMSNorm((4, WIDTH)),
    "two axes, no weight": lambda: Custom(lambda m, x: unit(x, (-2, -1)), None),
    "the third axis": lambda: Custom(lambda m, x: m.scale * unit(x, min(2, x.ndim - 1))),
    "a weight for each head": lambda: Custom(plain, (4, WIDTH)),
    "one weight for all": lambda: Custom(plain, (1,)),
    "eps outside the root": lambda: Custom(
        lambda m, x: m.scale * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)
    ),
    "a clamped input": lambda: Custom(lambda m, x: plain(m, x.clamp(-6e4, 6e4))),
    "a detached variance": lambda: Custom(
        lambda m, x: m.scale * x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + 1e-5)
    ),
    "rare dropout": lambda: Custom(lambda m, x: nn.functional.dropout(plain(m, x), 1e-7, m.training)).eval(),
    "a branch on values": lambda: Custom(lambda m, x: plain(m, x) if x.isfinite().all() else 0 * x),
    "a counter": lambda: Custom(lambda m, x: setattr(m, "count", m.count + 1) or plain(m, x), count=0),
    "a log": lambda: Custom(lambda m, x: m.log.append(x.shape) or plain(m, x), log=[]),
    "ours": lambda: ts.nn.RMSNorm(WIDTH),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_formula_is_swapped(name, calls):
    layer, x = with_uneven_weights(SAME[name]()), normal(3, WIDTH) / 1000
    true = layer(x)
    assert swap_rms_norms(layer) == [""]
    torch.testing.assert_close(layer(x), true)
    assert len(calls) == 1


@pytest.mark.parametrize("name", DIFFERENT)
def test_another_formula_is_left_alone(name):
    layer = DIFFERENT[name]()
    before = type(layer), repr(vars(layer)), torch.get_rng_state().tolist()
    assert swap_rms_norms(layer) == []
    assert (type(layer), repr(vars(layer)), torch.get_rng_state().tolist()) == before
