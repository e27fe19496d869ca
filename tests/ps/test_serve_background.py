"""Compaction keeps up with pushes, and a save lets them go on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import receipts
from harness.job import eventually
from harness.servers import folder_bytes
from harness.tables import counters, push_at_once
from oarlock import ps


def test_steady_pushes_keep_the_folder_within_four_times_the_tables(servers, tmp_path):
    [server] = group = servers(1, tmp_path, options=["--compact-after", "1M"])
    rows, push_bytes, sizes = 16_000, 1 << 20, []
    counters(group.connect(), dim=256).pull(np.arange(rows))

    def measure():
        # One look may see a file that is about to go, and then one that has grown in its place.
        sizes.append(min(folder_bytes(server.folder) for _ in range(2)))
        time.sleep(0.002)

    push_at_once(group, 8, push_bytes, rounds=40, meanwhile=measure)
    # A push under way has its keys too, and may be in two files.
    assert max(sizes) <= 4 * rows * (16 + 1024) + 8 * 2.1 * push_bytes


@pytest.mark.parametrize("shares_client", [False, True], ids=["another client", "the same client"])
def test_pushes_go_on_during_a_save_whose_parts_are_one_cut(servers, tmp_path, shares_client):
    group, mode = servers(2, tmp_path), ps.Async()
    client = group.connect()
    client.sparse_table("ballast", 1024).pull(np.arange(25_000))
    table = receipts.declare(client if shares_client else group.connect(), "t", mode)
    ended, is_over = [], threading.Event()

    def push():
        while not is_over.is_set():
            table.push(*receipts.make_push(0, len(ended), 2, mode))
            ended.append(("t", 0, len(ended)))

    def save():
        """Returns how many pushes came after the cut, and ended before the save did."""
        before = set(ended)
        client.save("cut")
        ended_count = len(ended)
        begun = {("t", 0, it) for it in range(ended_count + 1)}
        steps = receipts.check(receipts.read_parts(group, "cut"), {"t": mode}, before, begun)
        client.delete_checkpoint("cut")
        return ended_count - steps["t"]

    with ThreadPoolExecutor() as threads:
        pushing = threads.submit(push)
        try:
            eventually(lambda: ended or pushing.done())
            # A few could slip in as a blocking save ends. A busy machine may starve one attempt.
            assert any(save() >= 20 for _ in range(10)), "pushes waited for each save"
        finally:
            is_over.set()
            pushing.result()
