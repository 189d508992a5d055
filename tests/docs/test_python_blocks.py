"""Every page's Python runs. Masks go to the GPU if there is one, so each machine runs one of the devices."""

import sys

import pytest
import torch
import torch.distributed as dist

from docs.pages import blocks
from docs.preludes import PRELUDES
from docs.running import run_page

PAGES = sorted({block.page for block in blocks("python") if block.page.name != "paddle.md"})
DEVICE = pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"
DROP_INS = ("flashmask", "natten", "paired_nvfp4_kernels", "activation", "_activation")
DINAT = "transformers.models.dinat.modeling_dinat"


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch, tmp_path):
    """Pages write files, start process groups, and call `tilesieve.compat.install()`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    for name in [name for name in sys.modules if name.split(".")[0] in DROP_INS]:
        del sys.modules[name]
    if sys.modules.pop(DINAT, None):
        sys.modules["transformers"].utils.is_natten_available.cache_clear()


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("device", [DEVICE])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs(page, device):
    torch.manual_seed(0)
    run_page(page, device, lambda section: PRELUDES.get((page.name, section), lambda _: {})(device))
