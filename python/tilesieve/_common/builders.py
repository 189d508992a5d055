"""The mask builders. Each front end's `masks` module holds these methods, bound to its framework."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic

from tilesieve._common.dialect import Dialect, Tensor, type_name
from tilesieve._common.mask import M, with_blocks
from tilesieve._common.mask_arguments import (
    Device,
    Values,
    Window,
    as_tensor,
    pick_device,
    token_count,
    window_sides,
)


class Builders(Generic[M]):
    def __init__(
        self,
        dialect: Dialect,
        mask_type: type[M],
        build: Callable[[str, tuple[Any, ...], Device], Tensor],
        home: str,
    ) -> None:
        """`build` does the work of `prepare`, and `home` names the module that users call."""
        self._dialect, self._mask_type, self._build, self._home = dialect, mask_type, build, home
        self._as_tensor = partial(as_tensor, dialect)
        self._pick_device = partial(pick_device, dialect)
        self._token_count = partial(token_count, dialect)

    def documents(
        self,
        lengths: Values | None = None,
        *,
        offsets: Values | None = None,
        position_ids: Values | None = None,
        tokens: int | None = None,
        causal: bool = True,
        window: Window | None = None,
        keep: Values | None = None,
        device: Device | None = None,
    ) -> M:
        """Packed documents, each of which sees only itself. Give one of the first three arguments.

        Args:
            lengths: [documents] or [batch, documents]. Tokens after the last document are padding: they see
                nothing, and nothing sees them.
            offsets: cumulative lengths from 0, [documents + 1] or [batch, documents + 1].
            position_ids: [tokens] or [batch, tokens]. A document starts wherever an id is not its
                predecessor plus one.
            tokens: the length of the sequence.
            causal: whether a token sees only itself and earlier ones.
            window: a sliding window within each document.
            keep: [tokens] or [batch, tokens], false for keys that no query sees.
            device: where the mask is used.
        """
        device = self._pick_device(device, lengths, offsets, position_ids, keep)
        lengths_, offsets_ = (
            self._as_tensor("lengths", lengths, pad="zero"),
            self._as_tensor("offsets", offsets, pad="last"),
        )
        position_ids_, keep_ = self._as_tensor("position_ids", position_ids), self._as_tensor("keep", keep)
        if tokens is None:
            per_token = keep_ if position_ids_ is None else position_ids_
            if per_token is not None:
                tokens = per_token.shape[-1]
            elif offsets is not None:
                tokens = self._token_count("offsets", offsets, rank=1, of_row=max)
            else:
                tokens = self._token_count("lengths", lengths, rank=1, of_row=sum)
        storage = self._build(
            "mask_documents",
            (lengths_, offsets_, position_ids_, keep_, tokens, causal, *window_sides(window)),
            device,
        )
        return self._mask_type(storage, tokens, tokens)

    def sliding_window(
        self,
        tokens: int,
        window: Window,
        *,
        causal: bool = True,
        global_tokens: int = 0,
        query_length: int | None = None,
        device: Device | None = None,
    ) -> M:
        """A window that slides over `tokens` keys.

        The window does not apply to a pair whose query or key is among the first `global_tokens`;
        causality does.
        """
        queries = tokens if query_length is None else query_length
        storage = self._build(
            "mask_sliding_window",
            (tokens, queries, *window_sides(window), causal, global_tokens),
            self._pick_device(device),
        )
        return self._mask_type(storage, queries, tokens)

    def prefix_lm(
        self,
        prefix_lengths: Values,
        lengths: Values,
        *,
        tokens: int | None = None,
        device: Device | None = None,
    ) -> M:
        """Causal documents, each starting with a prefix that the whole document sees.

        Both arguments are [documents] or [batch, documents]. A document's length includes its prefix.
        """
        device = self._pick_device(device, prefix_lengths, lengths)
        prefix_lengths_ = self._as_tensor("prefix_lengths", prefix_lengths, pad="zero")
        lengths_ = self._as_tensor("lengths", lengths, pad="zero")
        if tokens is None:
            tokens = self._token_count("lengths", lengths, rank=1, of_row=sum)
        storage = self._build("mask_prefix_lm", (prefix_lengths_, lengths_, tokens), device)
        return self._mask_type(storage, tokens, tokens)

    def shared_prompt(self, groups: Values, *, tokens: int | None = None, device: Device | None = None) -> M:
        """Causal groups of one prompt and several answers. An answer sees the prompt and itself.

        `groups` is [groups, 1 + answers] or [batch, groups, 1 + answers]: each group is the length of its
        prompt, then those of its answers. Lists may be ragged; in a tensor, pad with zeros.
        """
        device = self._pick_device(device, groups)
        groups_ = self._as_tensor("groups", groups, pad="zero")
        if tokens is None:
            tokens = self._token_count("groups", groups, rank=2, of_row=sum)
        storage = self._build("mask_shared_prompt", (groups_, tokens), device)
        return self._mask_type(storage, tokens, tokens)

    def key_padding(
        self,
        keep: Values | None = None,
        *,
        lengths: Values | None = None,
        tokens: int | None = None,
        causal: bool = False,
        window: Window | None = None,
        query_length: int | None = None,
        device: Device | None = None,
    ) -> M:
        """Hide padding keys from every query. Give one of the first two arguments.

        Args:
            keep: [tokens] or [batch, tokens], bool or integer, false or 0 for padding.
            lengths: [batch], the number of keys that come before the padding.
            tokens: the number of keys, padding included.
            causal: whether a query sees only the keys up to its own position. Padding counts as positions.
            window: a sliding window.
            query_length: the number of queries, if it is not `tokens`.
            device: where the mask is used.
        """
        device = self._pick_device(device, keep, lengths)
        keep_, lengths_ = self._as_tensor("keep", keep), self._as_tensor("lengths", lengths)
        if tokens is None:
            tokens = (
                self._token_count("lengths", lengths, rank=1, of_row=max)
                if keep_ is None
                else keep_.shape[-1]
            )
        queries = tokens if query_length is None else query_length
        storage = self._build(
            "mask_key_padding", (keep_, lengths_, tokens, queries, causal, *window_sides(window)), device
        )
        return self._mask_type(storage, queries, tokens)

    def intervals(self, bounds: Tensor, *, causal: bool = False, query_length: int | None = None) -> M:
        """For each key, the half-open intervals of query rows that cannot see it, as in FlashMask.

        `bounds` is int32 or int64 [batch, heads, keys, columns]. With c for a key's columns, row i is
        hidden if:

            causal, 1 column     i >= c[0]
            causal, 2 columns    c[0] <= i < c[1]
            otherwise, 2         i >= c[0] or i < c[1]
            otherwise, 4         c[0] <= i < c[1] or c[2] <= i < c[3]

        Bounds count rows from 0, whatever `query_length` is, and may hold any value.
        """
        if not isinstance(bounds, self._dialect.tensor_type):
            raise TypeError(f"bounds is a {type_name(bounds)}, but must be a tensor")
        storage = self._build("mask_intervals", (bounds, causal, query_length), bounds.device)
        keys = bounds.shape[2]
        return self._mask_type(storage, keys if query_length is None else query_length, keys)

    def blocks(
        self,
        keep: Tensor,
        mask: M | None = None,
        *,
        tokens: int | None = None,
        causal: bool = False,
        query_length: int | None = None,
    ) -> M:
        """Hide whole squares of 128 queries by 128 keys. Give `mask` or `tokens`.

        Args:
            keep: [batch, heads, ceil(queries / 128), ceil(keys / 128)], bool or integer, false or 0 for a
                hidden square. A bool tensor is not copied, but read by every call that takes the mask.
            mask: hides more pairs, and gives the lengths and the causality.
            tokens: the number of keys.
            causal: whether a query sees only the keys up to its own position.
            query_length: the number of queries, if it is not `tokens`.
        """
        if not isinstance(keep, self._dialect.tensor_type):
            raise TypeError(f"keep is a {type_name(keep)}, but must be a tensor")
        if keep.is_floating_point() or keep.is_complex():
            raise ValueError(f"keep is {keep.dtype}, but must be bool or an integer")
        if keep.ndim != 4:
            raise ValueError(
                f"keep has shape {list(keep.shape)}, but must be [batch, heads, query blocks, key blocks]"
            )
        if mask is None:
            if tokens is None:
                raise ValueError("tokens is needed when there is no mask to give the lengths")
            mask = self.sliding_window(
                tokens, (None, None), causal=causal, query_length=query_length, device=keep.device
            )
        elif not isinstance(mask, self._mask_type):
            raise TypeError(f"mask is a {type_name(mask)}, but must be None or come from {self._home}")
        elif tokens is not None or query_length is not None or causal:
            raise ValueError("tokens, query_length or causal is given beside a mask, which carries its own")
        return with_blocks(mask, keep.bool())
