"""A kill amid the first start on a folder of 0.1.0 loses nothing."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness.servers import Servers
from harness.tables import contents
from oarlock import ps

FIXTURES = Path(__file__).parents[2] / "crates/oarlock-ps/tests/fixtures/v1"
# Under `never` a restart waits for none of the clients that the old logs name.
OPTIONS = ["--compact-after", "1K", "--sync", "never"]
# A server is killed once its folder has been seen to change this many times.
MOMENTS = 1, 2, 4, 9, 20


@contextlib.contextmanager
def old_servers(folder):
    with Servers(2, folder, start=False, options=OPTIONS) as group:
        for index, server in enumerate(group):
            shutil.copytree(FIXTURES / str(index), server.folder)
            server.start(wait=False)
        yield group


def train(client):
    """Pushes many times what the tables hold, so that the servers must compact."""
    rng, keys = np.random.default_rng(0), np.arange(50, 1050)
    for _ in range(10):
        for table in map(client.table, ["sgd", "ftrl"]):
            table.push(keys, rng.standard_normal((len(keys), table.dim), np.float32))
    return client


def describe(client):
    return {
        table.name: (
            table.steps,
            table.lr if table.optimizer else None,
            contents(table) if isinstance(table, ps.SparseTable) else table.pull().tobytes(),
        )
        for table in map(client.table, client.tables())
    }


def listing(folder):
    with contextlib.suppress(FileNotFoundError):
        return {(it.name, it.stat().st_size, it.stat().st_mtime_ns) for it in os.scandir(folder)}


def await_changes(folder, count, training):
    seen = listing(folder)
    while count and not training.done():
        seen, before = listing(folder), seen
        count -= seen != before


def test_a_kill_at_any_moment_of_the_first_start_loses_nothing(tmp_path):
    with old_servers(tmp_path / "unbroken") as group:
        client = group.connect()
        saved = (FIXTURES / "saved.txt").read_text()
        for keys, rows in client.table("sgd").scan():
            for key, bits in zip(keys, rows.view(np.uint32), strict=True):
                assert f"  {key}: {bits[0]:08x} {bits[1]:08x}\n" in saved
        expected = describe(train(client))

    for moment in MOMENTS:
        for victim in 0, 1:
            with (
                ThreadPoolExecutor() as threads,
                old_servers(tmp_path / f"{moment}-{victim}") as group,
            ):
                training = threads.submit(lambda it: train(it.connect()), group)
                await_changes(group[victim].folder, moment, training)
                group[victim].restart()
                client = training.result()
                group.restart()
                assert describe(client) == expected, f"server {victim}, at change {moment}"
