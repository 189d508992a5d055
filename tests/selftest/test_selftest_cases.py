"""The GPU's cases, on the CPU: they pass, they fail under planted faults, and they reach what they should."""

import math

import pytest
import torch

import tilesieve
from moe import reference
from tilesieve._selftest import expert_checks, expert_layers, expert_operands, expert_products, quantizers
from tilesieve._selftest.backends import Backend
from tilesieve.nn import SparseExperts

ops = torch.ops.paired_nvfp4
CASES = {case.name: case for case in Backend("warp-level", "cpu").cases() + Backend("cpu", "cpu").cases()}
NATIVE_CASES = {case.name: case for case in Backend("native-fp4", "cpu").cases()}
WIDTHS = {"sm_120": (16, 64, 128), "sm_100": (32, 64, 128), "hopper": (48, 96, 192), "warp": (16, 32, 64)}
MOST_SMS = 192


@pytest.fixture(autouse=True)
def _one_thread():
    """Thousands of small products crawl if their threads wait for busy cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def failed_checks(name):
    return {check.name for check in CASES[name].run() if not check.passed}


def test_the_cases_of_the_cpu_and_of_the_native_kernels_pass():
    """In one test, since they share their weights."""
    names = NATIVE_CASES.keys() | {case.name for case in Backend("cpu", "cpu").cases()}
    names -= {"w4a4-crowded-small", "w4a4-crowded-middle", "w4a4-crowded-wide"}  # slow, and alike on the CPU
    families = {"attention", "neighborhood", "decoding", "norm", "w4a16", "w4a4", "products", "quantiser"}
    assert {name.partition("-")[0] for name in names} == families
    assert {name: failed for name in sorted(names) if (failed := failed_checks(name))} == {}


@pytest.mark.parametrize("name", ["w4a4-one-token", "products-every-scale"])
def test_another_kernel_cannot_pass_for_the_native_one(name):
    with pytest.raises(RuntimeError, match="not packed for the native"):
        NATIVE_CASES[name].run()


def spoil_result(monkeypatch, owner, name, spoil):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: spoil(original(*args, **options)))


def with_last_token_doubled(out):
    factors = torch.ones_like(out)
    factors.view(-1, out.shape[-1])[-1] = 2
    return out * factors


@pytest.mark.parametrize(
    ("case", "function"),
    [
        ("attention-global-window", "attention"),
        ("neighborhood-7x7", "neighborhood_attention"),
        ("decoding-paged", "decode_attention"),
        ("norm-add-rms", "add_rms_norm"),
    ],
)
def test_one_wrong_row_fails(monkeypatch, case, function):
    def spoil(result):
        if isinstance(result, tuple):
            return with_last_token_doubled(result[0]), result[1]
        return with_last_token_doubled(result)

    spoil_result(monkeypatch, tilesieve, function, spoil)
    assert "out" in failed_checks(case)


def one_scale_doubled(projection):
    scales = projection.scales.view(torch.uint8).clone()
    scales[-1, -1] += 8
    return projection._replace(scales=scales.view(torch.float8_e4m3fn))


def one_mask_changed(projection):
    mask = projection.mask.clone()
    mask[-1, -1] ^= 0xFF
    return projection._replace(mask=mask)


def global_scale_off(projection):
    return projection._replace(global_scale=projection.global_scale * 1.05)


@pytest.mark.parametrize(
    ("mode", "index", "fault"),
    [
        ("w4a4", 0, one_scale_doubled),
        ("w4a4", 1, one_mask_changed),
        ("w4a4", 2, one_scale_doubled),
        ("w4a16", 2, global_scale_off),
    ],
)
def test_one_fault_in_one_expert_fails(monkeypatch, mode, index, fault):
    store = SparseExperts._store

    def faulty_store(layer, expert, projections):
        wrong = [fault(each) if (expert, at) == (1, index) else each for at, each in enumerate(projections)]
        store(layer, expert, wrong)

    monkeypatch.setattr(SparseExperts, "_store", faulty_store)
    assert failed_checks(f"{mode}-split-middle") == {"out"}


def test_results_that_vary_fail(monkeypatch):
    factors = iter([1, 1 + 2**-7])
    spoil_result(monkeypatch, SparseExperts, "forward", lambda out: out * next(factors))
    assert failed_checks("w4a4-one-token") == {"second run"}


def test_a_result_that_is_never_written_fails(monkeypatch):
    spoil_result(monkeypatch, SparseExperts, "forward", lambda out: out.new_empty(out.shape))
    assert CASES["w4a4-one-token"].run()[0].where.startswith("1376 of [1, 1376] wrong")


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        pytest.param("narrow", lambda scales: scales[0, 700, -1].add_(8), id="one scale"),
        pytest.param("every-scale", lambda scales: scales.masked_fill_(scales < 8, 0), id="subnormal scales"),
    ],
)
def test_wrong_scales_in_a_product_fail(monkeypatch, case, fault):
    compress = ops.compress

    def faulty_compress(codes, scales, columns):
        fault(scales := scales.clone())
        return compress(codes, scales, columns)

    monkeypatch.setattr(ops, "compress", faulty_compress)
    assert failed_checks(f"products-{case}") == {"out"}


def test_a_row_written_past_the_count_fails(monkeypatch):
    multiply = ops.group_mm
    monkeypatch.setattr(ops, "group_mm", lambda out, *others: (multiply(out, *others), out[2, 23, 0].zero_()))
    assert failed_checks("products-every-scale") == {"rows written"}


def with_first_bits_flipped(results):
    for each in results:
        each.view(-1)[0] ^= 1
    return results


def test_one_wrong_bit_from_the_gated_product_fails(monkeypatch):
    spoil_result(monkeypatch, ops, "group_mm_swiglu_quant", with_first_bits_flipped)
    assert failed_checks("products-narrow") == {"silu codes", "silu scales", "situ codes", "situ scales"}


@pytest.mark.parametrize(
    ("case", "operator"),
    [("rows", "quant_rows"), ("padded", "quant_act"), ("activated", "silu_mul_quant_act")],
)
def test_one_bit_unlike_the_cpu_fails(monkeypatch, case, operator):
    faults = [with_first_bits_flipped]
    spoil_result(monkeypatch, ops, operator, lambda results: faults.pop()(results) if faults else results)
    assert failed_checks(f"quantiser-{case}") == {"codes", "scales"}


def test_ties_toward_zero_fail(monkeypatch):
    monkeypatch.setattr(ops, "quant_rows", lambda x, _: quantizers.reference.quantize_weight(x.abs())[:2])
    ties = quantizers._ties().abs()
    monkeypatch.setattr(quantizers, "_ties", lambda: ties)  # so that the signs of zeros play no part
    assert failed_checks("quantiser-ties") == {"values"}


def test_the_first_product_is_exact_in_any_order():
    """Or a GPU that adds in another order could fail with right kernels."""
    generator = expert_operands.seeded("exact")
    columns = max(problem.shape.hidden for problem in expert_layers.PROBLEMS)
    matrix = expert_operands.unscaled(expert_operands.random_projection(generator, 256, columns)).double()
    tokens = expert_checks.quantized(expert_operands.random_tokens(generator, 256, columns), torch.ones(()))
    unit = reference.lowest_bit(tokens).min() * reference.lowest_bit(matrix).min()
    assert (tokens.double().abs() @ matrix.abs().T).max() < 2**24 * unit


def chosen_width(widths, experts, mean, most, rows):
    """As src/moe/gpu_plan.cpp chooses."""
    tokens = min(mean + 2 * mean**0.5, most)
    fills_the_gpu = experts * math.ceil(mean / widths[2]) * math.ceil(rows / 256) >= MOST_SMS / 2
    widest = widths[2] if fills_the_gpu or widths[2] <= 96 else widths[1]
    return next((width for width in widths[:2] if tokens <= width), widest)


@pytest.mark.parametrize("widths", WIDTHS.values(), ids=WIDTHS)
def test_every_tile_is_reached_and_overflows(widths):
    split, crowded, products, overflowing = set(), set(), set(), set()
    for problem in expert_layers.PROBLEMS:
        experts, hidden, inner = problem.shape
        assert sum(problem.counts) <= problem.routes
        mean, tokens = problem.routes / experts, problem.routes // problem.top_k
        width = chosen_width(widths, experts, mean, tokens, min(hidden, 2 * inner))
        (split if min(hidden, inner) >= 1280 else crowded).add(width)
        overflowing |= {width} if max(problem.counts) > width else set()
    for each in expert_products.PROBLEMS:
        products.add(chosen_width(widths, len(each.counts), each.capacity / 3, each.capacity, each.features))
    assert split == crowded == products == overflowing == set(widths)
