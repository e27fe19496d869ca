"""Runs a test's body on several ranks. They are forked, because importing PyTorch takes seconds."""

import functools
import gc
import inspect
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DDP and the optimizers would import it in every rank.
import torch.distributed as dist

LIMIT_S = 60
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# The search for entry points would be repeated in every rank.
assert dist.is_backend_available("oarlock")


def run_ranks(size, body, *, backend="oarlock", exit_codes=None, **options):
    """Calls `body(rank)` in `size` processes, which have a default group unless `backend` is None.

    In them, `init_process_group` needs only a backend, as it does under a launcher.
    """

    def main(rank, folder):
        gc.freeze()  # A collection would copy all the parent's pages.
        try:
            torch.set_num_threads(1)
            os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
            dist.init_process_group = functools.partial(
                dist.init_process_group,
                store=dist.FileStore(f"{folder}/store"),
                rank=rank,
                world_size=size,
            )
            if backend is not None:
                dist.init_process_group(backend, timeout=timedelta(seconds=LIMIT_S / 2), **options)
            body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            Path(folder, f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()}")
            sys.exit(1)

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + LIMIT_S
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        failures = [path.read_text() for path in sorted(Path(folder).glob("*.failure"))]
    if codes != (exit_codes or [0] * size):
        pytest.fail("\n".join([f"exit codes (None is a hang): {codes}", *failures]), pytrace=False)


def on_ranks(size, **options):
    """Makes a test of a function whose first argument is the rank. The others are pytest's."""

    def decorate(body):
        @functools.wraps(body)
        def test(**fixtures):
            run_ranks(size, functools.partial(body, **fixtures), **options)

        test.__signature__ = inspect.Signature([*inspect.signature(body).parameters.values()][1:])
        return test

    return decorate


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in any order. Any rank can make another's."""
    return torch.randint(1, 6, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def wait_until(condition):
    deadline = time.monotonic() + LIMIT_S / 3
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def meet(folder, size, name="here"):
    """A barrier that no failure of a group can reach."""
    (folder / f"{os.getpid()}.{name}").touch()
    wait_until(lambda: len(list(folder.glob(f"*.{name}"))) == size)


def die():
    os.kill(os.getpid(), signal.SIGKILL)
