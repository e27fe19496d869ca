"""Tables whose right contents a test can tell at a glance."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness import here
from harness.job import WAIT_LIMIT_S
from oarlock import ps

# Enough that each of a few servers has some.
KEYS = np.arange(64, dtype=np.uint64)


def counters(client, name="counts", dim=2):
    """A table in which `count` adds to rows. Whole numbers below 2**24 add up exactly."""
    return client.sparse_table(name, dim, optimizer=ps.Sgd(lr=1))


def count(table, keys=KEYS, amount=1, **options):
    return table.push(keys, np.full((len(keys), table.dim), -amount, np.float32), **options)


def counted(table, keys=KEYS):
    """The one number that all these rows must hold."""
    values = np.unique(table.pull(keys, read_only=True))
    assert len(values) == 1, f"the rows differ: {values}"
    return values[0]


def push_at_once(servers, client_count, size_bytes, rounds=1, meanwhile=None):
    """Each client pushes to all rows of one table of this size, and every push must count.

    `meanwhile` is called again and again until they are done.
    """
    keys = np.arange(size_bytes >> 10)
    gradients = np.full((len(keys), 256), -1, np.float32)
    tables = [counters(servers.connect(), dim=256) for _ in range(client_count)]

    def push(table):
        for _ in range(rounds):
            table.push(keys, gradients)

    with ThreadPoolExecutor(client_count) as threads:
        runs = [threads.submit(push, table) for table in tables]
        while meanwhile and not all(run.done() for run in runs):
            meanwhile()
        for run in runs:
            run.result()
    assert counted(tables[0], keys) == client_count * rounds


def server_of(keys, server_count):
    """Where each key's row lives, by the function in docs/formats.md."""
    mixed = np.asarray(keys, np.uint64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.array([it * server_count >> 64 for it in mixed.tolist()])


def keys_on(server, server_count, count, start=1 << 20):
    """Keys from `start` on, whose rows all live on one server."""
    keys = np.arange(start, start + 2 * server_count * count + 1000, dtype=np.uint64)
    return keys[server_of(keys, server_count) == server][:count]


def declare_as(worker, address):
    """For a process to run: makes `here.table` a counter of which it is one of two workers."""

    def declare(_):
        here.client = ps.connect([address], worker=worker, timeout=WAIT_LIMIT_S)
        here.table = here.client.sparse_table("t", 2, optimizer=ps.Sgd(1), mode=ps.Sync(2))

    return declare


def start_step(workers):
    """Each process counts once in `here.table`, and returns the count."""
    workers.start(lambda _: [count(here.table), counted(here.table)][-1])


def contents(table):
    """A sparse table's keys in rising order, and the bits of their rows."""
    keys, rows = map(np.concatenate, zip(*table.scan(), strict=True))
    order = np.argsort(keys)
    return keys[order].tolist(), rows[order].tobytes()


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
