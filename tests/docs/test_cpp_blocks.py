"""C++ blocks compile against the public headers, as the body of a function."""

import os
import subprocess

import pytest
from tvm_ffi.libinfo import find_dlpack_include_path

from docs.pages import ROOT, blocks

# What the blocks take from the reader's program.
PRELUDE = """
#include <tilesieve/core.h>
extern void *pointer, *scratch;
extern const tilesieve::Tensor k, v, out, lse, lengths, storage;
extern const tilesieve::Stream stream;
"""


@pytest.mark.parametrize("block", blocks("cpp"), ids=str)
def test_it_compiles(block):
    lines = block.code.splitlines()
    includes = [line for line in lines if line.startswith("#include")]
    body = ["" if line in includes else line for line in lines]
    program = [PRELUDE, *includes, "void block() {", f'#line {block.line} "{block.page}"', *body, "}"]
    flags = ["-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", f"-I{find_dlpack_include_path()}"]
    command = [os.environ.get("CXX", "c++"), *flags, "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(program), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
