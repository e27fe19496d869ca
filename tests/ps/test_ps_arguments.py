"""The keys and values that a table takes, and those that it refuses."""

import array
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from ps_clients import PLAIN, contents, ones

from oarlock import ps


@pytest.fixture
def table(client, name):
    return client.sparse_table(name, 2, optimizer=PLAIN)


def unaligned(values):
    moved = np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)
    assert not moved.flags.aligned
    return moved.reshape(values.shape)


def test_integers_of_any_kind_are_exact_keys(table):
    cases = [(np.array([3, 100], kind), [3, 100]) for kind in "bBhHiIlLqQ"]
    cases += [(np.array([-1, -128], kind), [2**64 - 1, 2**64 - 128]) for kind in "bhiq"]
    cases += [
        ([2**63 + 1, 2**53 + 1], [2**63 + 1, 2**53 + 1]),
        ((-(2**63), 2**64 - 1), [2**63, 2**64 - 1]),
        ([np.uint64(2**64 - 2), np.int8(-1)], [2**64 - 2, 2**64 - 1]),
        (range(5, 7), [5, 6]),
        (array.array("I", [8, 9]), [8, 9]),
        (np.arange(10)[::-5], [9, 4]),
        (unaligned(np.array([11, 12])), [11, 12]),
    ]
    for keys, (first, second) in cases:
        table.assign(keys, [[1, 2], [3, 4]])
        assert contents(table) == {first: [1, 2], second: [3, 4]}, repr(keys)
        table.remove(keys)


def test_keys_that_are_no_integers_are_refused(table):
    lists = [[1.0], [1, 2.5], [True], [1, np.True_], ["1"], [None], [[1], [2, 3]], {1}, b"1", None]
    for keys in lists + [np.ones(2, kind) for kind in ["f", "d", "?", "O", "U", ">i8"]]:
        with pytest.raises(TypeError, match="keys"):
            table.pull(keys)
    for key in [2**64, -(2**63) - 1]:
        with pytest.raises(ValueError, match=f"{key} is out of range"):
            table.pull([1, key])
    assert len(table) == 0


def test_rows_have_the_shape_of_their_keys(table):
    keys = np.arange(6).reshape(2, 3)
    grads = np.stack([keys, keys * 10], axis=-1).astype(np.float32)
    table.push(keys, grads)
    np.testing.assert_array_equal(table.pull(keys.tolist()), -grads, strict=True)
    np.testing.assert_array_equal(table.pull(keys.T), -grads.transpose(1, 0, 2), strict=True)
    assert table.pull(4).tolist() == table.pull(np.int64(4)).tolist() == [-4, -40]
    assert table.pull(np.zeros((3, 0), int)).shape == (3, 0, 2)


def test_floats_of_any_kind_are_converted(table):
    rows = np.array([[0.5, -2], [3, 1024]], np.float32)
    kinds = [np.float16, np.float64, ml_dtypes.bfloat16]
    others = [rows.T, unaligned(rows), np.broadcast_to(rows[1], (2, 2)), memoryview(rows)]
    for given in [rows.astype(kind) for kind in kinds] + others:
        table.assign([1, 2], given)
        assert table.pull([1, 2]).tolist() == given.tolist()


def test_values_of_another_shape_or_kind_are_refused(client, table):
    dense = client.dense_table(table.name + "dense", ones(3, 2), optimizer=PLAIN)
    calls = [dense.push, dense.assign]
    calls += [lambda it: table.push([1, 2, 3], it), lambda it: table.assign([1, 2, 3], it)]
    for call in calls:
        for values in [ones(2, 3), ones(6), ones(3, 1), ones(1, 3, 2), [], 1.0]:
            with pytest.raises(ValueError, match=r"must have the shape \(3, 2\), not"):
                call(values)
        for values in [*(np.ones((3, 2), kind) for kind in "H?FO"), [["a", "b"]] * 3]:
            with pytest.raises(TypeError, match=r"^(grads?|rows|values) "):
                call(values)
    assert (len(table), table.steps, dense.steps) == (0, 0, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e39])
def test_one_value_that_is_not_finite_refuses_a_push_on_all_servers(client, table, bad):
    dense = client.dense_table(table.name + "dense", ones(1000, 2), optimizer=PLAIN)
    keys, values = np.arange(1000), np.ones((1000, 2))
    values[-1, -1] = bad
    for call in [
        lambda: table.push(keys, values),
        lambda: table.push(keys, values, wait=False).wait(),
        lambda: dense.push(values),
    ]:
        with pytest.raises(ValueError, match=r"NaN|inf"):
            call()
    assert (len(table), table.steps, dense.steps) == (0, 0, 0) and (dense.pull() == 1).all()


def test_python_copies_nothing_and_a_pull_is_the_callers_own(table):
    keys, grads = np.arange(100_000), ones(100_000, 2)
    table.pull([0])
    tracemalloc.start()
    table.push(keys, grads)
    rows = table.pull(keys)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50_000
    assert rows.flags.c_contiguous and rows.flags.aligned
    rows += 5
    assert (table.pull(keys) == -1).all() and (rows == 4).all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"servers": []}, ValueError, "server"),
        ({"servers": "no-port"}, ValueError, "no-port"),
        ({"servers": [("127.0.0.1", 1)]}, TypeError, "servers must be strings"),
        ({"worker": -1}, ValueError, "worker"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"transport": "pigeon"}, ValueError, "tcp"),
    ],
)
def test_a_bad_option_of_connect_is_named(shared_servers, options, error, words):
    with pytest.raises(error, match=words):
        ps.connect(**{"servers": shared_servers.addresses} | options)
