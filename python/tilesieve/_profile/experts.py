"""A layer of sparse experts, and PyTorch's grouped GEMMs on the same weights stored densely."""

from argparse import Namespace
from functools import cache, partial

import torch

from tilesieve._native import library
from tilesieve._profile.backend import Backend, Passes, Subject, our_backends
from tilesieve._profile.plans import experts_plan
from tilesieve.bench._moe.cases import Case, Model
from tilesieve.bench._moe.ours import ours
from tilesieve.bench._moe.peers import dense
from tilesieve.bench._moe.replay import Contender, Trial
from tilesieve.bench._moe.weights import Weights
from tilesieve.nn import SparseExperts


def _passes(contender: Contender) -> Passes:
    layer = contender.replays["layer"]
    return Passes(contender.out, layer.run, calls=len(layer._operands))


def experts(flags: Namespace, device: str) -> Subject:
    if flags.top_k > flags.experts:
        raise ValueError(f"--top-k is {flags.top_k}, but must be at most --experts, which is {flags.experts}")
    SparseExperts(
        flags.experts, flags.hidden, flags.inner, device="meta"
    )  # refuses sizes that cannot be packed
    case = Case(Model("profile", flags.experts, flags.top_k, flags.hidden, flags.inner, device), flags.tokens)
    quantized = flags.quantize_activations

    @cache
    def trial() -> Trial:
        tokens = case.inputs()
        return Trial(Weights(case.model), tokens, int(case.shape(tokens)["active_experts"]))

    def set_up(*, warp_level: bool) -> Passes:
        forced = warp_level or library().warp_level_forced()
        return _passes(ours(trial(), quantized=quantized, warp_level=forced))

    def peer(name: str, dtype: torch.dtype, *, is_default: bool) -> Backend:
        summary = f"torch._grouped_mm on dense {name} weights"
        return Backend(name, summary, lambda: _passes(dense(trial(), dtype)), is_default=is_default)

    backends = [
        *our_backends(device, set_up, partial(experts_plan, case, quantized)),
        peer("bf16", torch.bfloat16, is_default=True),
        peer("fp32", torch.float32, is_default=False)._replace(
            obstacle="on a GPU it cannot be captured in a graph" if device == "cuda" else None
        ),
    ]
    title = (
        f"{flags.tokens} tokens, each to {flags.top_k} of {flags.experts} experts; "
        f"hidden size {flags.hidden}, inner size {flags.inner}, {'W4A4' if quantized else 'W4A16'}"
    )
    return Subject(title, backends, flush=False)
