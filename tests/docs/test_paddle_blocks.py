"""The blocks for Paddle. Importing it changes the process, so they run in this file as a script."""

import importlib.util
import os
import subprocess
import sys

import pytest

from docs.pages import ROOT, blocks
from docs.running import run_page
from docs.test_signatures import PADDLE_SECTION, assert_signatures_match


@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
def test_the_blocks_for_paddle_run():
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    import paddle

    from tilesieve.compat.flashmask.frontend import paddle as front_end

    # Outside a launcher it gives None. tests/paddle_front has real ranks.
    paddle.distributed.init_parallel_env = lambda: paddle.distributed.collective.Group(0, 0, [0])
    x = paddle.randn([1, 256, 2, 64])
    names = {"q": x, "k": x, "v": x, "lengths": [100, 156], "ids": paddle.arange(256)[None]}
    run_page(ROOT / "docs/paddle.md", "cpu", lambda _: names)
    (signature,) = (block for block in blocks("python signature") if block.section == PADDLE_SECTION)
    assert_signatures_match(signature, lambda name, _: getattr(front_end, name))
