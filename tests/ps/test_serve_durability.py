"""With a folder, a server loses no push that it has acknowledged, and applies none twice."""

import os
import random
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from harness.job import eventually
from harness.servers import folder_bytes
from harness.tables import KEYS, contents, count, counted, counters, flip_bit
from oarlock import ps

KILLS = 200
ROWS, DIM = 4096, 8


def test_calls_resume_after_a_restart_but_an_empty_replacement_is_an_error(servers, tmp_path):
    """ps-lite#68"""
    group = servers(2, tmp_path)
    table = counters(group.connect())
    count(table)
    group[1].kill()
    push = count(table, wait=False)
    group[1].start()
    push.wait()
    assert counted(table) == 2

    group[1].folder = None
    group[1].restart()
    for _ in range(2):
        with pytest.raises(oarlock.Mismatch, match=group[1].address):
            table.pull(KEYS)
    with pytest.raises(oarlock.Mismatch):
        group.connect()


@pytest.mark.parametrize("sync", ["always", "never", "3600"])
def test_a_server_that_comes_back_short_of_pushes_gets_them_again_or_is_an_error(
    servers, tmp_path, sync
):
    [server] = group = servers(1, tmp_path, options=["--sync", sync])
    table = counters(group.connect())
    count(table)
    backup = (server.folder / "log").read_bytes()
    count(table)
    server.kill()
    (server.folder / "log").write_bytes(backup)
    (server.folder / "synced").unlink()
    server.start()
    # The client keeps a push only while the server has yet to sync it, and will.
    if sync == "3600":
        assert counted(table) == table.steps == 2
    else:
        with pytest.raises(oarlock.Mismatch, match=server.address):
            table.pull(KEYS)


@pytest.mark.parametrize("compact_after", ["1G", "1K"])
def test_every_kind_of_change_outlives_a_kill(servers, tmp_path, compact_after):
    def life(group, interrupt):
        client, rng = group.connect(), np.random.default_rng(0)
        rules = {"init": ps.Normal(seed=1), "admit_after": 2, "evict_after": 6}
        picky = client.sparse_table("picky", 3, optimizer=ps.Adam(lr=0.1), **rules)
        plain = client.sparse_table("plain", 3, init=ps.Uniform(-1, 1))
        dense = client.dense_table("dense", np.ones(9, "f"), optimizer=ps.Sgd(0.1, momentum=0.9))
        count(counters(client, "dropped"))
        client.drop("dropped")
        for step in range(40):
            picky.push(rng.integers(0, 99, 30), rng.standard_normal((30, 3), "f"))
            dense.push(rng.standard_normal(9, "f"))
            plain.pull(rng.integers(0, 99, 5))
            plain.assign(rng.integers(0, 99, 2), rng.standard_normal((2, 3), "f"))
            plain.remove(rng.integers(0, 99, 2))
            picky.lr *= 0.9
            if step % 13 == 12:
                interrupt()
        facts = client.tables(), picky.lr, picky.steps
        return *facts, contents(picky), contents(plain), dense.pull().tobytes()

    killed = servers(1, tmp_path, options=["--compact-after", compact_after])
    assert life(killed, killed.restart) == life(servers(1), lambda: None)


class Pusher:
    """Keeps a few pushes under way, and the sum of all that it has made."""

    def __init__(self, client, seed):
        self.table, self.rng = counters(client, dim=DIM), np.random.default_rng(seed)
        self.sums, self.made, self.acknowledged = np.zeros(ROWS), 0, 0

    def run(self, is_over):
        under_way = deque()
        while not is_over.is_set():
            keys, amount = self.rng.integers(0, ROWS, 1024), self.rng.integers(1, 4)
            under_way.append(count(self.table, keys, amount, wait=False))
            self.sums += amount * np.bincount(keys, minlength=ROWS)
            self.made += 1
            if len(under_way) == 4:
                under_way.popleft().wait()
                self.acknowledged += 1
        for push in under_way:
            push.wait()


def test_kills_at_random_moments_lose_and_double_nothing(servers, tmp_path):
    seed = int(os.environ.get("KILL_SEED", 0))
    chance = random.Random(seed)
    group = servers(2, tmp_path, options=["--compact-after", "64K"])
    pushers = [
        Pusher(group.connect(transport=it), [seed, i]) for i, it in enumerate(["shm", "tcp"])
    ]
    is_over, amid_compaction = threading.Event(), 0

    def await_progress():
        before = [pusher.acknowledged for pusher in pushers]
        eventually(
            lambda: (
                any(run.done() for run in runs)
                or any(it.acknowledged > n + 4 for it, n in zip(pushers, before, strict=True))
            )
        )
        for run in filter(lambda run: run.done(), runs):
            run.result()

    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(pusher.run, is_over) for pusher in pushers]
        try:
            for _ in range(KILLS):
                server, moment = chance.choice(group), chance.random()
                new_shard = server.folder / "shard-00.new"
                # Otherwise the last one to be killed is still starting, or accepting clients.
                if moment < 0.7:
                    await_progress()
                deadline = time.monotonic() + chance.uniform(0, 0.01 if moment < 0.7 else 0.08)
                while time.monotonic() < deadline and not (moment < 0.3 and new_shard.exists()):
                    time.sleep(0.0002)
                server.kill()
                amid_compaction += new_shard.exists()
                server.start(wait=False)
        finally:
            is_over.set()
        for run in runs:
            run.result()

    group.restart()
    table = group.connect().table("counts")
    sums = sum(pusher.sums for pusher in pushers)
    np.testing.assert_array_equal(table.pull(np.arange(ROWS)), np.tile(sums[:, None], DIM))
    assert table.steps == sum(pusher.made for pusher in pushers)
    print(f"{table.steps} pushes, and {amid_compaction} of {KILLS} kills amid a compaction")
    assert amid_compaction > 0
    assert all(folder_bytes(it.folder) < 16 << 20 for it in group)


def test_a_write_that_fails_refuses_its_push_and_loses_none(servers, tmp_path):
    limit = ["sh", "-c", 'ulimit -f 200 && exec "$@"', "sh"]
    # The limit is on shared memory too.
    [server] = group = servers(1, tmp_path, prefix=limit, OARLOCK_TRANSPORT="tcp")
    table, accepted = counters(group.connect(), dim=32), 40
    # Together they take more than a file may, so the log must go on in another.
    for _ in range(accepted):
        count(table)
    for _ in range(2):
        with pytest.raises(oarlock.Error, match="File too large"):
            count(table, np.concatenate([KEYS, np.arange(1000, 3000, dtype=KEYS.dtype)]))
    assert counted(table) == accepted

    server.prefix = []
    server.restart()
    count(table)
    server.restart()
    assert counted(table) == accepted + 1


@pytest.fixture
def written(servers, tmp_path):
    """A killed server, its log, and the log's length after 0, 1, 2, 3 and 4 pushes."""
    # Or the client would send the lost pushes again.
    [server] = group = servers(1, tmp_path, options=["--sync", "never"])
    table, log = counters(group.connect()), server.folder / "log"
    lengths = [log.stat().st_size]
    for _ in range(4):
        count(table)
        lengths.append(log.stat().st_size)
    server.kill()
    return group, log, lengths


def test_a_torn_tail_costs_only_the_push_that_it_held(written):
    group, log, lengths = written
    whole, (*_, start, end) = log.read_bytes(), lengths
    cuts = [start + it for it in (0, 1, 3, 4, 8, 12, 15, 16, 17, 40, 300)] + [end - 8, end - 1]
    # After a power loss, a file may have its new length without the bytes.
    tails = [whole[:cut] for cut in cuts] + [whole[:cut].ljust(end, b"\0") for cut in cuts[::5]]
    for torn in tails:
        log.write_bytes(torn)
        # Only what was never synced can be torn.
        log.with_name("synced").unlink()
        group.start()
        with group.connect() as client:
            table = client.table("counts")
            assert counted(table) == 3, f"{len(torn) - start} bytes of the last push were left"
            if torn in tails[::6]:
                count(table, KEYS[:1], 10)
                group.restart()
                assert counted(table, KEYS[:1]) == 13
        group.kill()


def test_damage_in_the_middle_of_the_log_is_refused_and_left_as_it_is(written):
    [server], log, lengths = written
    for offset in 0, lengths[1], lengths[1] + 2, lengths[1] + 5, lengths[2] - 100, lengths[2] - 1:
        flip_bit(log, offset)
        damaged = log.read_bytes()
        assert str(log) in server.fail_to_start()
        assert log.read_bytes() == damaged
        flip_bit(log, offset)
    assert "64 rows" in server.start().stderr()


def test_a_second_server_on_the_folder_is_refused(servers, tmp_path):
    [first] = group = servers(1, tmp_path)
    table = counters(group.connect())
    count(table)
    [second] = servers(1, tmp_path, start=False)
    refusal = second.fail_to_start()
    assert str(first.folder) in refusal and "another" in refusal.lower()
    count(table)
    first.restart()
    assert counted(table) == 2
