"""Reads transformers' mask functions as spans, without evaluating them for every pair.

They are closures, each recognised by its code object. One that is not recognised is never guessed at.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from tilesieve.integrations.transformers._spans import Spans, document_spans

MaskFunction = Callable[..., Any]

_CAUSAL = masking_utils.causal_mask_function.__code__
_BIDIRECTIONAL = masking_utils.bidirectional_mask_function.__code__
_INTERSECTION = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__
_PACKED = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__


def spans_of(
    function: MaskFunction, key_rows: torch.Tensor, queries: int, query_offset: int | torch.Tensor
) -> Spans | None:
    """None if any part of `function` is unknown. `key_rows` is as in `StepMask`."""
    if not inspect.isfunction(function):
        return None
    code = function.__code__
    top, bottom = key_rows.new_zeros(1, 1), key_rows.new_full((1, 1), queries)

    def captured(name: str) -> Any:
        return inspect.getclosurevars(function).nonlocals[name]

    if code is _CAUSAL:
        return Spans(key_rows, bottom)
    if code is _BIDIRECTIONAL:
        return Spans(top.expand_as(key_rows), bottom)
    if code is _WINDOW:
        return Spans(top, key_rows + captured("sliding_window"))
    if code is _TWO_SIDED_WINDOW:
        reach = captured("sliding_window")
        return Spans(key_rows - reach, key_rows + reach + 1)
    if code is _CHUNKS:
        size = captured("chunk_size")
        first = key_rows - (key_rows + query_offset - captured("left_padding")[:, None]) % size
        return Spans(first, first + size)
    if code is _PACKED:
        return document_spans(captured("packed_sequence_mask"), key_rows)
    if code is _INTERSECTION:
        parts = [spans_of(part, key_rows, queries, query_offset) for part in captured("mask_functions")]
        known = [part for part in parts if part is not None]
        return functools.reduce(operator.and_, known) if known and len(known) == len(parts) else None
    return None
