"""What tells tables apart: their ids and seeds. What a handle knows, and copying one."""

import copy
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ps_clients import PLAIN, ones

import oarlock
from harness.job import WAIT_LIMIT_S, environment
from oarlock import ps

VERSION_1 = Path(__file__).parents[2] / "crates/oarlock-ps/tests/fixtures/v1"


def test_the_last_mode_follows_this_clients_answers(connect, name):
    client = connect(worker=0)
    table = client.sparse_table(name, 1, optimizer=PLAIN)
    sibling, foreign = client.table(name), connect().table(name)
    calls = [
        lambda: table.pull([1]),
        lambda: table.pull([1], read_only=True, wait=False).wait(),
        lambda: table.push([], []),
        lambda: table._start_step([], [], 0.5).wait(),
        lambda: client.table(name),
    ]
    last = ps.Async()
    for steps, call in enumerate(calls, 1):
        foreign.mode = mode = ps.Stale(1, steps)
        assert (table._last_mode, foreign._last_mode) == (last, mode)
        call()
        assert table._last_mode == sibling._last_mode == mode
        last = mode
    client.close()
    assert table._last_mode == last


def test_a_handle_knows_whether_its_mode_was_given(client, name):
    table = client.sparse_table(name, 1)
    assert client.sparse_table(name, 1, mode=ps.Async())._mode_was_given
    assert not table._mode_was_given and not client.table(name)._mode_was_given
    table.mode = ps.Async()
    assert table._mode_was_given


def test_a_key_names_the_servers_and_the_table(servers, connect, client, name):
    table = client.sparse_table(name, 1)
    same = connect().table(name)
    others = [client.sparse_table(name + "x", 1), servers(1).connect().sparse_table(name, 1)]
    assert table._key == same._key and len({it._key for it in [table, same, *others]}) == 3


def test_an_id_outlasts_restarts_and_loads_but_not_a_drop(servers, tmp_path):
    group = servers(2, tmp_path)
    client = group.connect()
    table = client.sparse_table("t", 1)
    first = table._id()
    client.save("first")
    group.restart()
    assert 0 < first == group.connect().sparse_table("t", 1)._id()
    client.drop("t")
    assert client.sparse_table("t", 1)._id() == table._id() != first
    client.load("first")
    assert table._id() == first

    group.stop()
    three = servers(3, tmp_path).connect()
    three.load("first")
    table = three.sparse_table("t", 1)
    three.load("first")
    table.pull([1])
    three.close()
    assert table._id() == first


def test_clients_that_race_agree_on_the_id_and_the_seed(connect, name):
    clients = [connect() for _ in range(4)]
    inits = [ps.Normal(), ps.Normal(seed=5)] * 2

    def declare(client, init, name):
        try:
            table = client.sparse_table(name, 1, init=init)
        except oarlock.Mismatch:
            assert init.seed == 5
            table = client.sparse_table(name, 1, init=ps.Normal())
        return table._id(), table.init, table.pull(np.arange(20)).tobytes()

    with ThreadPoolExecutor(4) as pool:
        for index in range(20):
            assert len(set(pool.map(declare, clients, inits, [f"{name}{index}"] * 4))) == 1


def test_a_table_that_only_the_first_server_dropped_is_not_mixed_with_a_new_one(servers, tmp_path):
    group = servers(2, tmp_path)
    group.connect().sparse_table("t", 1).pull(range(100))
    log = group[1].folder / "log"
    before = log.read_bytes()
    with group.connect() as client:
        client.drop("t")
    group.kill()
    log.write_bytes(before)
    log.with_name("synced").unlink()
    group.start()
    assert len(group.connect().sparse_table("t", 1)) == 0


@pytest.mark.parametrize("kind", [ps.Normal, lambda **seed: ps.Uniform(0, 1, **seed)])
def test_a_new_tables_seed_is_the_hash_of_its_name(client, name, kind):
    seed = ps.hash_keys(name) % 2**64
    table = client.sparse_table(name, 4, init=kind())
    assert table.init == client.table(name).init == kind(seed=seed)
    twin = client.sparse_table(name + "twin", 4, init=kind(seed=seed))
    other = client.sparse_table(name + "other", 4, init=kind())
    keys = np.arange(20)
    np.testing.assert_array_equal(table.pull(keys), twin.pull(keys))
    assert (table.pull(keys) != other.pull(keys)).any(axis=1).all()


def test_a_table_that_exists_keeps_its_seed(client, name):
    client.sparse_table(name, 1, init=ps.Normal(seed=0))
    assert client.sparse_table(name, 1, init=ps.Normal()).init == ps.Normal(seed=0)
    with pytest.raises(oarlock.Mismatch, match=r"std: 2\.0"):
        client.sparse_table(name, 1, init=ps.Normal(std=2))


def test_a_table_of_the_first_release_has_no_id_and_keeps_its_seed(servers, tmp_path):
    for index in range(2):
        shutil.copytree(VERSION_1 / str(index), tmp_path / f"server-{index}")
    client = servers(2, tmp_path).connect()
    sgd, init = ps.Sgd(0.1, weight_decay=0.05), ps.Normal(mean=0.5, std=2)
    table = client.sparse_table("sgd", 2, optimizer=sgd, init=init)
    assert (table._id(), table.init.seed) == (0, 2**64 - 1)
    assert pickle.loads(pickle.dumps(table))._key == table._key


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_the_same_table_or_client(client, name, duplicate):
    table = duplicate(client).sparse_table(name, 1)
    duplicate(table).assign([1], ones(1, 1))
    assert client.table(name).pull([1]).item() == 1


def test_unpickling_uses_an_open_client_or_connects_once(servers):
    client = servers(2).connect()
    tables = [client.sparse_table("a", 1, mode=ps.Async()), client.dense_table("b", ones(2))]
    assert all(it._client is client for it in pickle.loads(pickle.dumps(tables)))
    client.close()
    sparse, dense = (pickle.loads(pickle.dumps(it)) for it in tables)
    with sparse._client:
        assert sparse._client is dense._client is not client
        assert (sparse._mode_was_given, dense._mode_was_given) == (True, False)
        assert dense.pull().tolist() == [1, 1]


def test_another_process_unpickles_a_table_with_its_own_secret(servers):
    secret = "not-for-the-pickle"
    table = servers(1, OARLOCK_SECRET=secret).connect(secret=secret).sparse_table("t", 1)
    pickled = pickle.dumps(table)
    assert secret.encode() not in pickled
    program = "import pickle, sys; pickle.load(sys.stdin.buffer).assign([1], [[7]])"
    subprocess.run(
        [sys.executable, "-c", program],
        input=pickled,
        env=environment(OARLOCK_SECRET=secret),
        timeout=WAIT_LIMIT_S,
        check=True,
    )
    assert table.pull([1]).item() == 7


def test_unpickling_refuses_another_table_of_the_name(client, name):
    pickled = pickle.dumps(client.sparse_table(name, 1))
    client.drop(name)
    client.sparse_table(name, 1)
    with pytest.raises(oarlock.Mismatch, match=f"{name}.* not the one that was pickled"):
        pickle.loads(pickled)
