"""Values that other libraries have got wrong, each with the report that showed it."""

import numpy as np
import pytest

from harness.job import scaled
from harness.reference import FLOATS, HALVES, dtype_named


def test_a_column_of_a_matrix(pair):
    """pytorch#24836"""

    def columns(comm):
        for operation, column in [(comm.all_reduce, [102, 110, 118]), (comm.broadcast, [1, 5, 9])]:
            matrix = np.arange(12.0).reshape(3, 4) + 100 * comm.rank
            expected = matrix.copy()
            expected[:, 1] = column
            operation(matrix[:, 1])
            assert matrix.tolist() == expected.tolist()

    pair.run(columns)


def test_a_matrix_stored_transposed_on_one_rank(pair):
    """pytorch#24836"""

    def total(comm):
        matrix = np.array(np.arange(12).reshape(3, 4) + 100 * comm.rank, order="CF"[comm.rank])
        comm.all_reduce(matrix)
        return matrix.ravel().tolist()

    assert pair.run(total) == [list(range(100, 124, 2))] * 2


def test_more_than_two_gibibytes(pair):
    """mlx#4280, pytorch#91030"""
    marks = [0, 2**31 - 1, 2**31, 2**31 + 1, 2**31 + 4095]

    def send_then_sum(comm):
        x = np.zeros(2**31 + 4096, np.uint8)
        if comm.rank == 0:
            x[marks] = [1, 2, 3, 4, 5]
            comm.send(x, 1)
        else:
            comm.recv(x, 0)
        received = x[marks].tolist()
        comm.all_reduce(x)
        return received, x[marks].tolist(), np.count_nonzero(x)

    assert pair.run(send_then_sum) == [([1, 2, 3, 4, 5], [2, 4, 6, 8, 10], 5)] * 2


@pytest.mark.parametrize("count", [1, 67, 4099])
def test_small_and_odd_types(pair, count):
    """pytorch#89197, #111131, #42519, #156632"""

    def sums(comm):
        def total(value, dtype):
            x = np.full(count, value, dtype)
            comm.all_reduce(x)
            return x

        assert set(total(True, bool).view(np.uint8)) == {1}
        assert set(total(comm.rank == 1, bool).view(np.uint8)) == {1}
        assert set(total(False, bool).view(np.uint8)) == {0}
        assert set(total(20_000, np.int16)) == {-25_536}
        for name in HALVES:
            assert set(total(comm.rank + 1.5, dtype_named(name)).astype(float)) == {4}
        assert set(total(comm.rank + 2j, np.complex64)) == {1 + 4j}
        with pytest.raises(ValueError, match=r"max.*complex64"):
            comm.all_reduce(np.ones(count, np.complex64), "max")

    pair.run(sums)


@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_wins_on_every_rank(trio, op):
    """mlx#4072"""

    def extremes(comm):
        for name in FLOATS:
            for count in (3, 67, 100_003):
                for holder in range(comm.size):
                    x = np.full(count, comm.rank, dtype_named(name))
                    if comm.rank == holder:
                        x[[0, -1]] = np.nan
                    comm.all_reduce(x, op)
                    x = x.astype(np.float32)
                    assert np.isnan(x[[0, -1]]).all()
                    assert (x[1:-1] == {"min": 0, "max": 2}[op]).all()

    trio.run(extremes)


@pytest.mark.parametrize(
    ("dtype", "inputs", "mean"),
    [
        ("float32", [[1, 5], [2, 10]], [1.5, 7.5]),
        ("float16", [[60_000, -60_000]] * 2, [60_000, -60_000]),
        ("int64", [[7, -7], [2, -2]], [4, -4]),
        ("int64", [[2**63 - 1, -(2**63)]] * 2, [2**63 - 1, -(2**63)]),
    ],
)
def test_avg_is_the_mean_in_every_reducing_call(pair, dtype, inputs, mean):
    """pytorch#162338, horovod#1699"""

    def averages(comm):
        for repeats in (1, scaled(100_000)):
            x = np.repeat(np.array(inputs[comm.rank], dtype), repeats)
            expected = np.repeat(np.array(mean, dtype), repeats)
            everywhere, at_root, part = x.copy(), x.copy(), np.empty(repeats, dtype)
            comm.all_reduce(everywhere, "avg")
            comm.reduce(at_root, 1, "avg")
            comm.reduce_scatter(x, part, "avg")
            assert np.array_equal(everywhere, expected)
            assert np.array_equal(at_root, expected if comm.rank == 1 else x)
            assert np.array_equal(part, expected.reshape(2, -1)[comm.rank])

    pair.run(averages)


def test_sixteen_bit_floats_accumulate_in_float32(launch):
    def total(comm):
        x = np.full(67, 256 if comm.rank == 0 else 1, dtype_named("bfloat16"))
        comm.all_reduce(x)
        return set(x.astype(float))

    assert launch(5, transport="shm").run(total) == [{260}] * 5


def test_all_to_all_with_a_silent_rank(trio):
    """pytorch#146468"""
    inputs = [[10, 11, 12, 13, 14, 15], [], [30, 31]]
    table = np.array([[1, 2, 3], [0, 0, 0], [2, 0, 0]])

    def exchange(comm):
        sent, received = table[comm.rank], table[:, comm.rank]
        x, out = np.array(inputs[comm.rank], int), np.zeros(received.sum(), int)
        comm.all_to_all(x, out, send_counts=sent, recv_counts=received)
        return out.tolist()

    assert trio.run(exchange) == [[10, 30, 31], [11, 12], [13, 14, 15]]


def test_one_tensor_as_input_and_output(trio):
    """ompi#9648"""

    def in_place(comm):
        exchanged, gathered, reduced = (np.arange(3) + 10 * comm.rank for _ in range(3))
        own = slice(comm.rank, comm.rank + 1)
        comm.all_to_all(exchanged, exchanged)
        comm.all_gather(gathered[own], gathered)
        comm.reduce_scatter(reduced, reduced[own])
        return exchanged.tolist(), gathered.tolist(), reduced[own].tolist()

    expected = [([r, 10 + r, 20 + r], [0, 11, 22], [30 + 3 * r]) for r in range(3)]
    assert trio.run(in_place) == expected


@pytest.mark.parametrize("count", [1, scaled(1_000_000)])
def test_messages_match_by_tag(pair, count):
    """pytorch#94819"""

    def send(comm):
        for work in [comm.send(np.full(count, tag), 1, tag, wait=False) for tag in (4, 9)]:
            work.wait()

    def receive(comm):
        first, second = np.zeros((2, count), int)
        comm.recv(first, 0, 9)
        comm.recv(second, 0, 4)
        return np.unique(first).tolist(), np.unique(second).tolist()

    pair[0].start(send)
    pair[1].start(receive)
    assert pair.results()[1] == ([9], [4])


def test_both_ranks_start_a_large_send_before_receiving(pair):
    """pytorch#109401"""

    def swap(comm):
        x, out, peer = (
            np.arange(scaled(4_000_000)) + comm.rank,
            np.zeros(scaled(4_000_000), int),
            1 - comm.rank,
        )
        sending, receiving = comm.send(x, peer, wait=False), comm.recv(out, peer, wait=False)
        sending.wait()
        receiving.wait()
        assert np.array_equal(out, np.arange(scaled(4_000_000)) + peer)

    pair.run(swap)


def test_a_hundred_sends_on_one_tag_arrive_in_order(pair):
    """pytorch#109401"""

    def stream(comm):
        # A small message must not overtake a large one.
        messages = [np.full(scaled(100_000) if n % 7 == 0 else 3, n) for n in range(100)]
        if comm.rank == 0:
            for work in [comm.send(x, 1, tag=5, wait=False) for x in messages]:
                work.wait()
        else:
            for x in messages:
                out = np.full_like(x, -1)
                comm.recv(out, 0, tag=5)
                assert np.array_equal(out, x)

    pair.run(stream)
