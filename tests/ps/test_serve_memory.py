"""A server stays within its memory, and training goes on at the limit."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from ps_clients import PLAIN

import oarlock
from harness.job import eventually
from harness.servers import ulimit
from harness.tables import KEYS, contents, count, counted, counters, push_at_once
from oarlock import ps

MIB = 1 << 20
# A row then has 1 KiB of values.
DIM = 256
# Or the server's size would depend on the machine's cores.
THREADS = ["--threads", 2]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="macOS ignores these limits")


@on_linux
def test_large_pushes_wait_their_turn(servers):
    options = ["--memory-limit", "96M", *THREADS]
    [server] = group = servers(1, prefix=ulimit("-d", 200 * MIB), options=options)
    push_at_once(group, client_count=12, size_bytes=24 * MIB)
    assert server.process.poll() is None, server.stderr()


def test_a_push_that_can_never_fit_is_refused_in_those_words(servers):
    table = counters(servers(1, options=["--memory-limit", "16M"]).connect(), dim=DIM)
    count(table)
    with pytest.raises(oarlock.Error, match="can never fit"):
        count(table, np.arange(20_000))
    count(table)
    assert counted(table) == table.steps == 2 and len(table) == len(KEYS)


@on_linux
def test_a_server_whose_memory_ran_out_starts_again_and_trains_on(servers, tmp_path):
    [server] = group = servers(1, tmp_path, prefix=ulimit("-d", 128 * MIB), options=THREADS)
    table, accepted = counters(group.connect(), dim=DIM), 0
    with pytest.raises(oarlock.Error, match="memory") as refusal:
        for batch in np.arange(1000, 161_000, dtype=np.uint64).reshape(-1, 2000):
            count(table, np.concatenate([KEYS, batch]))
            accepted += 1
    assert type(refusal.value) is oarlock.Error and server.process.poll() is None

    server.restart()
    count(table)
    assert counted(table) == accepted + 1 > 1
    assert len(table) == len(KEYS) + 2000 * accepted


@on_linux
def test_with_too_few_addresses_a_server_serves_or_exits_with_the_cause(servers, tmp_path):
    [server] = group = servers(1, tmp_path, options=THREADS, MALLOC_ARENA_MAX=1)
    empty_bytes = psutil.Process(server.pid).memory_info().vms
    batches, pushes = np.arange(48_000).reshape(-1, 4000), 1
    with group.connect() as client:
        for batch in batches:
            count(counters(client, dim=DIM), batch)
    server.restart()
    full_bytes = psutil.Process(server.pid).memory_info().vms

    for limit in (empty_bytes + full_bytes) // 2, *(full_bytes + it * MIB for it in (0, 4, 8, 256)):
        server.kill()
        server.prefix = ulimit("-v", limit)
        server.start(wait=False)
        eventually(lambda: server.process.poll() is not None or "listening on" in server.stderr())
        if "listening on" in server.stderr():
            with group.connect() as client:
                count(client.table("counts"), batches[0][:1000])
                pushes += 1
                assert counted(client.table("counts"), batches[0][:1000]) == pushes
        else:
            assert server.process.returncode == 1 and "memory" in server.stderr(), server.stderr()
    assert pushes > 1, "it served under no limit"


def test_at_the_limit_a_table_that_evicts_gives_up_its_oldest_rows(servers, tmp_path):
    group = servers(2, tmp_path, options=["--memory-limit", "16M"])
    table = group.connect().sparse_table("t", DIM, optimizer=PLAIN, evict_after=1000)
    batches = np.arange(1000, 61_000, dtype=np.uint64).reshape(-1, 500)
    for batch in batches:
        count(table, np.concatenate([KEYS, batch]))
    assert counted(table) == table.steps == len(batches)
    assert table.contains(batches[-5:]).all() and not table.contains(batches[:5]).any()

    before = contents(table)
    group.restart()
    assert contents(table) == before


@pytest.mark.parametrize("evict_after", [None, 1000])
def test_the_room_that_one_table_gives_up_serves_another(servers, evict_after):
    [server] = group = servers(1, options=["--memory-limit", "16M"])
    client = group.connect()
    first = client.sparse_table("first", DIM, optimizer=PLAIN, evict_after=1000)
    batches = np.arange(20_000, dtype=np.uint64).reshape(-1, 500)
    for batch in batches:
        count(first, batch)
    assert 'the table "first" evicts its oldest rows' in server.stderr()
    second = client.sparse_table("second", DIM, optimizer=PLAIN, evict_after=evict_after)
    for batch in batches[:12]:
        count(second, batch)
    assert counted(second, batches[:12].ravel()) == counted(first, batches[-4:].ravel()) == 1


@on_linux
def test_a_server_starts_again_after_its_room_has_passed_from_table_to_table(servers, tmp_path):
    options = ["--compact-after", "1G", *THREADS]
    group = servers(1, tmp_path, prefix=ulimit("-d", 128 * MIB), options=options)
    client, batches = group.connect(), np.arange(36_000, dtype=np.uint64).reshape(-1, 2000)
    tables = [counters(client, name, dim=DIM) for name in "abc"]
    for table in tables:
        for batch in batches:
            table.pull(batch)
        table.remove(batches[1:].ravel())
    group.restart()
    assert [len(table) for table in tables] == [2000] * 3


def test_the_room_of_removed_rows_serves_a_step_whose_pushes_fit_only_singly(servers):
    group, keys = servers(1, options=["--memory-limit", "64M"]), np.arange(48_000)
    tables = [
        group.connect(worker=worker).sparse_table("t", DIM, optimizer=PLAIN, mode=ps.Sync(2))
        for worker in range(2)
    ]
    for batch in keys.reshape(-1, 2000):
        tables[0].pull(batch)
    tables[0].remove(keys[10_000:])
    with ThreadPoolExecutor() as pool:
        list(pool.map(count, tables, [keys[:10_000]] * 2))
    assert tables[0].steps == 1


def test_the_room_of_removed_rows_serves_another_table(servers):
    client = servers(1, options=["--memory-limit", "16M"]).connect()
    first, second = (counters(client, name, dim=DIM) for name in ("first", "second"))
    batches = np.arange(12_000, dtype=np.uint64).reshape(-1, 4000)
    for batch in batches:
        count(first, batch)
    with pytest.raises(oarlock.Error, match='no room for new keys of "second"'):
        count(second, batches[0])
    first.remove(batches[:2].ravel())
    count(second, batches[0])
    assert counted(second, batches[0]) == counted(first, batches[2]) == 1
    first.remove(batches[2])
    count(second, np.arange(8200))
    assert len(second) == 8200
