"""What is particular to the CPU back end: float64, blocks of columns, threads and scratch."""

import pytest
import torch

from norm.harness import DTYPES, OPERATORS, Data, assert_same_bits
from tilesieve._native import library

each_operator = pytest.mark.parametrize("operator", OPERATORS)
FP32, FP64 = ((dtype, dtype) for dtype in (torch.float32, torch.float64))


@pytest.fixture
def set_threads():
    before = library().worker_count()
    yield library().set_worker_count
    library().set_worker_count(before)


@each_operator
@pytest.mark.parametrize("dtypes", [*DTYPES, FP64], ids=str)
def test_every_dtype_around_the_ends_of_vectors_and_blocks(operator, dtypes):
    for width in 1, 33, 1023, 1025, 4097:
        Data("cpu", operator, 8, width, dtypes=dtypes).check()


@pytest.mark.parametrize("operator", ["rms", "poly"])
def test_long_sums_of_equal_terms(operator):
    """Their rounding errors all fall the same way."""
    data = Data("cpu", operator, 1, 262144, dtypes=FP32)
    data.x.fill_(1.1)
    data.check()


@each_operator
def test_any_number_of_threads_gives_the_same_bits(operator, set_threads):
    data = Data("cpu", operator, 1001, 1100, dtypes=FP32)
    set_threads(1)
    expected = data.run()
    for count in 2, 3, 32:
        set_threads(count)
        assert_same_bits(data.launch(), expected)


@pytest.mark.parametrize("width", [1, 128, 4096, 262144])
def test_rms_norms_scratch_does_not_grow_with_the_rows(width):
    x = torch.empty(width).expand(2**30, width)
    assert library().rms_norm_backward_workspace(x) <= max(64 * 4 * width, 2**20)
