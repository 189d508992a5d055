import pytest
import torch

from tilesieve.compat import natten


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    natten.context.NattenContext.reset()


def state():
    return {
        "memory": natten.get_memory_usage_preference().value,
        "kv": natten.is_kv_parallelism_in_fused_na_enabled(),
        "deterministic": natten.are_deterministic_algorithms_enabled(),
        "flex": natten.is_flex_compile_allowed(),
        "backprop": natten.is_flex_compile_backprop_allowed(),
        "fused": natten.is_fused_na_enabled(),
    }


DEFAULTS = {"memory": 0, "kv": True, "deterministic": False, "flex": False, "backprop": False, "fused": True}


@pytest.mark.parametrize(
    ("setter", "arguments", "changes"),
    [
        ("set_memory_usage_preference", ["unrestricted"], {"memory": 2}),
        ("use_kv_parallelism_in_fused_na", [False], {"kv": False}),
        ("use_deterministic_algorithms", [], {"deterministic": True}),
        ("allow_flex_compile", [], {"flex": True}),
        ("allow_flex_compile", [True, True], {"flex": True, "backprop": True}),
        ("disable_fused_na", [], {"fused": False}),
        ("use_autotuner", [True, True], {}),
    ],
)
def test_a_setter_changes_only_its_own_getters_until_a_reset(setter, arguments, changes):
    getattr(natten, setter)(*arguments)
    assert state() == DEFAULTS | changes
    natten.context.NattenContext.reset()
    assert state() == DEFAULTS


def test_memory_preferences_exclude_one_another():
    names = ["default", "strict", "unrestricted"]
    for name in names:
        natten.set_memory_usage_preference(name)
        assert [each for each in names if getattr(natten, f"is_memory_usage_{each}")()] == [name]
    with pytest.raises(ValueError, match="default, strict, unrestricted"):
        natten.set_memory_usage_preference("lavish")


def test_disabling_flex_compile_turns_it_off():
    natten.allow_flex_compile(backprop=True)
    natten.disable_flex_compile_backprop()
    assert state() == DEFAULTS | {"flex": True}
    natten.allow_flex_compile_backprop()
    natten.disable_flex_compile()
    assert state() == DEFAULTS


def test_kv_parallelism_stays_off_under_either_determinism(monkeypatch):
    natten.use_kv_parallelism_in_fused_na(False)
    natten.use_deterministic_algorithms()
    with pytest.raises(RuntimeError, match="cannot be turned on"):
        natten.use_kv_parallelism_in_fused_na()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.warns(UserWarning, match="deterministic"):
        natten.use_kv_parallelism_in_fused_na()
    assert not natten.is_kv_parallelism_in_fused_na_enabled()


def test_old_code_that_probes_takes_the_fused_path():
    assert natten.HAS_LIBNATTEN
    assert natten.has_fused_na()
    assert natten.has_bfloat(0)
    assert natten.has_cuda() == torch.cuda.is_available()


@pytest.mark.parametrize("backend", ["cutlass", "cutlass_hopper", "cutlass_blackwell", "flex"])
@pytest.mark.parametrize(("kind", "grid"), [("fmha", (8,)), ("fna", (8,)), ("fna", (4, 4, 4))])
def test_configurations_have_nattens_form(backend, kind, grid):
    x = torch.zeros(1, *grid, 1, 8)
    for prefix in ["get"] if backend == "flex" else ["get", "get_bwd"]:
        getter = getattr(natten, f"{prefix}_configs_for_{backend}_{kind}")
        (tiles,) = getter(x, x, x)
        if (prefix, backend) == ("get", "cutlass_hopper"):
            tiles, schedule = tiles
            assert isinstance(schedule, natten.types.KernelSchedule)
        assert torch.tensor(tiles).shape == ((2, len(grid)) if kind == "fna" else (2,))
        assert getter(*[x.int()] * 3) == []
        assert len(getter(*[x.to(torch.float8_e4m3fn)] * 3)) == (prefix == "get")
