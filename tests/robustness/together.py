"""Starts functions on threads of their own, at the same moment."""

import threading
from concurrent.futures import ThreadPoolExecutor


def together(functions):
    """Returns their results, or raises the first one's failure."""
    start = threading.Barrier(len(functions))

    def run(function):
        start.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))
