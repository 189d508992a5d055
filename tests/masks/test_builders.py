from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from masks import predicates
from masks.predicates import assert_shows
from tilesieve import masks

examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)

counts = st.integers(0, 300) | st.sampled_from([0, 1, 127, 128, 129, 192, 256])
lengths = st.integers(0, 150) | st.sampled_from([0, 1, 32, 128])
windows = st.integers(1, 200) | st.just(2**40)
seeds = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))
index_types = st.sampled_from([torch.int32, torch.int64])


def batches(entries):
    return st.lists(entries, min_size=1, max_size=3)


def scattered(values, device, dtype=None):
    """The values as a view with reversed strides, gaps and an offset."""
    values = torch.as_tensor(values, dtype=dtype)
    room = torch.full(
        [2 * size + 1 for size in reversed(values.shape)], 77, dtype=values.dtype, device=device
    )
    view = room[(slice(1, None, 2),) * values.ndim].permute(*reversed(range(values.ndim)))
    return view.copy_(values)


def filled(rows, width):
    return [row + [0] * (width - len(row)) for row in rows]


@examples
@given(st.sampled_from([(True, 1), (True, 2), (False, 2), (False, 4)]), counts, counts, index_types, seeds)
def test_intervals(device, form, queries, keys, dtype, seed):
    causal, columns = form
    bounds = torch.randint(-3, queries + 4, (2, 3, keys, columns), generator=seed, dtype=dtype)
    bounds[0, 0, ::5], bounds[0, 0, 1::7] = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    mask = masks.intervals(scattered(bounds, device), causal=causal, query_length=queries)
    assert_shows(mask, predicates.intervals(bounds, causal, queries), device)


@examples
@given(
    batches(st.lists(lengths, max_size=5)),
    st.integers(0, 40),
    st.booleans(),
    st.none() | windows,
    index_types,
)
def test_documents_from_lengths_and_offsets(device, rows, spare, causal, window, dtype):
    tokens = max(map(sum, rows)) + spare
    options = {"tokens": tokens, "causal": causal, "window": window}
    expected = torch.stack([predicates.documents(row, tokens, causal, window) for row in rows])
    offsets = [[0, *accumulate(row)] for row in rows]
    assert_shows(masks.documents(rows, device=device, **options), expected, device)
    assert_shows(masks.documents(offsets=offsets, device=device, **options), expected, device)

    table = filled(rows, 5)
    offsets = [[0, *accumulate(row)] for row in table]
    assert_shows(masks.documents(scattered(table, device, dtype), **options), expected, device)
    assert_shows(masks.documents(offsets=scattered(offsets, device, dtype), **options), expected, device)


@examples
@given(counts, st.sampled_from([0.0, 0.01, 0.3]), st.booleans(), st.none() | windows, index_types, seeds)
def test_documents_from_position_ids(device, tokens, break_rate, causal, window, dtype, seed):
    breaks = torch.rand(2, tokens, generator=seed) < break_rate
    jumps = torch.tensor([-50, -1, 0, 2])[torch.randint(4, (2, tokens), generator=seed)]
    ids = 7 + torch.where(breaks, jumps, 1).cumsum(1)
    keep = torch.rand(2, tokens, generator=seed) < 0.9
    same = torch.stack([predicates.alike(row.cumsum(0)) for row in breaks])
    mask = masks.documents(
        position_ids=scattered(ids, device, dtype), causal=causal, window=window, keep=scattered(keep, device)
    )
    assert_shows(mask, same & predicates.band(tokens, tokens, causal, window) & keep[:, None], device)


@pytest.mark.parametrize("sizes", [[3100], [1, 3071, 1], [1023, 1, 1024, 1025], [31, 2100, 33, 0, 900]])
def test_position_ids_of_long_documents(device, sizes):
    ids = torch.cat([torch.arange(size) for size in sizes]).to(device)
    mask = masks.documents(position_ids=ids, causal=False)
    assert_shows(mask, predicates.documents(sizes, sum(sizes), causal=False), device)


@examples
@given(counts, counts, windows, st.booleans(), st.just(0) | counts)
def test_sliding_window(device, tokens, queries, window, causal, global_tokens):
    if global_tokens and not causal:
        queries = min(queries, tokens)
    mask = masks.sliding_window(
        tokens, window, causal=causal, global_tokens=global_tokens, query_length=queries, device=device
    )
    assert_shows(mask, predicates.sliding_window(tokens, window, causal, global_tokens, queries), device)


@examples
@given(batches(st.lists(st.tuples(lengths, lengths), max_size=3)), st.integers(0, 40), index_types)
def test_prefix_lm(device, rows, spare, dtype):
    prefixes = [[prefix for prefix, _ in row] for row in rows]
    sizes = [[prefix + rest for prefix, rest in row] for row in rows]
    tokens = max(map(sum, sizes)) + spare
    expected = torch.stack([predicates.prefix_lm(*row, tokens) for row in zip(prefixes, sizes, strict=True)])
    assert_shows(masks.prefix_lm(prefixes, sizes, tokens=tokens, device=device), expected, device)
    tensors = [scattered(filled(each, 3), device, dtype) for each in (prefixes, sizes)]
    assert_shows(masks.prefix_lm(*tensors, tokens=tokens), expected, device)


@examples
@given(batches(st.lists(st.lists(lengths, min_size=1, max_size=3), min_size=1, max_size=2)), index_types)
def test_shared_prompt(device, rows, dtype):
    tokens = max(sum(map(sum, groups)) for groups in rows)
    expected = torch.stack([predicates.shared_prompt(groups, tokens) for groups in rows])
    assert_shows(masks.shared_prompt(rows, device=device), expected, device)
    table = [filled([*groups, []][:2], 3) for groups in rows]
    assert_shows(masks.shared_prompt(scattered(table, device, dtype), tokens=tokens), expected, device)


@examples
@given(counts, counts, st.booleans(), st.none() | windows, seeds)
def test_key_padding(device, tokens, queries, causal, window, seed):
    options = {"causal": causal, "window": window, "query_length": queries}
    near = predicates.band(queries, tokens, causal, window)
    keep = torch.rand(3, tokens, generator=seed) < 0.7
    assert_shows(masks.key_padding(scattered(keep, device), **options), near & keep[:, None], device)

    used = torch.randint(tokens + 1, (3,), generator=seed)
    mask = masks.key_padding(lengths=scattered(used, device), tokens=tokens, **options)
    assert_shows(mask, near & (torch.arange(tokens) < used[:, None, None]), device)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_keep_is_any_integer_that_is_not_zero(device, dtype):
    limits = torch.iinfo(dtype)
    keep = torch.tensor([0, 1, limits.min or 128, 0, limits.max], dtype=dtype, device=device)
    assert rows_of(masks.key_padding(keep, query_length=1)) == [{1, 2, 4}]


def rows_of(mask, entry=0):
    return [set(row.nonzero().flatten().tolist()) for row in mask.to_dense()[entry, 0].cpu()]


def test_the_example_of_flashmask(device):
    bounds = torch.tensor([2, 2, 4, 4], device=device).view(1, 1, 4, 1)
    assert rows_of(masks.intervals(bounds, causal=True)) == [{0}, {0, 1}, {2}, {2, 3}]


def test_bounds_are_not_shifted_with_the_diagonal(device):
    bounds = torch.tensor([1, 2, 0, 2], device=device).view(1, 1, 4, 1)
    assert rows_of(masks.intervals(bounds, causal=True, query_length=2)) == [{0, 1}, {1, 3}]


def test_an_answer_sees_the_prompt_and_itself(device):
    assert rows_of(masks.shared_prompt([[2, 2, 2]], device=device))[5] == {0, 1, 4, 5}


def test_empty_documents_change_nothing(device):
    expected = [{0}, {0, 1}, {2}]
    assert rows_of(masks.documents([0, 2, 0, 0, 1, 0], device=device)) == expected
    assert rows_of(masks.documents(offsets=[0, 0, 2, 2, 3, 3], device=device)) == expected


def test_tokens_after_the_last_document_are_padding(device):
    assert rows_of(masks.documents([2], tokens=4, causal=False, device=device)) == [
        {0, 1},
        {0, 1},
        set(),
        set(),
    ]
    assert rows_of(masks.documents([], tokens=2, device=device)) == [set(), set()]


def test_a_document_starts_wherever_position_ids_do_not_rise_by_one(device):
    mask = masks.documents(position_ids=[5, 6, 6, 8, 9, 0], device=device)
    assert rows_of(mask) == [{0}, {0, 1}, {2}, {3}, {3, 4}, {5}]


def test_one_layout_serves_a_batch_of_keep(device):
    keep = torch.tensor([[1, 1, 1], [0, 1, 1]], device=device)
    mask = masks.documents([2, 1], keep=keep)
    assert [rows_of(mask, entry) for entry in range(2)] == [[{0}, {0, 1}, {2}], [set(), {1}, {2}]]


def test_expanded_tensors_are_read_in_place(device):
    ids = torch.tensor([0, 1, 0]).expand(4, 3)
    assert_shows(
        masks.documents(position_ids=ids, device=device),
        predicates.documents([2, 1], 3).expand(4, 3, 3),
        device,
    )


def test_an_empty_batch_gives_an_empty_mask(device):
    mask = masks.documents(torch.zeros(0, 3, dtype=torch.int64, device=device), tokens=5)
    assert mask.to_dense().shape == (0, 1, 5, 5)


@pytest.mark.parametrize("convert", [list, tuple, torch.tensor])
def test_values_on_the_host_give_the_token_count(device, convert):
    built = [
        masks.documents(convert([3, 4]), device=device),
        masks.documents(convert([[3, 1], [2, 5]]), device=device),
        masks.documents(offsets=convert([[0, 2, 7], [0, 1, 3]]), device=device),
        masks.prefix_lm(convert([1, 1]), convert([3, 4]), device=device),
        masks.shared_prompt(convert([[1, 2], [3, 1]]), device=device),
        masks.key_padding(lengths=convert([2, 7, 3]), device=device),
    ]
    assert {(mask.query_length, mask.key_length) for mask in built} == {(7, 7)}


def test_a_token_count_from_a_tensor_is_read_once(device):
    offsets = torch.tensor([0, 2, 7], device=device)
    mask = masks.documents(offsets=offsets, tokens=offsets[-1])
    assert [(type(length), length) for length in (mask.query_length, mask.key_length)] == [(int, 7)] * 2


def test_the_default_device_is_that_of_a_tensor_or_else_the_best(device):
    assert masks.documents(torch.tensor([1], device=device), tokens=1).device.type == device
    assert masks.documents(torch.tensor([1]), keep=torch.tensor([1], device=device)).device.type == device
    best = "cuda" if torch.cuda.is_available() else "cpu"
    assert masks.documents([1]).device.type == masks.sliding_window(1, 1).device.type == best
