"""Runs a test's body on several processes at once, which talk through gloo on loopback."""

import datetime
import functools
import importlib
import inspect
import multiprocessing.connection
import os
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

MOST_RANKS = 4
_SECONDS = 100


def start(function, *arguments):
    """Forked from a process that has done the slow imports, unless those may have initialised CUDA."""
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.tensor", "tvm_ffi"])
    process = context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def join(store, rank, size, seconds=60, backend="gloo"):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)


def _serve(store, rank, pipe):
    join(store, rank, MOST_RANKS)
    # The last ranks, so that a number in the group is not the number in the world.
    groups = {size: dist.new_group(range(MOST_RANKS - size, MOST_RANKS)) for size in range(1, MOST_RANKS + 1)}
    while True:
        module, name, size, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(groups[size], **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Ranks:
    """The processes outlive a test that passes, since they take seconds to start."""

    def __init__(self, folders):
        self._folders = folders
        self._processes, self._pipes = [], []

    def run(self, body, size, arguments):
        if not self._processes:
            self._start()
        path = Path(inspect.getfile(body)).relative_to(Path(__file__).parents[1])
        waiting = self._pipes[-size:]
        for pipe in waiting:
            pipe.send((".".join(path.with_suffix("").parts), body.__name__, size, arguments))
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, _SECONDS)
                assert ready, f"{len(waiting)} of {size} ranks hang"
                for pipe in ready:
                    if failure := pipe.recv():
                        pytest.fail(f"rank {self._pipes[-size:].index(pipe)}: {failure}", pytrace=False)
                    waiting.remove(pipe)
        finally:
            if waiting:
                self.stop()

    def _start(self):
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(MOST_RANKS):
            ours, theirs = multiprocessing.Pipe()
            self._processes.append(start(_serve, store, rank, theirs))
            self._pipes.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []


def on_ranks(*sizes):
    """Calls a test on every rank of a group of each size, with the group as its first argument.

    Its other arguments, fixtures included, are pickled. Put this below any mark.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, world_size, **arguments):
            ranks.run(body, world_size, arguments)

        _group, *others = inspect.signature(body).parameters.values()
        added = [inspect.Parameter(name, _group.kind) for name in ("ranks", "world_size")]
        test.__signature__ = inspect.Signature([*added, *others])
        test.body = body
        return pytest.mark.parametrize("world_size", sizes)(test)

    return decorate
