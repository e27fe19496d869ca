"""Servers on real file systems that are small, fill up and lose power."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from harness.disks import cut_power, give_disk
from harness.job import WAIT_LIMIT_S, eventually
from harness.servers import Servers
from harness.tables import KEYS, contents, count, counted, counters, keys_on, push_at_once
from oarlock import ps

MIB = 1 << 20


@pytest.fixture
def on_disks(tmp_path):
    """Starts servers that each have a `disk` of their own."""
    with contextlib.ExitStack() as disks, contextlib.ExitStack() as started:

        def on_disks(count, size_bytes, **keywords):
            group = started.enter_context(Servers(count, start=False, **keywords))
            for server in group:
                disks.enter_context(give_disk(server, tmp_path, size_bytes))
            group.start()
            return group

        yield on_disks


def test_steady_pushes_never_fill_a_disk_of_eight_times_the_table(on_disks):
    group = on_disks(1, 128 * MIB)
    counters(group.connect(), dim=256).pull(np.arange(16_000))
    push_at_once(group, 8, 2 * MIB, rounds=20)


def test_a_small_table_trains_on_a_disk_that_is_smaller_than_compact_after(on_disks):
    push_at_once(on_disks(1, 24 * MIB), 1, MIB, rounds=100)


@pytest.mark.parametrize("full", [0, 1])
def test_a_push_that_one_disk_has_no_room_for_counts_on_neither_server(on_disks, full):
    group = on_disks(2, 48 * MIB)
    table, accepted = counters(group.connect(), dim=256), 1
    count(table)
    # New rows, so that compaction can't help for long.
    batches = iter(keys_on(full, 2, 50_000).reshape(-1, 500))
    group[full].disk.fill()
    with pytest.raises(oarlock.Error) as refusal:
        for batch in batches:
            count(table, np.concatenate([KEYS, batch]))
            accepted += 1
    assert type(refusal.value) is oarlock.Error
    assert counted(table) == table.steps == accepted

    def is_accepted():
        with contextlib.suppress(oarlock.Error):
            count(table, np.concatenate([KEYS, batch]))
            return True

    group[full].disk.make_room()
    eventually(is_accepted)
    group.restart()
    assert counted(table) == table.steps == accepted + 1
    assert counted(table, batch) == 1


def test_a_large_push_waits_for_the_room_that_a_drop_has_made_on_a_full_disk(on_disks):
    group, keys = on_disks(1, 128 * MIB), np.arange(12_000)
    client = group.connect()
    kept, dropped = (counters(client, name, dim=256) for name in ("kept", "dropped"))
    count(kept, keys)
    with pytest.raises(oarlock.Error, match="is full"):
        for batch in np.arange(200_000).reshape(-1, 2000):
            count(dropped, batch)
    client.drop("dropped")
    count(kept, np.tile(keys, 5))
    assert counted(kept, keys) == 6


def train_in_step(group, interrupt):
    """Two workers take steps whose order counts, and go on while `interrupt` runs."""
    steps = [0, 0]

    def train(worker):
        rng = np.random.default_rng(worker)
        with ps.connect(group.addresses, worker=worker, timeout=WAIT_LIMIT_S) as client:
            rules = {"optimizer": ps.Adam(0.01), "init": ps.Normal(), "mode": ps.Sync(2)}
            table = client.sparse_table("t", 8, **rules)
            for step in range(300):
                keys = rng.integers(0, 500, 64)
                table.push(keys, table.pull(keys) - rng.standard_normal((64, 8), np.float32))
                steps[worker] = step

    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(train, worker) for worker in (0, 1)]
        for step in 50, 120, 200:
            eventually(lambda step=step: min(steps) >= step or any(it.done() for it in runs))
            interrupt()
        for run in runs:
            run.result()
    # By now `close` has waited for the disks.
    interrupt()
    table = group.connect().table("t")
    return table.steps, contents(table)


@pytest.mark.parametrize("victims", [[0], [2], [0, 1, 2]], ids=["first", "another", "all"])
def test_a_power_loss_takes_no_push_of_a_worker_that_lives(on_disks, victims):
    group = on_disks(3, 64 * MIB)

    def lose_power():
        cut_power([group[it] for it in victims])
        for victim in victims:
            group[victim].start()

    with Servers(3) as unbroken:
        assert train_in_step(group, lose_power) == train_in_step(unbroken, lambda: None)
