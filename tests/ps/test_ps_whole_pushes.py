"""A push counts once on all servers or on none, so repeating one that raised is always safe."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP

import numpy as np
import psutil
import pytest
from ps_clients import GRACE_S, PLAIN

import oarlock
from harness import here, receipts
from harness.job import WAIT_LIMIT_S, eventually
from harness.tables import KEYS, count, counted, counters, keys_on
from harness.trainer import Trainer
from oarlock import ps

PAIR = ps.Sync(2)
STEPS = 3


def freeze(server):
    server.signal(SIGSTOP)
    eventually(lambda: psutil.Process(server.pid).status() == psutil.STATUS_STOPPED)


def train_in_pairs(group, delays, timeout, meanwhile=lambda: None):
    """Two workers take steps on each table. Worker 1 begins `delays[table]` seconds late."""
    start = threading.Barrier(2 * len(delays) + 1, timeout=WAIT_LIMIT_S)

    def train(table, worker):
        def declare(client):
            return {table: receipts.declare(client, table, PAIR)}

        with Trainer(group.addresses, declare, worker=worker, timeout=timeout) as trainer:
            start.wait()
            time.sleep(worker * delays[table])
            for number in range(STEPS):
                trainer.push(table, *receipts.make_push(worker, number, len(group), PAIR))

    with ThreadPoolExecutor(start.parties) as threads:
        runs = [threads.submit(train, table, worker) for table in delays for worker in (0, 1)]
        start.wait()
        meanwhile()
        for run in runs:
            run.result()
    group.connect().save("end")
    made = {(it, worker, number) for it in delays for worker in (0, 1) for number in range(STEPS)}
    steps = receipts.check(receipts.read_parts(group, "end"), dict.fromkeys(delays, PAIR), made)
    assert steps == dict.fromkeys(delays, STEPS)


@pytest.mark.parametrize("restarted", [0, 1])
def test_a_restart_while_a_step_waits_for_a_late_worker_slips_no_step(servers, tmp_path, restarted):
    group = servers(2, tmp_path)

    def restart():
        time.sleep(0.3)
        group[restarted].restart()

    train_in_pairs(group, {"early": 1.05, "late": 1.2}, 1, restart)


def test_a_worker_that_comes_just_at_the_timeout_slips_no_step(servers, tmp_path):
    timeout = 0.5
    offsets = np.linspace(-0.004, 0.02, 25)
    train_in_pairs(
        servers(2, tmp_path), {f"t{i}": timeout + it for i, it in enumerate(offsets)}, timeout
    )


@pytest.mark.parametrize("deaf", [0, 1])
def test_the_push_of_a_killed_worker_counts_on_both_servers_or_on_none(
    servers, tmp_path, spawn, deaf
):
    group, [worker] = servers(2, tmp_path), spawn(1)
    addresses = group.addresses

    def begin(_):
        here.table = counters(ps.connect(addresses, timeout=WAIT_LIMIT_S))
        count(here.table)

    worker.run(begin)
    freeze(group[deaf])
    worker.start(lambda _: count(here.table))
    time.sleep(GRACE_S)
    worker.kill()
    group[deaf].restart()

    table = counters(group.connect())
    steps = table.steps
    assert counted(table) == steps and steps in (1, 2)
    count(table)
    assert counted(table) == table.steps == steps + 1


@pytest.mark.parametrize("full", [0, 1])
def test_a_push_that_one_server_has_no_memory_for_counts_on_neither(servers, full):
    group = servers(2, start=False)
    group[full].options = ["--memory-limit", "16M"]
    group.start()
    table, accepted = counters(group.connect(), dim=256), 0
    batches = keys_on(full, 2, 20_000).reshape(-1, 500)
    with pytest.raises(oarlock.Error, match=r"memory.limit"):
        for batch in batches:
            count(table, np.concatenate([KEYS, batch]))
            accepted += 1
    assert counted(table) == table.steps == accepted > 0
    assert len(table) == len(KEYS) + accepted * 500

    with pytest.raises(oarlock.Error, match=r"memory.limit"):
        keys = np.concatenate([KEYS, batch])
        table.assign(keys, np.zeros((len(keys), 256), np.float32))
    count(table)
    assert counted(table) == accepted + 1


@pytest.mark.parametrize(("mode", "frozen"), [(ps.Async(), 0), (ps.Sync(1), 0), (ps.Async(), 1)])
def test_a_push_that_timed_out_counts_once_if_a_new_client_repeats_it(
    servers, tmp_path, mode, frozen
):
    def declare(client):
        return {"t": client.sparse_table("t", 2, optimizer=PLAIN, mode=mode)}

    def count_while_frozen(tables):
        if is_frozen_before:
            return count(tables["t"])
        is_frozen_before.append(True)
        freeze(group[frozen])
        try:
            count(tables["t"])
        finally:
            group[frozen].signal(SIGCONT)

    group, is_frozen_before = servers(2, tmp_path), []
    with Trainer(group.addresses, declare, worker=0, timeout=0.4) as trainer:
        trainer.call(lambda tables: count(tables["t"]))
        trainer.call(count_while_frozen)
        assert trainer.call(lambda tables: counted(tables["t"])) == 2
        # The same again is a new push, now that the last has returned.
        trainer.call(lambda tables: count(tables["t"]))
    table = group.connect().table("t")
    assert counted(table) == table.steps == 3


@pytest.mark.parametrize("count_of_servers", [1, 2])
def test_a_client_that_failed_after_a_refused_push_is_replaced(servers, tmp_path, count_of_servers):
    def declare(**options):
        client = group.connect(**options)
        return client.sparse_table("t", 2, optimizer=PLAIN, mode=PAIR)

    group = servers(count_of_servers, tmp_path)
    failed = declare(worker=0, timeout=0.4)
    with pytest.raises(oarlock.Timeout):
        count(failed)
    freeze(group[0])
    with pytest.raises(oarlock.Timeout):
        failed.pull(KEYS)
    group[0].signal(SIGCONT)

    tables = [declare(worker=worker) for worker in range(2)]
    group[0].restart()
    with ThreadPoolExecutor() as pool:
        list(pool.map(count, tables))
    assert counted(tables[0]) == tables[0].steps == 1


@pytest.mark.parametrize(("worker", "frozen"), [(0, 1), (None, 0)])
def test_a_worker_connects_again_without_closing_its_failed_client(servers, worker, frozen):
    def declare(client):
        return {"t": client.sparse_table("t", 2, optimizer=PLAIN, mode=ps.Sync(1))}

    group = servers(2)
    with Trainer(group.addresses, declare, worker=worker, timeout=0.4) as trainer:
        trainer.call(lambda tables: count(tables["t"]))
        failed = trainer.call(lambda tables: tables["t"])
        freeze(group[frozen])
        with pytest.raises(oarlock.Timeout):
            failed.pull(KEYS)
        group[frozen].signal(SIGCONT)

        table = declare(group.connect(worker=worker))["t"]
        count(table)
        assert counted(table) == 2
