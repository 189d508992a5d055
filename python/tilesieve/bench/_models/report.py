"""What the performance page, and a run, say about whole steps of models."""

from collections.abc import Sequence

from tilesieve.bench import _limits
from tilesieve.bench._chart import Chart
from tilesieve.bench._goals import Standing
from tilesieve.bench._results import OURS, Row
from tilesieve.bench._summary import MIB, failed_peers, label, milliseconds, ratio_text, speedup, table

TITLE = "Models"
METHOD = """\
### Models

| Case            | A step                          | Shape                                                |
| --------------- | ------------------------------- | ---------------------------------------------------- |
| `llama-train`   | forward, backward, fused AdamW  | 4 of Llama-3.2-3B's layers; a vocabulary of 32000    |
| `dit-*`         | one block's forward pass        | 3072 wide, 24 heads, MLP 12288, adaptive LayerNorm   |
| `qwen-decode-*` | one token of 1 or 32 sequences  | 8 of Qwen3-30B's layers, with 8192 keys in the cache |

Weights are random and in bf16, as is the optimiser's state. `llama-train` has 16384 tokens under
attention's `causal_document` mask. `dit-sliding` and `dit-strided` have the grid and the windows of
`hunyuan-na` and `hunyuan-gna`, and no text. The `cpu` cases are tiny and not compiled; they test the
benchmark.

Every arrangement runs the same modules, with each layer under `torch.compile` in its default mode. The
embedding and the loss are not compiled. A decode step is one CUDA graph. All masks are built beforehand.
Tilesieve supplies attention, the language models' norms on the residual stream, and the experts.

**In `qwen-decode` Tilesieve's experts have 2.75-bit weights (W4A16), and PyTorch's have 16-bit ones**: the
same values, under `torch._grouped_mm`. That compares two formats as well as two sets of kernels, and says
nothing of a compressed model's quality. The router runs in full, but a random bias decides its choice, so
that every arrangement reads the same experts.

| Arrangement  | Its attention                                                                          |
| ------------ | -------------------------------------------------------------------------------------- |
| `flex`       | `flex_attention`; a video's tokens are put in boxes of 2x8x8 beforehand, untimed       |
| `varlen`     | `varlen_attn`                                                                          |
| `cudnn`      | `scaled_dot_product_attention` held to cuDNN; in training, one call for each document  |
| `flash`      | the same, held to FlashAttention-2                                                     |
| `eager`      | as `flash`, with nothing compiled                                                      |
| `uncompiled` | Tilesieve's, with nothing compiled; it is no candidate for the best stock arrangement  |

In training `cudnn` is compiled for these documents' lengths, which a real run could not afford. Peak memory
is the weights, inputs, caches and optimiser's state, plus the most that the allocator adds in a step.

The check here is against eager PyTorch, not float64. It compares each parameter's gradient, what the block
adds to each of 256 tokens, and what the stack adds to every token. The worst may differ by 6e-2."""
COMMANDS = "tilesieve bench models                         # beside every stock arrangement"


def _best_stock(row: Row) -> str | None:
    stock = [name for name in row["timings"] if name not in (OURS, "uncompiled")]
    return min(stock, key=lambda name: milliseconds(row, name, "step"), default=None)


def _figures(row: Row, name: str) -> list[str]:
    peak = row.get("peaks", {}).get(name)
    return [f"{milliseconds(row, name, 'step'):.3f}", "-" if peak is None else f"{peak / MIB:.0f}"]


def summary(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with the headline figures of whichever cases were run."""
    lines = []
    for row in rows:
        if OURS in row["timings"] and (best := _best_stock(row)):
            ratio = ratio_text(speedup(row, best, "step"))
            lines.append([f"`{row['case']}`", *_figures(row, OURS), label(best), *_figures(row, best), ratio])
    header = ["Case", "Tilesieve, ms", "Peak, MiB", "Best stock", "Its ms", "Its peak, MiB", "Speed-up"]
    caption = (
        "A whole step, beside the fastest arrangement of stock PyTorch that was tried. In decoding,\n"
        "**Tilesieve's experts have 2.75-bit weights and PyTorch's have 16-bit ones**:"
    )
    return table(caption, header, lines)


def details(rows: Sequence[Row]) -> list[str]:
    """Return paragraphs with every figure, the bad news first."""
    lines = [
        [
            f"`{row['case']}`" * (place == 0),
            label(name),
            *_figures(row, name),
            f"{row['errors'][name]:.1e}",
            _limits.share_text(row, "step", row["bytes"]["step"]) if name == OURS else "",
        ]
        for row in rows
        for place, name in enumerate(row["timings"])
    ]
    header = ["Case", "Arrangement", "ms", "Peak, MiB", "Difference from eager", _limits.HEADING]
    return [*failed_peers(rows), *table("### Every arrangement", header, lines)]


def standings(_: Sequence[Row]) -> list[Standing]:
    """No step has a goal."""
    return []


def chart(_: Sequence[Row]) -> Chart:
    return Chart(description="", cases=[], panels={}, tick=1)


def line(row: Row) -> str:
    """Return what a run prints for a row."""
    cells = [f"{name} {_figures(row, name)[0]} ({row['errors'][name]:.0e})" for name in row["timings"]]
    return f"{row['case']:16} {'  '.join(cells) or 'not timed'}"
