"""Pushes that each leave a receipt on every server, and the check of a checkpoint's receipts.

A push is named by its worker and its number. It adds 1 to some rows that all pushes share, and to
one row on each server that no other push has: its receipt. The receipt's value says how often that
server counted the push, and its stamp in a checkpoint says in which step.
"""

from collections import defaultdict

import numpy as np
import safetensors.numpy

from harness.tables import server_of
from oarlock import ps

DIM = 8
# A push has this many keys to choose its receipts from.
CHOICES = 64
NUMBERS = 1 << 24
SHARED_KEYS = np.arange(8192, dtype=np.uint64) + np.uint64(1 << 62)


def declare(client, name, mode):
    return client.sparse_table(name, DIM, optimizer=ps.Sgd(1), mode=mode)


def shared_count(number):
    """Some pushes are long, so that faults cut them and logs need compacting."""
    return len(SHARED_KEYS) if number % 16 == 0 else 32


def make_push(worker, number, server_count, mode):
    """The keys and gradients of one push."""
    choices = np.arange(CHOICES, dtype=np.uint64) + np.uint64((worker * NUMBERS + number) * CHOICES)
    _, firsts = np.unique(server_of(choices, server_count), return_index=True)
    keys = np.concatenate([choices[firsts], SHARED_KEYS[: shared_count(number)]])
    # A step takes the mean.
    amount = mode.workers if isinstance(mode, ps.Sync) else 1
    return keys, np.full((len(keys), DIM), -amount, np.float32)


def read_parts(servers, name):
    """The tensors of each server's part of a checkpoint."""
    paths = [max(it.folder.glob(f"checkpoints/{name}/*.safetensors")) for it in servers]
    return [safetensors.numpy.load_file(path) for path in paths]


def check(parts, modes, required, optional=frozenset()):
    """Checks the tables that `modes` names. Pushes are triples of table, worker and number.

    Each that is `required` must have counted once on all servers, each that is `optional` once on
    all or on none, and no other at all. Returns the number of steps of each table.
    """
    steps = [read_receipts(part, modes) for part in parts]
    anywhere = set().union(*steps)
    for server, own in enumerate(steps):
        assert_none(anywhere - own.keys(), f"split: other servers have them, but not {server}")
    assert_none(required - anywhere, "lost")
    assert_none(anywhere - required - optional, "applied, but never made")
    for table in modes:
        check_shared_rows(parts, table, [push[2] for push in anywhere if push[0] == table])
    for server, own in enumerate(steps):
        slipped = {(*it, steps[0][it], own[it]) for it in own if own[it] != steps[0][it]}
        assert_none(slipped, f"in one step on server 0, and in another on server {server}")
    return {table: check_steps(table, mode, steps[0]) for table, mode in modes.items()}


def read_receipts(part, tables):
    """The step of each push that this server has counted."""
    steps = {}
    for table in tables:
        keys, values, stamps = (part[f"{table}.{it}"] for it in ("keys", "values", "stamps"))
        own = keys < SHARED_KEYS[0]
        pushes = [(table, *divmod(key // CHOICES, NUMBERS)) for key in keys[own].tolist()]
        wrong = np.flatnonzero((values[own] != 1).any(axis=1))
        assert_none(
            {(*pushes[it], values[own][it].max().item()) for it in wrong}, "not counted once"
        )
        steps.update(zip(pushes, stamps[own].tolist(), strict=True))
    return steps


def check_shared_rows(parts, table, numbers):
    expected, found = np.zeros((2, len(SHARED_KEYS), DIM))
    for count, pushes in zip(
        *np.unique(list(map(shared_count, numbers)), return_counts=True), strict=True
    ):
        expected[:count] += pushes
    for part in parts:
        keys, values = part[f"{table}.keys"], part[f"{table}.values"]
        shared = keys >= SHARED_KEYS[0]
        found[keys[shared] - SHARED_KEYS[0]] += values[shared]
    np.testing.assert_array_equal(found, expected, f"the shared rows of {table} don't add up")


def check_steps(table, mode, steps):
    """A step has one push, or in `Sync` one of each worker. Each worker's are in their order."""
    members, last = defaultdict(list), defaultdict(int)
    for (_, worker, number), step in sorted(it for it in steps.items() if it[0][0] == table):
        assert step > last[worker], f"{table}: worker {worker}'s push {number} is out of order"
        last[worker] = step
        members[step].append((worker, number))
    size = mode.workers if isinstance(mode, ps.Sync) else 1
    count = max(members, default=0)
    for step in range(1, count + 1):
        assert len(members[step]) == size, f"{table}: step {step} has the pushes {members[step]}"
    return count


def assert_none(pushes, problem):
    assert not pushes, f"{len(pushes)} pushes are {problem}. The first: {sorted(pushes)[:5]}"
