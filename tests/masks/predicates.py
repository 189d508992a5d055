"""What each builder means, stated over (query, key) pairs with no intervals in sight."""

import torch


def positions(queries, keys):
    """Query positions as a column and key positions as a row, both counted from the end."""
    return torch.arange(keys - queries, keys)[:, None], torch.arange(keys)[None, :]


def band(queries, keys, causal, window=None):
    query, key = positions(queries, keys)
    visible = torch.ones(queries, keys, dtype=torch.bool)
    if causal:
        visible &= key <= query
    left, right = window if isinstance(window, tuple) else (window, window)
    if left is not None:
        visible &= query - key < left
    if right is not None:
        visible &= key - query < right
    return visible


def labels(values, lengths, tokens):
    """Each value repeated by its length, then cut or filled with -1 to the token count."""
    repeated = [value for value, length in zip(values, lengths, strict=True) for _ in range(length)]
    return torch.tensor((repeated + [-1] * tokens)[:tokens], dtype=torch.int64)


def alike(label):
    return (label[:, None] == label[None, :]) & (label >= 0)


def documents(lengths, tokens, causal=True, window=None):
    return alike(labels(range(len(lengths)), lengths, tokens)) & band(tokens, tokens, causal, window)


def sliding_window(tokens, window, causal, global_tokens, queries):
    query, key = positions(queries, tokens)
    is_global = (key < global_tokens) | ((query >= 0) & (query < global_tokens))
    return band(queries, tokens, causal) & (is_global | band(queries, tokens, False, window))


def prefix_lm(prefix_lengths, lengths, tokens):
    parts = [part for p, length in zip(prefix_lengths, lengths, strict=True) for part in (p, length - p)]
    in_prefix = labels([1, 0] * len(lengths), parts, tokens) == 1
    return documents(lengths, tokens, causal=False) & (band(tokens, tokens, True) | in_prefix)


def shared_prompt(groups, tokens):
    parts = [length for group in groups for length in group]
    in_prompt = labels([index == 0 for group in groups for index in range(len(group))], parts, tokens) == 1
    return documents([sum(group) for group in groups], tokens) & (in_prompt | documents(parts, tokens))


def intervals(bounds, causal, queries):
    row = torch.arange(queries)[:, None]
    column = bounds[..., None, :, :].unbind(-1)
    match causal, len(column):
        case True, 1:
            hidden = row >= column[0]
        case True, 2:
            hidden = (column[0] <= row) & (row < column[1])
        case False, 2:
            hidden = (row >= column[0]) | (row < column[1])
        case False, 4:
            hidden = ((column[0] <= row) & (row < column[1])) | ((column[2] <= row) & (row < column[3]))
    return ~hidden & band(queries, bounds.shape[2], causal)


def blocks(keep, queries, keys):
    return keep[:, :, torch.arange(queries)[:, None] // 128, torch.arange(keys) // 128] != 0


def assert_shows(mask, visible, device):
    """`visible` is [queries, keys], [batch, queries, keys] or [batch, heads, queries, keys]."""
    expected = {2: visible[None, None], 3: visible[:, None], 4: visible}[visible.ndim]
    assert mask.device.type == device
    assert (mask.batch, mask.heads, mask.query_length, mask.key_length) == expected.shape
    torch.testing.assert_close(mask.to_dense().cpu(), expected)
