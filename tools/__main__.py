import subprocess
import sys

from tools import environment, native


def build() -> None:
    environment.install("demo", "test")
    native.build()


def test_cpp() -> None:
    native.compile_targets("tilesieve_tests")
    environment.run(native.TREE / "tilesieve_tests", "--gtest_brief=1")


try:
    {"build": build, "test-cpp": test_cpp}[sys.argv[1]]()
except subprocess.CalledProcessError as error:
    sys.exit(error.returncode)
