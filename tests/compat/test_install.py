"""`install()` changes the whole interpreter, so each case runs in a new one."""

import subprocess
import sys
import textwrap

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
    (tmp_path / "flashmask/cute.py").touch()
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


def test_an_installed_original_is_shadowed_whole(original):
    script = """
        compat.install()
        import flashmask
        print(flashmask.__version__, metadata.version("flashmask"), util.find_spec("flashmask.cute"))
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
