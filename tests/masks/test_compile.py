import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from masks import predicates
from masks.predicates import assert_shows
from tilesieve import masks


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, dynamic=True, backend=counter), counter


OPERATOR_ARGUMENTS = {
    "mask_intervals": lambda t: (t([[[[3], [2], [4]]] * 2] * 3), True, 200),
    "mask_documents": lambda t: (t([100, 90]), None, None, t([[1] * 200] * 3), 200, True, 50, 50),
    "mask_sliding_window": lambda t: (300, 130, 20, None, False, 4),
    "mask_prefix_lm": lambda t: (t([1, 2]), t([[70, 80], [3, 4]]), 150),
    "mask_shared_prompt": lambda t: (t([[[2, 3, 4], [5, 6, 0]]] * 4), 129),
    "mask_key_padding": lambda t: (None, t([5, 140]), 140, 3, True, None, None),
}


@pytest.mark.parametrize("name", OPERATOR_ARGUMENTS)
def test_builders_pass_opcheck(device, name):
    arguments = OPERATOR_ARGUMENTS[name](lambda values: torch.tensor(values, device=device))
    torch.library.opcheck(
        getattr(torch.ops.tilesieve, name), (*arguments, torch.empty(0, device=device).device)
    )


def test_expansion_passes_opcheck(device):
    mask = masks.sliding_window(130, 4, query_length=9, device=device)
    torch.library.opcheck(torch.ops.tilesieve.mask_expand, (mask._storage, None, 9, 130))


LAYOUTS = [[100, 50, 7], [20, 130, 7], [300, 400, 90, 11], [5, 6]]


def test_a_mask_passed_in_compiles_once(device):
    function, counter = compiled(lambda mask: mask.to_dense()[0, 0])
    for lengths in LAYOUTS:
        visible = function(masks.documents(lengths, device=device))
        assert torch.equal(visible.cpu(), predicates.documents(lengths, sum(lengths)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("given", ["lengths", "offsets", "position_ids"])
def test_documents_built_inside_compile_once(device, given):
    function, counter = compiled(lambda values, x: masks.documents(**{given: values}, tokens=x.shape[0]))
    for lengths in LAYOUTS:
        values = {
            "lengths": torch.tensor(lengths),
            "offsets": torch.tensor([0, *lengths]).cumsum(0),
            "position_ids": torch.cat([torch.arange(length) for length in lengths]),
        }[given]
        mask = function(values.to(device), torch.empty(sum(lengths)))
        assert_shows(mask, predicates.documents(lengths, sum(lengths)), device)
    assert counter.frame_count == 1


def test_a_list_of_new_lengths_compiles_nothing_new(device):
    function, counter = compiled(lambda lengths: masks.documents(lengths, device=device))
    for lengths in ([100, 50, 7], [20, 300, 9], [4, 3, 2]):
        assert_shows(function(lengths), predicates.documents(lengths, sum(lengths)), device)
    assert counter.frame_count == 1


def test_ragged_lists_compile(device):
    function, _ = compiled(lambda groups: masks.shared_prompt(groups, device=device))
    groups = [[4, 5], [6, 7, 8]]
    assert_shows(function(groups), predicates.shared_prompt(groups, 30), device)


def test_tokens_is_needed_for_a_tensor_of_lengths():
    function, _ = compiled(masks.documents)
    with pytest.raises(Exception, match="tokens is needed when lengths is a tensor"):
        function(torch.tensor([2, 3]))


def every_builder(bounds, lengths):
    tokens = bounds.shape[2]
    built = [
        masks.intervals(bounds, causal=True, query_length=tokens - 3),
        masks.sliding_window(tokens, 9, global_tokens=2, device=bounds.device),
        masks.prefix_lm(lengths, lengths, tokens=tokens),
        masks.shared_prompt(lengths[None], tokens=tokens),
        masks.key_padding(bounds[:, 0, :, 0], causal=True),
        masks.key_padding(lengths=lengths, tokens=tokens),
    ]
    return [mask.to_dense() for mask in built]


def test_every_builder_compiles_once_under_inductor(device):
    function, counter = compiled(every_builder, backend="inductor")
    for tokens, lengths in [(150, [40, 50, 60]), (700, [9, 200, 300, 8])]:
        arguments = (
            torch.randint(tokens, (2, 1, tokens, 1), device=device),
            torch.tensor(lengths, device=device),
        )
        torch.testing.assert_close(function(*arguments), every_builder(*arguments))
    assert counter.frame_count == 1
