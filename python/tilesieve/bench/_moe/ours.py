"""Tilesieve's layer as a contender."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilesieve._native import library
from tilesieve.bench._machine import compile_kernels, forcing_warp_level
from tilesieve.bench._measure import peak_memory
from tilesieve.bench._moe.cases import Case
from tilesieve.bench._moe.replay import Contender, Trial
from tilesieve.bench._moe.report import BITS_PER_WEIGHT
from tilesieve.bench._moe.weights import Weights
from tilesieve.bench._replay import Replay
from tilesieve.bench._results import Memory
from tilesieve.nn import SparseExperts

KERNELS = ["moe_*"]


def compile_ahead(cases: Sequence[Case]) -> None:
    if any(case.device == "cuda" for case in cases):
        compile_kernels(KERNELS)


def sparse_layer(weights: Weights, quantized: bool) -> SparseExperts:
    model = weights.model
    layer = SparseExperts(
        model.experts, model.hidden, model.inner, quantize_activations=quantized, device=model.device
    )
    for expert in layer.experts:
        layer._store(expert, [*weights.gate_up.projections(expert, 2), *weights.down.projections(expert, 1)])
    return layer


def _products(trial: Trial, layers: Sequence[SparseExperts]) -> Replay[SparseExperts, Tensor]:
    """Repeat the two GEMMs on the plan and the rows that one whole call leaves in its workspace."""
    first = layers[0]._layer_arguments(*trial.tokens)
    out = torch.empty_like(trial.tokens.x)
    workspace = out.new_empty(library().moe_workspace(*first), dtype=torch.uint8)
    library().moe_forward(*first, out, workspace)

    def products(layer: SparseExperts) -> Tensor:
        library().moe_repeat_products(*layer._layer_arguments(*trial.tokens), out, workspace)
        return out

    return Replay(products, layers)


def ours(trial: Trial, *, quantized: bool, warp_level: bool) -> Contender:
    """A graph keeps the kernels that were chosen when it was captured."""
    layers = trial.layers(BITS_PER_WEIGHT, sparse_layer, quantized)
    with forcing_warp_level(warp_level):
        replays = {"layer": Replay(lambda layer: layer(*trial.tokens), layers)}
        if trial.tokens.x.is_cuda:
            replays["products"] = _products(trial, layers)
    return Contender(replays, replays["layer"].out)


def memory(trial: Trial) -> Memory:
    """Return the memory of a call, in the mode that needs more."""

    def of(quantized: bool) -> Memory:
        (layer,) = trial.weights.copies(1, sparse_layer, quantized)
        return peak_memory(lambda: [layer(*trial.tokens)], [*layer.buffers(), *trial.tokens])

    return max(of(True), of(False), key=lambda each: each["peak"])
