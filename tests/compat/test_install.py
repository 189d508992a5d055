"""`install()` changes the whole interpreter, so each case runs in a new one."""

import subprocess
import sys
import textwrap
from importlib.machinery import EXTENSION_SUFFIXES

import pytest


def run(folder, script):
    preamble = (
        "import importlib.metadata as metadata, importlib.util as util, sys, tilesieve.compat as compat\n"
    )
    command = [sys.executable, "-c", preamble + textwrap.dedent(script)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture
def original(tmp_path):
    """A folder that holds another flashmask, installed with its metadata."""
    (tmp_path / "flashmask").mkdir()
    (tmp_path / "flashmask/__init__.py").write_text("__version__ = '3.9'")
    (tmp_path / "flashmask/older.py").touch()
    (tmp_path / "flashmask-3.9.dist-info").mkdir()
    (tmp_path / "flashmask-3.9.dist-info/METADATA").write_text("Name: flashmask\nVersion: 3.9\n")
    return tmp_path


def test_both_names_give_the_same_modules(tmp_path):
    script = """
        compat.install()
        import flashmask.frontend.torch
        from flashmask.frontend.torch import flashmask_attention
        from tilesieve.compat import flashmask as ours
        print(flashmask is ours, flashmask_attention is ours.frontend.torch.flashmask_attention)
        print(flashmask.frontend.torch.__spec__.name, util.find_spec("flashmask") is not None)
    """
    assert run(tmp_path, script) == ["True True", "tilesieve.compat.flashmask.frontend.torch True"]


def test_libraries_find_the_package_without_loading_a_framework(tmp_path):
    script = """
        compat.install()
        print(bool(util.find_spec("flashmask")), bool(util.find_spec("flashmask.frontend.torch")))
        print(util.find_spec("flashmask.absent"), util.find_spec("flashmask_other"))
        import flashmask
        print(metadata.version("flashmask"), metadata.version("FlashMask"), flashmask.__version__)
        print(metadata.packages_distributions()["flashmask"], list(metadata.distributions(name="flash")))
        print(len(metadata.entry_points(group="absent")), "torch" in sys.modules)
    """
    assert run(tmp_path, script) == [
        "True True",
        "None None",
        "4.0.0 4.0.0 4.0.0",
        "['flashmask'] []",
        "0 False",
    ]


def test_natten_has_its_submodules_old_names_and_version(tmp_path):
    script = """
        compat.install()
        from natten.functional import natten2dav
        from natten.utils.varlen import generate_varlen_parameters
        import natten
        print(natten2dav is compat.natten.functional.natten2dav)
        print(metadata.version("natten"), natten.__version__)
    """
    assert run(tmp_path, script) == ["True", "0.21.6 0.21.6"]


def test_a_second_call_changes_nothing(tmp_path):
    script = """
        compat.install()
        import flashmask
        finders = list(sys.meta_path)
        compat.install()
        print(sys.meta_path == finders, len(list(metadata.distributions(name="flashmask"))))
    """
    assert run(tmp_path, script) == ["True 1"]


def test_nothing_is_shadowed_until_it_is_called(original):
    script = """
        import tilesieve.compat.flashmask, flashmask
        print(flashmask.__version__, metadata.version("flashmask"))
    """
    assert run(original, script) == ["3.9 3.9"]


def test_the_low_level_calls_have_every_name_that_flashmask_gives_them(tmp_path):
    script = """
        compat.install()
        from flashmask.cute import interface, ops
        from flashmask.cute.ops.fwd import _flash_attn_fwd
        from flashmask.cute.ops.workspace import FwdWorkspace
        from flashmask.cute.seqlen_info import SeqlenMeta
        print(interface.__name__, _flash_attn_fwd is interface._flash_attn_fwd is ops._flash_attn_fwd)
        print(FwdWorkspace is interface.FwdWorkspace, SeqlenMeta is interface.SeqlenMeta)
    """
    assert run(tmp_path, script) == ["tilesieve.compat.flashmask.cute.interface True", "True True"]


def test_an_installed_original_is_shadowed_whole(original):
    script = """
        compat.install()
        import flashmask
        print(flashmask.__version__, metadata.version("flashmask"), util.find_spec("flashmask.older"))
    """
    assert run(original, script) == ["4.0.0 4.0.0 None"]


def test_an_imported_original_is_reported(original):
    script = """
        import flashmask
        try:
            compat.install()
        except ImportError as error:
            print(error)
        print(metadata.version("flashmask"))
    """
    message, version = run(original, script)
    assert message.endswith("already imported; call tilesieve.compat.install() before importing flashmask")
    assert version == "3.9"


@pytest.fixture
def motif(tmp_path):
    """A folder that holds another activation package, and its extension."""
    (tmp_path / "activation").mkdir()
    (tmp_path / "activation/__init__.py").write_text("def poly_norm(): ...")
    (tmp_path / f"_activation{EXTENSION_SUFFIXES[0]}").touch()
    return tmp_path


def test_activation_has_two_import_names_and_no_version(motif):
    script = """
        compat.install()
        from activation.layers import PolyNorm
        import _activation, activation, torch
        compat.install()
        print(activation is _activation is compat.activation, PolyNorm is activation.layers.PolyNorm)
        print(activation.ops is torch.ops._activation, list(metadata.distributions(name="activation")))
    """
    assert run(motif, script) == ["True True", "True []"]


def test_activation_is_found_where_there_is_no_original(tmp_path):
    (tmp_path / "activation").mkdir()  # of data, say
    script = """
        compat.install()
        print(*(util.find_spec(name).origin.split("/")[-3] for name in ("activation", "_activation")))
    """
    assert run(tmp_path, script) == ["compat compat"]


def test_an_imported_activation_is_reported(motif):
    script = """
        import activation
        try:
            compat.install()
        except ImportError as error:
            print(error)
    """
    (message,) = run(motif, script)
    assert message.endswith("before importing activation")


@pytest.mark.parametrize("file", ["activation.py", "activation/__init__.py"])
@pytest.mark.parametrize("first", ["import activation", ""])
def test_a_programs_own_activation_module_is_left_alone(tmp_path, file, first):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("name = 'gelu'")
    script = f"""
        {first}
        compat.install()
        import activation, flashmask
        print(activation.name, flashmask.__version__)
    """
    assert run(tmp_path, script) == ["gelu 4.0.0"]


def test_whichever_activation_comes_second_is_refused(motif):
    script = """
        import torch
        theirs = torch.library.Library("_activation", "DEF")
        theirs.define("poly_norm() -> ()")
        try:
            import tilesieve.compat.activation
        except ImportError as error:
            print(error)
        theirs._destroy()
        import tilesieve.compat.activation
        try:
            import _activation
        except ImportError as error:
            print(error)
    """
    ours, theirs = run(motif, script)
    assert ours == theirs
    assert "both define torch.ops._activation" in ours
