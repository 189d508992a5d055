"""The real NVRTC, the switches and `tilesieve precompile`. The cache's failure cases are in tests/cpp."""

import os

import pytest
from cuda import pathfinder

from tilesieve import _native
from tilesieve._kernels import KernelSpec, compile_kernel, kernel_specs
from tilesieve.cli import main

SPEC = KernelSpec("fill", "template <int N> __global__ void fill(int* out) { *out = N; }", "fill<7>")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh_search():
    _native.toolchain.cache_clear()
    yield
    _native.toolchain.cache_clear()


def test_a_truncated_entry_is_compiled_again():
    first = compile_kernel(SPEC, "sm_80")
    assert compile_kernel(SPEC, "sm_80") == first._replace(from_cache=True)
    os.truncate(first.file, first.file.stat().st_size // 2)
    again = compile_kernel(SPEC, "sm_80")
    assert (again.from_cache, again.cubin) == (False, first.cubin)


def test_the_cache_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("TILESIEVE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compile_kernel(SPEC, "sm_80").file.parent == tmp_path / "tilesieve"


def test_a_compile_error_carries_the_log(cache):
    with pytest.raises(RuntimeError, match=r'(?s)cannot compile fill for sm_90a.*"missing" is undefined'):
        compile_kernel(SPEC._replace(source=SPEC.source.replace("= N", "= missing")), "sm_90a")
    assert list(cache.iterdir()) == []


def test_line_info_switch(monkeypatch):
    monkeypatch.setenv("TILESIEVE_LINE_INFO", "0")
    assert b"fill.cu" not in compile_kernel(SPEC, "sm_90a").cubin
    monkeypatch.setenv("TILESIEVE_LINE_INFO", "1")
    assert b"fill.cu" in compile_kernel(SPEC, "sm_90a").cubin


def test_compile_log_switch(monkeypatch, capfd):
    monkeypatch.setenv("TILESIEVE_COMPILE_LOG", "0")
    compile_kernel(SPEC, "sm_80")
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("TILESIEVE_COMPILE_LOG", "1")
    compile_kernel(SPEC, "sm_80")
    compile_kernel(SPEC, "sm_89")
    log = capfd.readouterr().err
    assert "fill for sm_80 read from the cache" in log
    assert "fill for sm_89 compiled" in log
    assert "registers" in log


def test_missing_nvrtc_says_how_to_get_it(fresh_search, monkeypatch):
    def not_found(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.delenv("TILESIEVE_NVRTC", raising=False)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", not_found)
    with pytest.raises(RuntimeError, match=r"NVRTC, which was not found.*TILESIEVE_NVRTC"):
        compile_kernel(SPEC, "sm_90a")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TILESIEVE_NVRTC", "/absent/libnvrtc.so", "cannot load NVRTC.*/absent/libnvrtc.so"),
        ("TILESIEVE_NVRTC", "libm.so.6", "needs NVRTC.*libm.so.6"),
        ("TILESIEVE_CUDA_INCLUDE", "/absent", "/absent lacks CUDA's.*TILESIEVE_CUDA_INCLUDE"),
    ],
)
def test_a_wrong_path_is_named(fresh_search, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(RuntimeError, match=message):
        compile_kernel(SPEC, "sm_90a")


@pytest.fixture
def one_kernel():
    return ["precompile", "--arch", "sm_80", "--only", kernel_specs("sm_80")[0].name]


def test_precompile_fills_a_cache_that_can_be_carried(one_kernel, tmp_path, monkeypatch, capsys):
    assert main([*one_kernel, "--copy-to", str(tmp_path / "carried")]) == 0
    assert f"] compiled {one_kernel[-1]}" in capsys.readouterr().out
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "carried"))
    assert main(one_kernel) == 0
    assert "] compiled" not in capsys.readouterr().out


def test_precompile_fails_if_it_cannot_store(one_kernel, cache, capsys):
    cache.write_text("a file")
    assert main(one_kernel) == 1
    assert f"cannot cache kernels in {cache}" in capsys.readouterr().err


def test_precompile_lists_without_compiling(cache, capsys):
    assert main(["precompile", "--arch", "sm_90a", "--list"]) == 0
    assert capsys.readouterr().out.split() == [spec.name for spec in kernel_specs("sm_90a")]
    assert not cache.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "h100"], "architecture is 'h100'"),
        (["--arch", "sm_75"], "sm_80 or newer"),
        (["--arch", "sm_999"], "does not know sm_999a"),
        (["--arch", "sm_90a", "--only", "nothing"], "'nothing' matches no kernel"),
        (["--arch", "sm_90a", "--jobs", "0"], "--jobs is 0"),
    ],
)
def test_precompile_refuses_bad_arguments(arguments, message, capsys):
    assert main(["precompile", *arguments]) == 1
    assert message in capsys.readouterr().err
