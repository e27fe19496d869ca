"""Ranks that have a PyTorch group, and what their tests share."""

import functools
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch._dynamo  # DDP and the optimizers would import it in every rank.
import torch.distributed as dist

from harness.forked import as_test, run_forked

LIMIT_S = 60
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# The search for entry points would be repeated in every rank.
assert dist.is_backend_available("oarlock")


def run_ranks(size, body, *, backend="oarlock", exit_codes=None, **options):
    """Calls `body(rank)` in `size` processes, which have a default group unless `backend` is None.

    In them, `init_process_group` needs only a backend, as it does under a launcher.
    """

    def main(rank, folder):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        store = dist.FileStore(f"{folder}/store")
        dist.init_process_group = functools.partial(
            dist.init_process_group, store=store, rank=rank, world_size=size
        )
        if backend is not None:
            dist.init_process_group(backend, timeout=timedelta(seconds=LIMIT_S / 2), **options)
        body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()

    run_forked(size, main, exit_codes)


on_ranks = functools.partial(as_test, run_ranks)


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
