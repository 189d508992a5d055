"""What a dry run says that our back ends would do."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import tilesieve
from tilesieve._explain.plan import Problem, plan_of
from tilesieve._explain.report import kernel_table
from tilesieve._kernels import rehearse
from tilesieve._precompile.calls import call_experts
from tilesieve._precompile.model import Experts
from tilesieve._profile.backend import held_to_warp_level
from tilesieve.bench._attention.decode_cases import DecodeCase
from tilesieve.bench._moe.cases import Case as ExpertsCase
from tilesieve.bench._norm.cases import Case as NormCase
from tilesieve.bench._norm.passes import backward, forward
from tilesieve.torch._library import prefers_native_order


def _architecture(device: str) -> str:
    return "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())


def _kernels(device: str, work: Callable[[], object]) -> list[str]:
    """`work` is never run in earnest."""
    if device == "cpu":
        return ["the CPU back end"]
    return [spec.name for spec in rehearse(_architecture(device), work)]


def attention_plan(problem: Problem, flags: Namespace, device: str, *, warp_level: bool) -> list[str]:
    with held_to_warp_level(warp_level):
        plan = plan_of(problem, _architecture(device), deterministic=flags.deterministic)
    return kernel_table(plan, backward=flags.backward)


def decoding_plan(case: DecodeCase) -> list[str]:
    def work() -> None:
        q, k, v, lengths, page_table = replace(case, device="cpu").steps(1)[0]
        tilesieve.decode_attention(q, k, v, lengths=lengths, page_table=page_table)

    return _kernels(case.device, work)


def experts_plan(case: ExpertsCase, quantized: bool, *, warp_level: bool) -> list[str]:
    model = case.model
    with held_to_warp_level(warp_level):
        native = (
            quantized
            and model.device == "cuda"
            and prefers_native_order(torch.device("cuda", torch.cuda.current_device()))
        )
        sizes = Experts(model.experts, model.top_k, model.hidden, model.inner)
        return _kernels(
            model.device,
            partial(call_experts, sizes, [case.tokens], quantized=quantized, native_order=native),
        )


def norm_plan(case: NormCase, with_backward: bool) -> list[str]:
    def work() -> None:
        (inputs,) = replace(case, device="cpu").inputs()
        results = forward(case.operator.ours, inputs)
        if with_backward:
            backward(results, inputs)

    return _kernels(case.device, work)
