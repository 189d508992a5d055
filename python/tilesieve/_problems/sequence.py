"""Masked attention over a sequence."""

from argparse import Namespace
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tilesieve import masks
from tilesieve._problems.heads import Heads
from tilesieve.bench._attention.patterns import PATTERN_NAMES, Pattern, make_pattern


@dataclass(frozen=True)
class SequenceProblem:
    heads: Heads
    tokens: int
    causal: bool = False
    window: int | None = None
    global_tokens: int = 0
    documents: tuple[int, ...] = ()
    pattern_name: str | None = None
    softcap: float | None = None
    sink: bool = False

    @classmethod
    def of(cls, flags: Namespace) -> "SequenceProblem":
        documents = tuple(flags.documents or ())
        if flags.pattern and (flags.causal or flags.window or documents):
            raise ValueError("--pattern is a whole mask, so it excludes --causal, --window and --documents")
        if flags.pattern and flags.pattern not in PATTERN_NAMES:
            raise ValueError(f"--pattern is {flags.pattern!r}, but must be one of {', '.join(PATTERN_NAMES)}")
        if flags.global_tokens and (documents or not flags.window):
            raise ValueError("--global-tokens needs --window, and excludes --documents")
        return cls(
            Heads.of(flags),
            flags.tokens or sum(documents),
            flags.causal,
            flags.window,
            flags.global_tokens or 0,
            documents,
            flags.pattern,
            flags.softcap,
            flags.sink,
        )

    def mask(self, device: str) -> tuple[masks.Mask | None, bool]:
        """The arguments `mask` and `causal` of `tilesieve.attention`."""
        if self.pattern_name:
            pattern = self.pattern(device)
            if pattern.bounds is None:
                return None, pattern.causal
            return masks.intervals(pattern.bounds, causal=pattern.causal), False
        if self.documents:
            lengths = list(self.documents)
            return masks.documents(lengths, causal=self.causal, window=self.window, device=device), False
        if self.window:
            mask = masks.sliding_window(
                self.tokens, self.window, causal=self.causal, global_tokens=self.global_tokens, device=device
            )
            return mask, False
        return None, self.causal

    def pattern(self, device: str) -> Pattern:
        """The same mask as the peers read it, stated without the library."""
        if self.pattern_name:
            return make_pattern(self.pattern_name, self.tokens, device)
        causal, window, leading = self.causal, self.window, self.global_tokens
        owners = None
        if self.documents:
            owners = torch.repeat_interleave(torch.tensor(self.documents)).to(device)

        def visible(q: Tensor, k: Tensor) -> Tensor:
            seen = q >= k if causal else (q >= 0) & (k >= 0)
            if window:
                seen = seen & (((q < k + window) & (k < q + window)) | (q < leading) | (k < leading))
            return seen if owners is None else seen & (owners[q] == owners[k])

        offsets = [0, *accumulate(self.documents)] if self.documents and not window else None
        return Pattern(self.tokens, visible, causal, offsets=offsets)

    def __str__(self) -> str:
        features = [
            self.pattern_name,
            self.documents and f"{len(self.documents)} documents",
            self.causal and "causal",
            self.window and f"window {self.window}",
            self.global_tokens and f"{self.global_tokens} global tokens",
            self.softcap and f"softcap {self.softcap:g}",
            self.sink and "sinks",
        ]
        described = ", ".join([f"{self.tokens} tokens", *(str(each) for each in features if each)])
        return f"Attention over {described}; {self.heads}"
