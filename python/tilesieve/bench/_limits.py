"""How near a GPU row comes to what the hardware allows."""

from collections.abc import Collection, Mapping
from statistics import median

from tilesieve.bench._results import OURS, Results, Row
from tilesieve.bench._summary import milliseconds

HEADING = "Of the limit"
METHOD = """\
### The hardware limit

A GPU row's share of the limit is the least time that its work could take, over the measured time. That
least time is the larger of two, and the word after the share says which:

- **compute**: useful FLOPs over the tensor cores' rate on the data sheet. For an H100 SXM or an H200
  that is 989 TFLOP/s in dense bf16, and 1979 in FP8 or in 2:4 sparse bf16. Other GPUs get no such limit.
- **memory**: unavoidable bytes over the measured bandwidth of a copy, which is bytes read plus bytes
  written. A row without a copy of its own takes the median of that GPU's rows.

| Family                  | Unavoidable bytes                                                              |
| ----------------------- | ------------------------------------------------------------------------------ |
| attention, of any kind  | Q, K, V and the output once; backward, their gradients too                     |
| decoding                | K and V in use                                                                 |
| experts                 | the active experts' weights, and the tokens in and out; the rate is the sparse |
| norms                   | the tensors that [their method](#norms) counts                                 |
| models                  | the weights and the cache that a step reads                                    |

The data sheet's rate assumes a clock that a GPU at its power limit does not hold, and attention's
exponentials are not counted, so no kernel reaches 100% of compute. One that mostly reads can pass 100%
of a copy."""

_DENSE_BF16 = {"NVIDIA H100 80GB HBM3": 989.4e12, "NVIDIA H200": 989.4e12}  # by the driver's name
_ITEM_BYTES = {"float8_e4m3fn": 1, "bfloat16": 2, "float32": 4}


def add_rates(runs: Collection[Results]) -> None:
    """Give each GPU row the rates that are known for its GPU."""
    for gpu in {run["machine"]["gpu"] for run in runs}:
        everywhere = (row for run in runs if run["machine"]["gpu"] == gpu for row in run["rows"])
        rows = [row for row in everywhere if row["shape"]["device"] == "cuda"]
        copies = [row["copy_bandwidth"] for row in rows if "copy_bandwidth" in row]
        for row in rows:
            if copies:
                row.setdefault("copy_bandwidth", median(copies))
            if gpu in _DENSE_BF16:
                row["tensor_rate"] = _DENSE_BF16[gpu]


def attention_bytes(shape: Mapping[str, int | str], phase: str) -> int:
    """Count Q, K, V and the output; the backward pass reads those, and moves a gradient for each."""
    heads, size = int(shape["heads"]), int(shape["head_size"])
    kv_heads, value_size = int(shape.get("kv_heads", heads)), int(shape.get("value_size", size))
    item = _ITEM_BYTES[str(shape["dtype"])]
    inputs = item * (heads * size + kv_heads * (size + value_size))
    output = max(item, 2) * heads * value_size  # FP8 gives bf16
    tokens = int(shape["batch"]) * (int(shape["tokens"]) + int(shape.get("text", 0)))
    return tokens * (inputs + output) * (2 if phase == "backward" else 1)


def share_text(row: Row, phase: str, moved: float, ours: str = OURS, *, sparse: bool = False) -> str:
    """Give the share of the limit, and which limit it is. `moved` is the unavoidable bytes."""
    seconds = {}
    if "copy_bandwidth" in row:
        seconds["memory"] = moved / row["copy_bandwidth"]
    if "tensor_rate" in row and phase in row["flops"]:
        doubled = sparse or row["shape"].get("dtype") == "float8_e4m3fn"
        seconds["compute"] = row["flops"][phase] / row["tensor_rate"] / (2 if doubled else 1)
    if not seconds:
        return "-"
    term = max(seconds, key=seconds.__getitem__)
    percent = 1e5 * seconds[term] / milliseconds(row, ours, phase)
    return f"{percent:.{int(percent < 10)}f}% {term}"
