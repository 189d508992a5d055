"""SparseExperts over a group gives each rank what the whole layer gives on one device."""

import contextlib
import copy
import json
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from distributed.ranks import on_ranks
from moe import reference
from moe.harness import PRECISIONS, SITU, Case, assert_same_state, same
from tilesieve._checkpoints.config import quantization_config
from tilesieve._native import library
from tilesieve.nn import SparseExperts, Workspace

SMALL = {"hidden": 64, "inner": 32}
# Those of seven experts, for each size of group.
OWNERS = {1: [0] * 7, 2: [0, 0, 0, 0, 1, 1, 1], 3: [0, 0, 0, 1, 1, 2, 2], 4: [0, 0, 1, 1, 2, 2, 3]}


def case_of(rank, device, tokens, top_k=3, experts=7, **options):
    """The same weights on every rank, and tokens of its own, whose routes may repeat or be -1."""
    case = Case(device, 0, experts=experts, **{**SMALL, **options})
    case.generator.manual_seed(rank + 1)
    return case.route(torch.randint(-1, experts, (tokens, top_k), generator=case.generator))


def set_input_scales(case, scales):
    for expert, scale in enumerate(scales):
        for name in "gate_proj", "up_proj":
            case.state[f"{expert}.{name}.input_global_scale"] = torch.tensor(float(scale))
    case.layer = case.new_layer()


def check(case, layer):
    """A GPU's order of addition depends on the batch, which shows unless the sums are exact."""
    out = case.run(layer)
    if case.device == "cpu" or case.exact:
        assert same(out, case.layer(*case.inputs))
    else:
        reference.check(out, case.bounds())
    return out


@PRECISIONS
@on_ranks(1, 2, 3, 4)
def test_it_equals_one_device(group, device, quantize):
    case = case_of(
        group.rank(), device, 5 + 11 * group.rank(), quantize=quantize, hidden=288, inner=96, **SITU
    )
    layer = case.new_layer(group=group)
    assert list(layer.experts) == [e for e, rank in enumerate(OWNERS[group.size()]) if rank == group.rank()]
    assert check(case, layer).any()


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden"), [(700, 4, 32), (5, 40, 64), (3, 2, 4128)], ids=["many", "deep", "wide"]
)
@PRECISIONS
@on_ranks(2)
def test_it_is_exact_beyond_one_block_of_threads(group, device, quantize, tokens, top_k, hidden):
    case = case_of(
        group.rank(), device, tokens, top_k, 3, quantize=quantize, hidden=hidden, exact=hidden <= 64
    )
    assert check(case, case.new_layer(group=group)).any()


@PRECISIONS
@on_ranks(1, 3)
def test_ranks_with_nothing_to_send_or_to_do(group, device, quantize):
    case = case_of(group.rank(), device, 0, quantize=quantize)
    layer = case.new_layer(group=group)
    assert check(case, layer).shape == (0, 64)
    for busy in range(group.size()):  # all to the first rank's expert
        check(case.route(torch.zeros(9 * (group.rank() == busy), 2, dtype=torch.int64)), layer)
    for ids in torch.full((4, 2), -1), torch.zeros(4, 0, dtype=torch.int32):
        assert not case.route(ids).run(layer).any()


@PRECISIONS
@on_ranks(4)
def test_more_ranks_than_experts(group, device, quantize):
    case = case_of(group.rank(), device, 6, experts=2, quantize=quantize)
    layer = case.new_layer(group=group)
    assert len(layer.experts) == (group.rank() < 2)
    assert check(case, layer).any()


@pytest.fixture
def second_of_two():
    """A group for tests in which nothing is sent."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_rank_without_experts_leaves_the_meta_device_too(second_of_two, device):
    layer = SparseExperts(1, 64, 32, group=second_of_two, device="meta")
    layer.load_state_dict(Case("cpu", 0, experts=1, **SMALL).state, assign=True)
    assert {buffer.device.type for buffer in layer.to(device).buffers()} == {device}
    assert layer.state_dict() == {}


@PRECISIONS
@on_ranks(2)
def test_ids_of_no_expert_add_nothing_and_nan_stays_in_its_token(group, device, quantize):
    ids = [[0, -1], [-1, -1], [6, 7], [7, -(2**63)], [2**32 + 1, 2], [2**63 - 1, 1 - 2**32], [0, 6]]
    case = case_of(group.rank(), device, 0, quantize=quantize).route(ids)
    case.weights[(case.ids < 0) | (case.ids > 6)] = torch.nan
    layer = case.new_layer(group=group)
    clean = check(case, layer)
    assert clean.any(dim=1).tolist() == [True, False, True, False, True, False, True]
    case.x[1], case.x[6, :2] = torch.nan, torch.tensor([torch.nan, -torch.inf])
    out = case.run(layer)
    assert same(out[:6], clean[:6])
    assert same(out.isnan(), case.layer(*case.inputs).isnan())


@PRECISIONS
@on_ranks(2)
def test_each_rank_may_have_its_own_layout_and_top_k(group, device, quantize):
    case = case_of(group.rank(), device, 12, top_k=2 + group.rank(), quantize=quantize, exact=True)
    layer = case.new_layer(group=group)
    expected = check(case, layer)
    x, ids, weights = case.inputs
    if group.rank() == 0:
        x, ids, weights = x.T.contiguous().T, ids.int().T.contiguous().T, weights.bfloat16()
    else:
        x = torch.cat([x[:, :1], x], 1)[:, 1:]
        x, ids, weights = (each.unflatten(0, (3, 4)) for each in (x, ids, weights))
    assert same(layer(x, ids, weights), expected.view(x.shape))


@contextlib.contextmanager
def bytes_sent(group):
    """What all-to-alls carry to each rank."""
    totals, exchange = [0] * group.size(), dist.all_to_all_single

    def counting(received, sent, received_rows, sent_rows, **options):
        assert len(sent) == sum(sent_rows)
        for rank, rows in enumerate(sent_rows):
            totals[rank] += rows * sent.shape[1:].numel() * sent.itemsize
        return exchange(received, sent, received_rows, sent_rows, **options)

    with mock.patch.object(dist, "all_to_all_single", counting):
        yield totals


@pytest.mark.parametrize(
    ("quantize", "scales", "row_bytes"),
    [(True, [1] * 7, 128 + 8), (True, [1, 3, 1, 3, 5, 5, 1], 128 + 8), (False, [1] * 7, 512)],
    ids=["one-scale", "three-scales", "w4a16"],
)
@on_ranks(3)
def test_a_token_goes_once_to_each_rank_for_each_scale(group, device, quantize, scales, row_bytes):
    cases = [case_of(r, device, 20 * r, 4, quantize=quantize, hidden=256) for r in range(3)]
    case = cases[group.rank()]
    set_input_scales(case, scales)
    layer = case.new_layer(group=group)
    with bytes_sent(group) as sent:
        check(case, layer)

    def routes(sender, owner):
        pairs = [(token, e) for token, ids in enumerate(cases[sender].ids.tolist()) for e in ids]
        return [(token, scales[e]) for token, e in pairs if e >= 0 and OWNERS[3][e] == owner]

    for rank in range(3):
        asked, answered = routes(group.rank(), rank), routes(rank, group.rank())
        assert sent[rank] == 8 + 8 * len(asked) + row_bytes * len(set(asked)) + 512 * len(answered)


@on_ranks(2)
def test_scales_travel_once_and_again_when_one_rank_loads_new_ones(group, device):
    case = case_of(group.rank(), device, 9)
    layer = case.new_layer(group=group)

    def gathers():
        with mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gather:
            check(case, layer)
        return gather.call_count

    assert [gathers(), gathers()] == [2, 1]
    case.state |= {key: 0.37 * each for key, each in case.state.items() if key[0] == "6" and "input" in key}
    case.layer = case.new_layer()
    if group.rank() == 1:
        layer.load_state_dict(case.state)
    assert [gathers(), gathers()] == [2, 1]


@pytest.fixture(scope="module")
def shard_for_each_expert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    state = {
        f"model.layers.3.mlp.experts.{key}": each
        for key, each in Case("cpu", 0, experts=7, **SMALL).state.items()
    }
    files = {key: f"{key.split('.')[5]}.safetensors" for key in state}
    for file in set(files.values()):
        safetensors.torch.save_file({key: state[key] for key in state if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization_config(True)}))
    return folder


@on_ranks(3)
def test_from_pretrained_reads_only_the_ranks_share(group, device, shard_for_each_expert, tmp_path):
    folder = tmp_path / str(group.rank())
    folder.mkdir()
    own = [f"{expert}.safetensors" for expert, rank in enumerate(OWNERS[3]) if rank == group.rank()]
    for name in *own, "config.json", "model.safetensors.index.json":
        (folder / name).symlink_to(shard_for_each_expert / name)
    layer = SparseExperts.from_pretrained(folder, 3, group=group, device=device)
    case = case_of(group.rank(), device, 9)
    check(case, layer)
    whole = case.layer.state_dict()
    assert_same_state(
        layer.state_dict(), {key: whole[key] for key in whole if f"{key[0]}.safetensors" in own}
    )


@on_ranks(2)
def test_a_slice_of_the_channels_and_a_shared_workspace(group, device):
    case = case_of(group.rank(), device, 9, inner=96, exact=True)
    case.layer, workspace = case.new_layer(inner=range(32, 96)), Workspace()
    check(case, case.new_layer(group=group, inner=range(32, 96), workspace=workspace))
    assert workspace.nbytes > 0


@on_ranks(2)
def test_a_copy_shares_the_group_and_a_pickle_is_refused(group, device):
    case = case_of(group.rank(), device, 9)
    layer = case.new_layer(group=group)
    check(case, layer)
    twin = copy.deepcopy(layer)
    assert twin.group is group
    check(case, twin)
    with pytest.raises(TypeError, match=r"cannot be pickled; save its state_dict\(\)"):
        pickle.dumps(layer)


@on_ranks(2)
def test_autocast_inference_mode_and_no_gradient(group, device):
    case = case_of(group.rank(), device, 9)
    layer = case.new_layer(group=group)
    with torch.inference_mode():
        expected = check(case, layer)
    with torch.autocast(device, torch.float16):
        assert same(layer(case.x.float(), case.ids, case.weights), expected.half())
    out = layer(case.x.requires_grad_(), case.ids, case.weights)
    assert same(out.detach(), expected)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        out.sum().backward()


@on_ranks(3)
def test_one_ranks_bad_input_raises_on_all_and_the_layer_still_works(group, device):
    case = case_of(group.rank(), device, 6)
    layer = case.new_layer(group=group)
    x, ids, weights = case.inputs
    for inputs, message in [
        ((x.float(), ids, weights), "x has dtype float32"),
        ((x[:, :32], ids, weights), r"x has shape \[6, 32\]"),
        ((x[:5], ids, weights), r"have shapes \[5, 64\]"),
        ((x.tolist(), ids, weights), "x is a list"),
        ((x.to("meta"), ids, weights), "x is on meta"),
        ((x, ids.float(), weights), "topk_ids has dtype float32"),
        ((x, ids, weights.double()), "topk_weights has dtype float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*(inputs if group.rank() == 1 else case.inputs))
    check(case, layer)


@on_ranks(2)
def test_ranks_with_different_layers_all_raise(group, device):
    inputs = case_of(group.rank(), device, 6).inputs
    usual = {"num_experts": 7, "hidden_size": 64, "inner_size": 64, "group": group, "device": device}
    for name, value in {
        "num_experts": 8,
        "quantize_activations": False,
        "activation": "situ",
        "inner": range(32),
    }.items():
        with pytest.raises(ValueError, match=f"ranks disagree on {name}: "):
            SparseExperts(**usual | ({name: value} if group.rank() else {}))(*inputs)


@on_ranks(2)
def test_the_debug_switch_names_an_id_of_no_expert_on_every_rank(group, device):
    case = case_of(group.rank(), device, 0).route([[0, -1], [6, 6 + group.rank()]])
    before = library().debug_enabled()
    library().set_debug_enabled(True)
    try:
        with pytest.raises(ValueError, match=r"topk_ids\[1, 1\] is 7, but must be from 0 to 6"):
            case.new_layer(group=group)(*case.inputs)
    finally:
        library().set_debug_enabled(before)


def test_a_layer_that_cannot_be(second_of_two):
    with pytest.raises(ValueError, match=r"experts is range\(0, 2\), but must be None with a group"):
        SparseExperts(4, 32, 32, experts=range(2), group=second_of_two)
    with pytest.raises(ValueError, match="8193 experts, but must be from 1 to 8192 for 2 ranks"):
        SparseExperts(8193, 32, 32, group=second_of_two)
    with pytest.raises(TypeError, match="group is a list"):
        SparseExperts(4, 32, 32, group=[0, 1])


@on_ranks(2)
def test_more_experts_than_one_process_may_own(group, device):
    live = [0, 4095, 4096, 8191]
    case = case_of(group.rank(), device, 0, experts=4, hidden=32, exact=True).draw(5)
    layer = SparseExperts(8192, 32, 32, group=group, device=device)
    layer.load_state_dict(
        {f"{live[int(key[0])]}{key[1:]}": each for key, each in case.state.items()}, strict=False
    )
    ids = torch.tensor(live, device=device)[case.ids]
    assert same(layer(case.x, ids, case.weights), case.run())


@pytest.fixture
def alone(device, monkeypatch):
    """A group of just this process. On a GPU it uses NCCL, which takes only one rank for each."""
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@PRECISIONS
def test_over_the_devices_own_back_end_and_on_a_side_stream(alone, device, quantize):
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        case = case_of(0, device, 0, quantize=quantize)
        layer = case.new_layer(group=alone)
        for tokens in 9, 0:
            check(case.draw(tokens), layer)


def test_compiled_code_steps_out_for_it(alone, device):
    case = case_of(0, device, 0)
    layer = case.new_layer(group=alone)
    compiled = torch.compile(lambda x, *routes: 2 * layer(x / 2, *routes), backend="eager")
    for tokens in 9, 0, 4:
        x, *routes = case.draw(tokens).inputs
        assert same(compiled(x, *routes), 2 * layer(x / 2, *routes))


@pytest.mark.gpu
def test_a_cuda_graph_is_refused(second_of_two):
    case = case_of(0, "cuda", 9)
    layer = case.new_layer(group=second_of_two)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x = case.x + 1
        with pytest.raises(NotImplementedError, match="cannot be captured in a CUDA graph"):
            layer(x, case.ids, case.weights)
