"""Runs a test's body on several ranks. They are forked, because importing Paddle takes seconds."""

import functools
import inspect
import multiprocessing
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import oarlock.paddle
from harness.job import PATIENCE_S, free_port


def run_ranks(size, body, *, joined=True, exit_codes=None, **options):
    """Calls `body(rank)` in `size` processes. There, `init_parallel_env` needs no options."""
    options = {"address": f"127.0.0.1:{free_port()}", "timeout": PATIENCE_S / 2} | options

    def main(rank, folder):
        try:
            oarlock.init = functools.partial(oarlock.init, rank=rank, size=size, **options)
            if joined:
                oarlock.paddle.init_parallel_env()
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
        deadline = time.monotonic() + PATIENCE_S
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


def values(seed, *shape, dtype="float32"):
    """Small whole numbers, so that sums are exact in any order. Any rank can make another's."""
    return paddle.to_tensor(np.random.default_rng(seed).integers(1, 6, shape)).astype(dtype)


def noise(seed, *shape):
    return paddle.to_tensor(np.random.default_rng(seed).normal(size=shape), "float32")


def assert_equal(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        np.testing.assert_array_equal(actual.numpy(), expected.numpy(), strict=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), 1e-4, 1e-5, strict=True)


def assert_same_weights(model, alone):
    for pair in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(*pair)
