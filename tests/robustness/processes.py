"""Runs code where nothing has been imported, compiled or initialised yet."""

import os
import subprocess
import sys
from pathlib import Path


def run_in_new_process(code, **variables):
    """Returns what it wrote to stderr."""
    tests = str(Path(__file__).parents[1])
    paths = {"PYTHONPATH": os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))}
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, env=os.environ | paths | variables, capture_output=True, text=True, timeout=110
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stderr
