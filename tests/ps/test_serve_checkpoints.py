"""Named checkpoints: what they hold, and that they are whole or not there."""

import contextlib
import json
import random
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import oarlock
from harness.job import eventually
from harness.servers import Servers
from harness.system import connect
from harness.tables import KEYS, contents, count, counted, counters, flip_bit
from oarlock import ps

OPTIMIZERS = [
    ps.Sgd(0.1, momentum=0.9),
    ps.Adagrad(0.1, lr_decay=0.1),
    ps.RowwiseAdagrad(0.1),
    ps.Adam(0.1),
    ps.Ftrl(0.1, l1=0.01),
]


@pytest.fixture(scope="module")
def lasting_pair(tmp_path_factory):
    with Servers(2, tmp_path_factory.mktemp("checkpoints")) as group:
        yield group


@pytest.fixture
def pair(lasting_pair):
    """Two servers with folders, and with no tables or checkpoints."""
    with lasting_pair.connect() as client:
        for name in client.tables():
            client.drop(name)
        for name in client.checkpoints():
            client.delete_checkpoint(name)
    yield lasting_pair
    while lasting_pair.clients:
        lasting_pair.clients.pop().close()


def parts(group, name):
    return [path for it in group for path in it.folder.glob(f"checkpoints/{name}/*.safetensors")]


def read_with_numpy(path):
    """As in docs/serving.md."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(bytes(data[8:start]))
    types = {"F32": "<f4", "U64": "<u8", "U32": "<u4", "U8": "u1"}
    return {
        name: data[start:][slice(*it["data_offsets"])].view(types[it["dtype"]]).reshape(it["shape"])
        for name, it in header.items()
        if name != "__metadata__"
    }


def train(client, steps):
    """Takes these steps on tables of all kinds, and returns their bits."""
    rules = {"init": ps.Normal(seed=1), "admit_after": 2, "evict_after": 4}
    tables = [
        client.sparse_table(f"sparse{index}", 5, optimizer=optimizer, **rules)
        for index, optimizer in enumerate(OPTIMIZERS)
    ]
    dense = client.dense_table("dense", np.ones((7, 11), "f"), optimizer=ps.Adam(0.1))
    for step in steps:
        rng = np.random.default_rng(step)
        for table in tables:
            keys = rng.integers(-100, 100, 80)
            table.push(keys, table.pull(keys) + rng.standard_normal((80, 5), "f"))
            table.lr *= 0.9
        dense.push(dense.pull() * rng.standard_normal((7, 11), "f"))
    return [contents(table) for table in tables], dense.pull().tobytes(), dense.steps


def test_training_continues_bit_for_bit_on_another_number_of_servers(pair, servers, tmp_path):
    """Paddle#19013"""
    unbroken = train(pair.connect(), range(15))
    group = servers(2, tmp_path)
    with group.connect() as client:
        train(client, range(5))
        client.save("five", meta=b"5")
    group.stop()

    group = servers(3, tmp_path)
    with group.connect() as client:
        with pytest.raises(oarlock.Error, match="load"):
            train(client, [5])
        assert client.load("five") == b"5"
        train(client, range(5, 10))
        client.save("ten")
    group.stop()

    for part in parts(group[1:], "ten"):
        shutil.move(part, group[0].folder / "checkpoints/ten")
    with servers(1, tmp_path).connect() as client:
        client.load("ten")
        assert train(client, range(10, 15)) == unbroken


@pytest.mark.parametrize("read", [read_with_numpy, safetensors.numpy.load_file])
def test_the_files_can_be_read_without_oarlock(pair, read):
    client = pair.connect()
    table = client.sparse_table("emb", 3, optimizer=ps.Adagrad(0.5), init=ps.Normal())
    for first in 0, 16, 32:
        count(table, KEYS[first:], 2)
    client.save("read", meta=b"\0epoch 3\xff")

    files = [read(path) for path in parts(pair, "read")]
    assert len(files) == 2
    keys, values, state, stamps = (
        np.concatenate([file[f"emb.{name}"] for file in files])
        for name in ("keys", "values", "state", "stamps")
    )
    assert sorted(keys) == list(KEYS)
    np.testing.assert_array_equal(values, table.pull(keys))
    pushes = np.minimum(keys // 16, 2) + 1
    np.testing.assert_array_equal(stamps, pushes)
    np.testing.assert_array_equal(state, np.tile(4 * pushes[:, None], 3))
    assert files[0]["meta"].tobytes() == b"\0epoch 3\xff"


def test_they_are_listed_replaced_and_deleted(pair):
    client = pair.connect()
    table = counters(client)
    for name in "b", "a", "c", "a":
        count(table)
        client.save(name)
    assert client.checkpoints() == ["b", "c", "a"] and len(parts(pair, "a")) == 2
    client.delete_checkpoint("c")
    assert client.checkpoints() == ["b", "a"] and not parts(pair, "c")
    with pytest.raises(ValueError, match="c"):
        client.load("c")

    counters(client, "later")
    for name, pushes in ("a", 4), ("b", 1):
        assert client.load(name, others="drop") == b""
        assert counted(table) == table.steps == pushes
    assert client.tables() == ["counts"]
    pair.restart()
    assert counted(table) == 1


def test_a_load_names_the_tables_that_it_lacks_unless_told_what_to_do(pair):
    client = pair.connect()
    tables = [counters(client, name) for name in ("a", "b")]
    client.save("two")
    tables.append(counters(client, "later"))
    for options, expected in [
        ({"others": "keep"}, [0, 0, 1]),
        ({"tables": ["b"]}, [1, 0, 2]),
        ({"tables": "a"}, [0, 1, 3]),
    ]:
        for table in tables:
            count(table)
        client.load("two", **options)
        assert [counted(table) for table in tables] == expected
    for options, words in [
        ({}, '"later".* others='),
        ({"tables": ["later"]}, 'no table named "later"'),
        ({"others": "delete"}, "keep"),
        ({"tables": ["a"], "others": "drop"}, "keeps the others"),
    ]:
        with pytest.raises(ValueError, match=words):
            client.load("two", **options)
    assert [counted(table) for table in tables] == expected


def test_a_damaged_cut_or_missing_file_is_refused_by_name_and_nothing_changes(pair):
    client = pair.connect()
    table = counters(client)
    count(table)
    client.save("frail", meta=b"meta")
    part = parts(pair, "frail")[1]
    whole = part.read_bytes()
    harms = [
        *(lambda at=at: flip_bit(part, at) for at in range(0, len(whole), len(whole) // 40)),
        lambda: flip_bit(part, -1),
        *(lambda at=at: part.write_bytes(whole[:at]) for at in (0, 5, 50, -100, -1)),
        lambda: part.write_bytes(whole + b"\0"),
        part.unlink,
    ]
    for pushes, harm in enumerate(harms, 2):
        count(table)
        harm()
        with pytest.raises((oarlock.Error, ValueError), match=part.name):
            client.load("frail")
        assert counted(table) == pushes
        part.write_bytes(whole)
    assert client.load("frail") == b"meta" and counted(table) == 1


def test_names_cannot_leave_the_folder(pair):
    client = pair.connect()
    count(counters(client))
    root = pair[0].folder.parent
    before = sorted(root.rglob("*"))
    for name in "", ".", "..", "../log", "a/../../b", str(root / "x"), "a\0b", "a\\b", "x" * 129:
        for call in client.save, client.load, client.delete_checkpoint:
            with pytest.raises(ValueError, match="name"):
                call(name)
        with pytest.raises(ValueError, match="name"):
            counters(client, name)
    assert sorted(root.rglob("*")) == before


@contextlib.contextmanager
def counting_meanwhile(group, clients=2):
    """Other clients keep pushes under way. Yields a list that gets the errors of those."""
    is_over, errors = threading.Event(), []

    def keep_counting(table):
        while not is_over.is_set():
            for push in [count(table, wait=False) for _ in range(4)]:
                try:
                    push.wait()
                except oarlock.Aborted as error:
                    errors.append(error)

    with ThreadPoolExecutor() as threads:
        tables = [counters(group.connect()) for _ in range(clients)]
        runs = [threads.submit(keep_counting, table) for table in tables]
        try:
            yield errors
        finally:
            is_over.set()
        for run in runs:
            run.result()


def test_a_save_amid_pushes_cuts_all_servers_at_the_same_ones(pair):
    client, cuts = pair.connect(), set()
    with counting_meanwhile(pair) as errors:
        while len(cuts) < 10:
            client.save("amid")
            values = [read_with_numpy(path)["counts.values"] for path in parts(pair, "amid")]
            [cut] = np.unique(np.concatenate(values)).tolist() or [0]
            cuts.add(cut)
    assert not errors
    table = counters(client)
    assert counted(table) == table.steps


def test_pushes_that_began_before_a_load_are_refused_whole(pair):
    client = pair.connect()
    table = counters(client)
    client.save("empty")
    with counting_meanwhile(pair) as errors:
        eventually(lambda: client.load("empty") or len(errors) >= 3)
    assert "load" in str(errors[0])
    assert counted(table) == table.steps


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_kill_in_the_midst_leaves_the_old_or_the_new_on_all_servers(pair, call):
    client, chance, keys = pair.connect(), random.Random(0), np.arange(20_000)
    table = counters(client, dim=32)
    count(table, keys)
    began = time.monotonic()
    client.save("fought-over")
    duration_s = time.monotonic() - began

    for _ in range(8):
        saved = counted(table, keys)
        count(table, keys)
        killer = threading.Timer(chance.uniform(0, duration_s), chance.choice(pair).restart)
        killer.start()
        try:
            getattr(client, call)("fought-over")
            allowed = [saved + 1] if call == "save" else [saved]
        except oarlock.Error:
            allowed = [saved, saved + 1]
        killer.join()
        if call == "load" and len(allowed) == 1:
            assert counted(table, keys) == saved
        assert client.checkpoints() == ["fought-over"]
        client.load("fought-over")
        assert counted(table, keys) in allowed


def slow_down(server, until):
    """Lets a server run only in short bursts, as if its tables were a hundred times as large."""
    while not until():
        server.signal(signal.SIGSTOP)
        time.sleep(0.2)
        server.signal(signal.SIGCONT)
        time.sleep(0.0005)


@pytest.mark.parametrize("task", ["saving", "loading", "reading"])
def test_what_takes_long_shows_progress(pair, capfd, task):
    client, server, said = pair.connect(), pair[0], []
    for keys in np.arange(16_000).reshape(-1, 500):
        count(counters(client, dim=1024), keys)
    if task == "loading":
        client.save("big")

    def has_shown_progress():
        said.append(capfd.readouterr().err + server.stderr())
        return re.search(rf"{task} .*(big|server-0).*: \d+% of [\d.]+ MiB", "".join(said))

    def attempt():
        if task == "reading":
            connect(server.restart(wait=False).port).close()
        work = {"saving": client.save, "loading": client.load}.get(task, lambda _: client.tables())
        with ThreadPoolExecutor() as threads:
            call = threads.submit(work, "big")
            slow_down(server, until=lambda: call.done() or has_shown_progress())
            call.result()
        return has_shown_progress()

    # On a busy machine a burst may last long enough for all the work.
    eventually(attempt)
