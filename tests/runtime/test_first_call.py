import subprocess
import sys

import pytest

# In a process of its own, so that no kernel is loaded yet.
FIRST_CALL_IN_A_GRAPH = """
import torch
import tilesieve

def attend():
    return tilesieve.attention(q, k, v, tilesieve.masks.documents(lengths, tokens=256))

q, k, v = torch.randn(3, 1, 256, 2, 128, device="cuda", dtype=torch.bfloat16)
lengths = torch.tensor([100, 156], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = attend()
q.normal_()
lengths.copy_(torch.tensor([200, 56]))
graph.replay()
torch.testing.assert_close(captured, attend(), rtol=0, atol=0)
"""


@pytest.mark.gpu
def test_the_first_call_may_be_captured_in_a_graph():
    result = subprocess.run([sys.executable, "-c", FIRST_CALL_IN_A_GRAPH], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
