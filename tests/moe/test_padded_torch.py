"""The operators as PyTorch sees them: schemas, views, tracing and refusals."""

import pytest
import torch

from moe import harness, padded
from moe.padded import Product, int32, ops
from tilesieve.compat import paired_nvfp4_kernels

ACT = 'str activation="silu", float beta=1.0, float linear_beta=-1.0'
TACTIC = "int config_id={}, int cluster_m={}, int cluster_n={}"
SCHEMAS = f"""
compress(Tensor w_packed, Tensor w_blockscale, int k) -> (Tensor a_comp, Tensor e_meta, Tensor sfa)
quant_act(Tensor x, Tensor gscale, Tensor expert_num_tokens, int features) -> (Tensor b_act, Tensor sfb)
silu_mul_quant_act(Tensor x2, Tensor gscale, Tensor expert_num_tokens, int features, bool interleaved=False, \
{ACT}) -> (Tensor, Tensor)
scatter_quant_act(Tensor a1, Tensor flat_tok, Tensor dest_global, Tensor? topk_weights, Tensor gscale, \
Tensor expert_num_tokens, int cap) -> (Tensor, Tensor)
dispatch_plan(Tensor topk_ids, int first_expert, int num_local_experts, int cap) \
-> (Tensor, Tensor, Tensor, Tensor)
scatter_quant_act_planned(Tensor a1, Tensor src_tok, Tensor src_route, Tensor? topk_weights, Tensor gscale, \
Tensor expert_num_tokens, int cap) -> (Tensor, Tensor)
quant_rows(Tensor x, Tensor gscale) -> (Tensor q, Tensor q_sf)
scatter_fp4_planned(Tensor q, Tensor q_sf, Tensor src_tok, Tensor expert_num_tokens, int cap) \
-> (Tensor, Tensor)
moe_finalize(Tensor(a!) out, Tensor fused, Tensor route_dest, Tensor? topk_weights) -> ()
group_mm(Tensor(a!) out, Tensor a_comp, Tensor e_meta, Tensor sfa, Tensor b_act, Tensor sfb, Tensor alphas, \
Tensor expert_num_tokens, int features, int k, {TACTIC.format(*paired_nvfp4_kernels.DEFAULT_TACTIC)}) -> ()
group_mm_swiglu_quant(Tensor a_comp, Tensor e_meta, Tensor sfa, Tensor b_act, Tensor sfb, Tensor alphas, \
Tensor expert_num_tokens, Tensor gscale, int features, int k, \
{TACTIC.format(0, *paired_nvfp4_kernels.DEFAULT_TACTIC[1:])}, {ACT}) -> (Tensor, Tensor)
group_mm_configs() -> str[]
group_mm_swiglu_configs() -> str[]
""".strip().splitlines()
NAMES = [schema.partition("(")[0] for schema in SCHEMAS]
TENSOR_OPERATORS = pytest.mark.parametrize("name", NAMES[:-2])


@pytest.mark.parametrize(("name", "schema"), list(zip(NAMES, SCHEMAS, strict=True)), ids=NAMES)
def test_schemas_are_the_originals(name, schema):
    assert str(getattr(ops, name).default._schema) == str(torch._C.parse_schema(f"paired_nvfp4::{schema}"))


def arguments_of(name, device):
    """Two experts, three rows, features 128 and k 96. Every row is live, so every byte is defined."""
    product = Product(device, [3, 3], 128, 96)
    a1, ids = padded.randn(device, 3, 96), int32([[0, 1], [1, 0], [0, 1]], device)
    _, route_dest, src_tok, src_route = ops.dispatch_plan(ids, 0, 2, 3)
    weights = torch.linspace(0.1, 1, 6, device=device)
    operands = "a_comp", "e_meta", "sfa", "b_act", "sfb", "alphas", "expert_num_tokens"
    known = {
        **dict(zip(operands, product.operands, strict=True)),
        **dict(zip(("q", "q_sf"), ops.quant_rows(a1, product.gscale), strict=True)),
        "w_packed": product.w_packed, "w_blockscale": product.w_blockscale, "features": 128, "k": 96,
        "x": a1 if name == "quant_rows" else product.x, "x2": padded.randn(device, 2, 3, 128), "a1": a1,
        "gscale": product.gscale, "topk_ids": ids, "first_expert": 0, "num_local_experts": 2, "cap": 3,
        "src_tok": src_tok, "src_route": src_route, "route_dest": route_dest, "fused": product.x,
        "flat_tok": torch.arange(6, device=device) // 2, "dest_global": route_dest.flatten().long(),
        "topk_weights": weights.view(3, 2) if name == "moe_finalize" else weights,
        "out": product.sentinels() if name == "group_mm" else torch.zeros_like(a1),
    }  # fmt: skip
    parameters = getattr(ops, name).default._schema.arguments
    return {each.name: known[each.name] for each in parameters if each.name in known}


def results_of(name, arguments):
    return getattr(ops, name)(**arguments) or [arguments["out"]]


@TENSOR_OPERATORS
def test_opcheck(device, name):
    torch.library.opcheck(getattr(ops, name).default, tuple(arguments_of(name, device).values()))


def strided(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@TENSOR_OPERATORS
@pytest.mark.parametrize("view", [strided, misaligned])
def test_views_give_the_same_bytes_and_inputs_survive(device, name, view):
    arguments = arguments_of(name, device)
    views = {key: view(value) if torch.is_tensor(value) else value for key, value in arguments.items()}
    assert all(map(harness.same, results_of(name, views), results_of(name, arguments)))
    for key, value in arguments_of(name, device).items():
        assert key == "out" or not torch.is_tensor(value) or harness.same(arguments[key], value)


def test_the_layer_compiles_once_for_any_number_of_tokens(device):
    torch.compiler.reset()
    case = padded.shared_scale_case(device, 5)
    layer = padded.Layer(case)
    compiled = torch.compile(layer.__call__, fullgraph=True)
    for tokens, stance in (5, "default"), (11, "fail_on_recompile"):
        case.draw(tokens)
        for tensor in case.inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance(stance):
            assert harness.same(compiled(*case.inputs, cap=16), layer(*case.inputs, cap=16))


@TENSOR_OPERATORS
def test_each_tensor_of_a_wrong_type_or_shape_is_refused(device, name):
    arguments = arguments_of(name, device)
    for key, tensor in arguments.items():
        if not torch.is_tensor(tensor) or (name, key) == ("scatter_quant_act", "expert_num_tokens"):
            continue
        with pytest.raises(RuntimeError, match=rf"{name}: {key} .*float16"):
            getattr(ops, name)(**{**arguments, key: tensor.half()})
        if (name, key) != ("scatter_quant_act_planned", "topk_weights"):  # of any length
            with pytest.raises(RuntimeError, match=f"{name}: "):
                getattr(ops, name)(**{**arguments, key: tensor.flatten()[:0]})


@pytest.mark.gpu
@TENSOR_OPERATORS
def test_a_tensor_on_another_device_is_refused(name):
    arguments = arguments_of(name, "cuda")
    keys = [key for key, value in arguments.items() if torch.is_tensor(value)]
    if name == "scatter_quant_act":
        keys.remove("expert_num_tokens")
    for key in keys if len(keys) > 1 else []:
        with pytest.raises(RuntimeError, match="cpu"):
            getattr(ops, name)(**{**arguments, key: arguments[key].cpu()})
    assert all(each.is_cuda for each in results_of(name, arguments))


def with_byte(value):
    return lambda tensor: tensor.index_fill(-1, torch.arange(3, device=tensor.device), value)


REFUSALS = [
    ("compress", {"w_blockscale": lambda x: x.repeat(1, 1, 2)}, r"\[2, 128, 6\].*ceil\(k / 32\)"),
    ("compress", {"w_blockscale": with_byte(0x7F)}, "w_blockscale holds NaN"),
    ("compress", {"w_blockscale": with_byte(0xB8)}, "w_blockscale holds a negative scale"),
    ("compress", {"w_packed": with_byte(0x01)}, r"w_packed\[0:2\] breaks the paired-4:8 pattern"),
    ("compress", {"k": 64}, "k is 64"),
    ("compress", {"w_packed": lambda x: x[..., :40], "k": 80}, "80 columns.*multiple of 32"),
    ("quant_act", {"x": lambda x: x[..., :80]}, "x gives rows of 80 values.*multiple of 32"),
    ("quant_act", {"gscale": lambda x: x.repeat(2)}, r"gscale has shape \[4\], but must be \[1\] or \[2\]"),
    ("quant_rows", {"x": lambda x: x[..., :80]}, "multiple of 32"),
    ("silu_mul_quant_act", {"x2": lambda x: x[..., :96]}, "x2 gives rows of 48 values"),
    ("silu_mul_quant_act", {"x2": lambda x: x[..., :65]}, r"x2 has shape \[2, 3, 65\]"),
    ("silu_mul_quant_act", {"activation": "gelu"}, "activation is 'gelu', but must be 'silu' or 'situ'"),
    ("silu_mul_quant_act", {"activation": "situ", "beta": 0.0}, "beta is 0"),
    ("scatter_quant_act", {"dest_global": lambda x: x[:5]}, "dest_global.*must have 6 elements"),
    ("scatter_quant_act", {"cap": -1}, "cap is -1"),
    ("scatter_quant_act_planned", {"cap": 4}, "src_tok.*must have 8 elements"),
    ("scatter_fp4_planned", {"cap": 2**40}, f"cap is {2**40}, but must be from 0 to {2**29}"),
    ("dispatch_plan", {"cap": 0}, "cap is 0, but must be at least 1"),
    ("dispatch_plan", {"num_local_experts": 0}, "0 experts.*from 1 to 4096"),
    ("dispatch_plan", {"num_local_experts": 4097}, "4097 experts.*from 1 to 4096"),
    ("dispatch_plan", {"first_expert": -1}, "first_expert is -1"),
    ("moe_finalize", {"out": lambda x: x[:, :4], "fused": lambda x: x[..., :4]}, "multiple of 8"),
    ("moe_finalize", {"fused": lambda x: x[..., :32]}, r"fused has shape \[2, 3, 32\]"),
    ("group_mm", {"out": lambda x: x[:, :2]}, r"out has shape \[2, 2, 128\], but must be \[2, 3, 128\]"),
    ("group_mm", {"b_act": lambda x: x[:1]}, "a_comp has 2 experts"),
    ("group_mm", {"config_id": 8}, "config_id is 8, but must be from 0 to 7"),
    ("group_mm", {"cluster_n": 3}, "the cluster is .x3"),
    ("group_mm_swiglu_quant", {"config_id": -1}, "config_id is -1"),
    ("group_mm_swiglu_quant", {"activation": "relu"}, "activation is 'relu'"),
    *(
        (name, {key: value}, f"{key} is {value}.*compress")
        for name in ("group_mm", "group_mm_swiglu_quant")
        for key, values in [("features", (-64, 64, 120, 256, 384, 2**40)), ("k", (0, 64, 97, 128, 224))]
        for value in values
    ),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSALS, ids=[f"{n}-{m}" for n, _, m in REFUSALS])
def test_refusals_name_the_fault(device, name, changes, message):
    arguments = arguments_of(name, device)
    arguments |= {
        key: change(arguments[key]) if callable(change) else change for key, change in changes.items()
    }
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(**arguments)


def test_features_must_fill_the_stores(device):
    with pytest.raises(RuntimeError, match="features is 20, but must be a multiple of 8"):
        Product(device, [1], 20).run()
    with pytest.raises(RuntimeError, match="features is 96, but must be a multiple of 64"):
        Product(device, [1], 96).run_fused()
