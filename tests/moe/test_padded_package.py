"""The Python side of paired_nvfp4_kernels: tactics, the reference module, and living beside the original."""

import subprocess
import sys

import pytest
import torch

from moe import padded
from tilesieve.compat import paired_nvfp4_kernels as package
from tilesieve.compat.paired_nvfp4_kernels import _tactics, reference


@pytest.fixture
def sm100(monkeypatch):
    monkeypatch.setattr(_tactics, "LOADED", _tactics.SM100)
    return _tactics.SM100


@pytest.fixture
def sm120(monkeypatch):
    monkeypatch.setattr(_tactics, "LOADED", _tactics.SM120)
    return _tactics.SM120


def test_the_helpers_agree_with_the_operators():
    assert package.loaded_arch() in package.built_archs()
    assert package.is_available() == torch.cuda.is_available()
    assert package.group_mm_configs() == padded.ops.group_mm_configs()
    fused_ids = {config_id for config_id, _, _ in package.fused_swiglu_tactics()}
    assert fused_ids == set(range(len(padded.ops.group_mm_swiglu_configs())))
    assert package.DEFAULT_TACTIC in package.all_tactics()


def test_sm100_tactics(sm100):
    assert package.suggest_tactic(4096) == (0, 2, 1)
    assert package.valid_clusters("sparse_2sm_256x128", 4) == [(2, 1), (2, 2), (4, 1)]
    assert package.valid_clusters("fused_1sm_128x64", max_product=2) == [(1, 1), (1, 2), (2, 1)]
    assert len(package.all_tactics()) == 4 * 6 + 4 * 9
    assert package.fused_swiglu_tactics(max_cluster_product=1) == [(2, 1, 1)]
    with pytest.raises(RuntimeError, match="even cluster_m"):
        sm100.check(sm100.configs, (0, 1, 1), 256)


def test_sm120_tactics(sm120):
    assert [package.suggest_tactic(rows) for rows in (767, 768)] == [(2, 1, 1), (3, 1, 1)]
    assert package.all_tactics() == [(config_id, 1, 1) for config_id in range(8)]
    with pytest.raises(RuntimeError, match="1x1 cluster"):
        sm120.check(sm120.configs, (0, 2, 1), 256)
    four_splits = package.group_mm_configs().index("sparse_1sm_128x64_sk4"), 1, 1
    sm120.check(sm120.configs, four_splits, 800)
    with pytest.raises(RuntimeError, match="can_implement"):
        sm120.check(sm120.configs, four_splits, 768)


def test_gate_and_up_rows_alternate_by_32():
    starts = 0, 64, 32, 96
    assert package.interleave_gate_up_rows(64).tolist() == [start + i for start in starts for i in range(32)]
    with pytest.raises(ValueError, match="n is 96, but must be a multiple of 64"):
        package.interleave_gate_up_rows(96)


def test_pruning_keeps_the_heaviest_pairs():
    w = torch.tensor([[5, 0, -3, 3, 1, 1, 2, -3.5]])
    assert reference.prune_paired_4of8(w).tolist() == [[0, 0, -3, 3, 0, 0, 2, -3.5]]
    assert reference.is_paired_4of8(reference.prune_paired_4of8(w))
    assert not reference.is_paired_4of8(torch.tensor([1, 0, 1, 0, 0, 1, 0, 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_rounds_ties_toward_zero(dtype):
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.26, 5.1, 100], dtype=dtype)
    rounded = [0, 0.5, 1, 1.5, 2, 3, 4, 0.5, 6, 6]
    assert reference.round_to_e2m1(x).tolist() == (-reference.round_to_e2m1(-x)).tolist() == rounded


def test_packing_puts_the_first_code_low_and_drops_the_sign_of_zero():
    packed = reference.pack_e2m1(torch.tensor([0.5, -6, -0.0, 3]))
    assert (packed.dtype, packed.tolist()) == (torch.uint8, [0xF1, 0x50])
    assert reference.unpack_e2m1(packed).tolist() == [0.5, -6, 0, 3]


def test_weights_are_quantised_without_a_global_scale():
    w = torch.zeros(4, 32)
    w[:3, :2] = torch.tensor([[12, -5], [1e-3, -1e-3], [1e4, 448]])
    packed, scales, values = reference.quantize_weight(w)
    assert (scales.dtype, scales.flatten().tolist()) == (torch.uint8, [0x40, 0, 0x7E, 0])
    assert packed[:, 0].tolist() == [0xC7, 0, 0x27, 0]
    assert values[:, :2].tolist() == [[12, -4], [0, 0], [2688, 448], [0, 0]]


def test_the_reference_reads_weights_as_the_operators_do(device):
    packed, scales, matrix = padded.dense_weights(device, 2, 8, 64)
    padded.assert_equal(reference.dequantize_weight(packed, scales), matrix.float())
    pruned = reference.prune_paired_4of8(padded.randn(device, 1, 8, 64))
    product = padded.Product(device, [3], 8, 64)
    packed, scales, values = reference.quantize_weight(pruned)
    product.weights, product.matrix = padded.ops.compress(packed, scales, 64), values.double()
    product.check(product.run())


@pytest.fixture
def beside_the_original(tmp_path):
    """Runs a script where another paired_nvfp4_kernels is installed, whose extension defines an operator."""
    folder = tmp_path / "paired_nvfp4_kernels"
    folder.mkdir()
    (folder / "__init__.py").write_text("import importlib\nimportlib.import_module(__name__ + '._C_sm100')")
    (folder / "_C_sm100.py").write_text(
        "import torch\ntorch.library.define('paired_nvfp4::group_mm', '() -> ()')"
    )
    return lambda script: subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )


def test_install_gives_the_original_name_our_operators(beside_the_original):
    result = beside_the_original(
        "import importlib.metadata, tilesieve.compat; tilesieve.compat.install()\n"
        "import paired_nvfp4_kernels.reference as reference, paired_nvfp4_kernels as package, torch\n"
        "print(reference.__name__, importlib.metadata.version('paired-nvfp4-kernels'), package.__version__)\n"
        "print(len(torch.ops.paired_nvfp4.group_mm_configs()))"
    )
    expected = ["tilesieve.compat.paired_nvfp4_kernels.reference", "0.14.0", "0.14.0", "8"]
    assert result.stdout.split() == expected, result.stderr


@pytest.mark.parametrize(
    "prefixes", [("", "tilesieve.compat."), ("tilesieve.compat.", "")], ids=["theirs", "ours"]
)
def test_whichever_package_comes_second_is_refused(beside_the_original, prefixes):
    result = beside_the_original(
        "".join(f"import {prefix}paired_nvfp4_kernels; print('loaded')\n" for prefix in prefixes)
    )
    assert result.stdout.split() == ["loaded"]
    assert "ImportError: paired_nvfp4_kernels and Tilesieve's drop-in module both define" in result.stderr
