"""Tables for the tests of the embedding layers, which compare them with a local matrix."""

import uuid

import numpy as np
import pytest

from harness.servers import Servers
from oarlock import _native, ps

COUNT, DIM, RATE = 12, 4, 0.1
# The key of each of the matrix's rows. They span all 64 bits, and the first is -1.
KEYS = np.array([-1, 0, -(2**63), 2**63 - 1, *range(10**12, 10**12 + COUNT - 4)])
WEIGHTS = np.random.default_rng(0).normal(size=(COUNT, DIM)).astype(np.float32)
SGD = ps.Sgd(lr=RATE)


class Tables:
    """Makes one test's tables. It is made before the ranks are forked, and each then connects."""

    def __init__(self, addresses):
        self.addresses, self.prefix, self.client = addresses, uuid.uuid4().hex, None

    def empty(self, name="table", *, rank=0, optimizer=SGD, **options):
        self.client = self.client or ps.connect(self.addresses, worker=rank, timeout=30)
        return self.client.sparse_table(
            f"{self.prefix}-{name}", DIM, optimizer=optimizer, **options
        )

    def filled(self, name="table", *, rank=0, **options):
        """With `WEIGHTS` in it. Several ranks need a barrier before they use it."""
        table = self.empty(name, rank=rank, **options)
        if rank == 0:
            table.assign(KEYS, WEIGHTS)
        return table


@pytest.fixture(scope="module")
def addresses():
    with Servers(2) as servers:
        yield servers.addresses


@pytest.fixture
def tables(addresses):
    return Tables(addresses)


def indices(seed, *shape):
    return np.random.default_rng(seed).integers(0, COUNT, shape)


def assert_holds(table, weights):
    np.testing.assert_allclose(table.pull(KEYS, read_only=True), weights, 1e-4, 1e-5)


def record_pulls(table):
    """Returns a list, to which the number of keys in each pull is added."""
    counts, pull = [], table.pull

    def recorded(keys, **options):
        counts.append(len(keys))
        return pull(keys, **options)

    table.pull = recorded
    return counts


def record_steps():
    """Returns a list, to which the number of tables in each call that pushes is added.

    It lasts as long as the process, so it is for a forked rank.
    """
    counts, start = [], _native.start_steps

    def recorded(steps):
        counts.append(len(steps))
        return start(steps)

    _native.start_steps = recorded
    return counts
