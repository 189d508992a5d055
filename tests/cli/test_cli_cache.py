"""`tilesieve cache` and `tilesieve info`."""

import pytest

from tilesieve._kernels import compile_kernel, kernel_specs

KEY = "0123456789abcdef" * 2


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESIEVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_real_entry_is_listed_and_cleared(command, cache):
    (spec,) = (each for each in kernel_specs("sm_80") if each.name == "mask_sum_lengths")
    compile_kernel(spec, "sm_80")
    assert command("cache list").startswith("mask_sum_lengths.sm_80\n1 kernel (")
    assert f"MB) in {cache}" in command("info")
    assert "Deleted 1 kernel " in command("cache clear")
    assert not list(cache.iterdir())


def test_clearing_spares_all_that_is_not_ours(command, cache):
    entry, record = f"norm.bf16.sm_90a.{KEY}", f"native_fp4.sm_120.{KEY}.passed"
    ours = [f"{entry}.kernel", f"{entry}.lock", f"{entry}.kernel.123.tmp"]
    theirs = [
        "notes.txt",
        "linux.kernel",
        "poetry.lock",
        "a.tmp",
        f"{entry}.kernel.bak",
        f"sub/{entry}.kernel",
    ]
    theirs.append(f"folder.sm_80.{KEY}.kernel/inside")
    for name in (*ours, record, *theirs):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("x")

    def left():
        return {str(path.relative_to(cache)) for path in cache.rglob("*") if path.is_file()}

    assert "Kept the self-test's records" in command("cache clear")
    assert left() == {record, *theirs}
    command("cache clear --all")
    assert left() == set(theirs)


def test_every_kernels_name_is_known_for_ours(command, cache):
    names = {
        spec.name for architecture in ("sm_90a", "sm_100a", "sm_120a") for spec in kernel_specs(architecture)
    }
    cache.mkdir()
    for name in names:
        (cache / f"{name}.sm_90a.{KEY}.kernel").touch()
    assert f"Deleted {len(names)} kernels" in command("cache clear")


def test_a_missing_folder_is_empty_and_stays_missing(command, cache):
    assert "Deleted 0 kernels" in command("cache clear")
    assert not cache.exists()


def test_info_reports_a_cache_that_is_a_file(command, cache):
    cache.touch()
    assert "Not a directory" in command("cache clear", status=1)
    facts = dict(line.strip().split("  ", 1) for line in command("info").splitlines())
    assert "unusable" in facts["Cache"]
    assert {"Tilesieve", "PyTorch", "NVRTC", "Driver", "GPU"} <= set(facts)
