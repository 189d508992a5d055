"""Shares of the hardware limit, and the ranking by distance from the goal. The figures are invented."""

import pytest

from bench.test_bench_page import MACHINE, rendered, row
from tilesieve.bench._goals import Standing, ranking
from tilesieve.bench._limits import add_rates, attention_bytes, share_text

H100 = "NVIDIA H100 80GB HBM3"


def on(gpu, *rows):
    return {"machine": {**MACHINE, "gpu": gpu}, "rows": rows}


@pytest.mark.parametrize(
    ("gpu", "dtype", "moved", "sparse", "expected"),
    [
        (H100, "bfloat16", 1e9, False, "51% compute"),
        (H100, "bfloat16", 3e9, False, "75% memory"),
        (H100, "bfloat16", 1e8, True, "25% compute"),
        (H100, "float8_e4m3fn", 1e8, False, "25% compute"),
        ("Unknown", "bfloat16", 1e8, False, "2.5% memory"),
    ],
)
def test_the_larger_term_is_the_limit(gpu, dtype, moved, sparse, expected):
    case = row("full-8k", "dense", (2, 2), copy_bandwidth=2e12)
    case["shape"]["dtype"] = dtype
    add_rates([on(gpu, case)])
    assert share_text(case, "forward", moved, sparse=sparse) == expected


def test_a_copy_serves_only_the_gpu_rows_of_its_own_gpu():
    copied, same, other, cpu = (row("case", "dense", (2, 2)) for _ in range(4))
    copied["copy_bandwidth"], cpu["shape"]["device"] = 2e12, "cpu"
    add_rates([on(H100, copied), on(H100, same, cpu), on("Unknown", other)])
    assert [share_text(each, "forward", 4e9) for each in (same, other, cpu)] == ["100% memory", "-", "-"]


def test_attention_moves_each_tensor_once():
    shape = {"batch": 2, "tokens": 5, "heads": 4, "kv_heads": 1, "head_size": 8, "value_size": 3}
    q, k, v, out = 4 * 8, 8, 3, 4 * 3
    assert attention_bytes({**shape, "dtype": "bfloat16"}, "backward") == 10 * 2 * 2 * (q + k + v + out)
    assert attention_bytes({**shape, "dtype": "float8_e4m3fn"}, "forward") == 10 * (q + k + v + 2 * out)


def test_times_and_ratios_share_one_ranking():
    standings = [
        Standing("ratio", "", 2, 1, 2.2),
        Standing("met as printed", "", 2.196, 1, 2.2),
        Standing("quick", "", 14, 35, 15, " µs", 1),
        Standing("slow", "", 45, 35, 15, " µs", 1),
    ]
    _, counts, _, table = ranking("Card", standings)
    assert counts == "Figures that have a goal: 4. Short of it: 2. Short of the floor: 1."
    assert [" ".join(line.split()) for line in table.splitlines()[2:]] == [
        "| 200.0% | `slow` | | 45.0 µs (misses the floor) | 35 µs / 15 µs |",
        "| 10.0% | `ratio` | | 2.00x | 1x / 2.2x |",
    ]


def test_each_sparse_mask_and_their_mean_are_judged(tmp_path):
    page = rendered(tmp_path, "attention", [row("document-8k", "sparse", (1, 1), {"flex": (1.6, 1.2)})])
    assert (
        "| 33.3% | `sparse` | backward, over FlexAttention, mean of the group | 1.20x (misses the floor) "
        "| 1.4x / 1.6x | | 25.0% | `document-8k` | backward, over FlexAttention | 1.20x (misses the floor) "
        "| 1.25x / 1.5x | | 6.2% | `sparse` | forward,"
    ) in page["performance.md"]
