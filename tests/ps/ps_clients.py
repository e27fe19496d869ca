"""What the tests of the Python client share."""

import numpy as np
import pytest

from oarlock import ps

# Subtracts each gradient as it is.
PLAIN = ps.Sgd(1.0)
# Time for a call that should wait to show that it does not.
GRACE_S = 0.1


def ones(*shape):
    return np.ones(shape, np.float32)


def contents(table):
    """A sparse table's rows, by key."""
    pairs = [
        it for keys, rows in table.scan() for it in zip(keys.tolist(), rows.tolist(), strict=True)
    ]
    assert len(dict(pairs)) == len(pairs), "the scan repeated a key"
    return dict(pairs)


def assert_waiting(work):
    with pytest.raises(TimeoutError):
        work.wait(GRACE_S)
    assert not work.done()
