"""Masked attention, neighborhoods and decoding, under the benchmark's checks."""

from collections.abc import Mapping
from functools import partial

import torch

from tilesieve._selftest.results import Case, Check
from tilesieve.bench._attention import decode, measure
from tilesieve.bench._attention.cases import Case as Masked
from tilesieve.bench._attention.check import TOLERANCES, errors_against_float64
from tilesieve.bench._attention.contenders import ours
from tilesieve.bench._attention.decode_cases import DecodeCase
from tilesieve.bench._neighborhood.cases import Case as Neighborhood
from tilesieve.bench._neighborhood.ours import Ours


def _checks(errors: Mapping[str, float], dtype: torch.dtype) -> list[Check]:
    return [Check(name, error, TOLERANCES[dtype]) for name, error in errors.items()]


def _masked(case: Masked) -> list[Check]:
    pattern = case.pattern()
    return _checks(measure._check(case, ours(pattern, case.inputs()), pattern), case.dtype)


def _neighborhood(case: Neighborhood) -> list[Check]:
    return _checks(errors_against_float64(*Ours(case).results(), case.visible), case.dtype)


def _decoding(case: DecodeCase) -> list[Check]:
    (step,) = case.steps(1)
    return _checks(decode._errors(step, *decode._decode(step)), case.dtype)


def masked_cases(device: str) -> list[Case]:
    masked = partial(Masked, group="selftest", heads=4, kv_heads=2, device=device)
    problems = [
        masked("attention-documents", mask="causal_document", tokens=777),
        masked("attention-global-window", mask="global_sliding_window", tokens=523, head_size=64),
    ]
    return [Case(each.name, partial(_masked, each)) for each in problems]


def neighborhood_cases(device: str, *, small_windows: bool) -> list[Case]:
    """Hopper leaves small windows to the warp-level kernels."""
    problems = [Neighborhood("neighborhood-13x13", 1, 2, 128, (23, 29), (13, 13), device=device)]
    if small_windows:
        problems += [Neighborhood("neighborhood-7x7", 2, 2, 32, (18, 21), (7, 7), dilation=2, device=device)]
    return [Case(each.name, partial(_neighborhood, each)) for each in problems]


def decoding_cases(device: str) -> list[Case]:
    cache = partial(DecodeCase, lengths=(1, 2500, 77, 300), heads=8, kv_heads=2, device=device)
    problems = [cache("decoding-contiguous"), cache("decoding-paged", page_size=16)]
    return [Case(each.name, partial(_decoding, each)) for each in problems]
