"""One query for each sequence, against a cache."""

from argparse import Namespace
from functools import partial

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import tilesieve
from tilesieve._problems.heads import Heads
from tilesieve._profile.backend import Backend, Passes, Subject
from tilesieve._profile.plans import decoding_plan
from tilesieve.bench._attention.decode_cases import DecodeCase
from tilesieve.bench._results import OURS


def _ours(case: DecodeCase) -> Passes:
    q, k, v, lengths, page_table = case.steps(1)[0]
    decode = partial(tilesieve.decode_attention, q, k, v, lengths=lengths, page_table=page_table)
    return Passes(decode(), decode)


def _sdpa(case: DecodeCase) -> Passes:
    q, k, v, _, page_table = case.steps(1)[0]
    if page_table is not None:
        k, v = (x[page_table.long()].flatten(1, 2)[:, : case.lengths[0]] for x in (k, v))
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))

    def decode() -> Tensor:
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return Passes(decode(), decode)


def decode(flags: Namespace, device: str) -> Subject:
    heads = Heads.of(flags)
    case = DecodeCase(
        "profile",
        (flags.tokens,) * heads.batch,
        page_size=flags.page_size or 0,
        heads=heads.heads,
        kv_heads=heads.kv_heads,
        head_size=heads.head_size,
        dtype=heads.dtype,
        device=device,
    )
    pages = f" in pages of {case.page_size}" if case.page_size else ""
    backends = [
        Backend(OURS, "our kernels", partial(_ours, case), plan=partial(decoding_plan, case)),
        Backend("sdpa", "PyTorch's attention, on a cache with no pages", partial(_sdpa, case)),
    ]
    return Subject(f"Decoding from {flags.tokens} tokens{pages}; {heads}", backends)
