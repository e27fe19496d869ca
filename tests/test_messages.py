"""Point-to-point calls."""

import numpy as np
import pytest

import oarlock
from harness.job import scaled


@pytest.mark.parametrize("count", [0, 1, scaled(500_000)])
@pytest.mark.parametrize("wait", [True, False])
def test_a_receive_from_any_rank_names_the_sender(launch, transport, count, wait):
    def collect(comm):
        if comm.rank != 2:
            return comm.send(np.full(count, comm.rank), 2, tag=2**64 - 1)
        senders = []
        for _ in range(comm.size - 1):
            x = np.full(count, -1)
            received = comm.recv(x, tag=2**64 - 1, wait=wait)
            senders.append(received if wait else received.wait())
            assert (x == senders[-1]).all()
        return sorted(senders)

    assert launch(5, transport=transport).run(collect)[2] == [0, 1, 3, 4]


def test_a_message_never_waits_behind_a_collective(pair):
    def overtake(comm):
        x = np.full(1, comm.rank)
        if comm.rank == 0:
            barrier = comm.barrier(wait=False)
            comm.send(x, 1)
            barrier.wait()
        else:
            comm.recv(x, 0)
            comm.barrier()
        return x.item()

    assert pair.run(overtake) == [0, 0]


def test_a_collective_never_waits_behind_a_message(pair):
    def overtake(comm):
        x = np.full(scaled(1_000_000), comm.rank)
        sending = comm.send(x, 1, wait=False) if comm.rank == 0 else None
        comm.all_reduce(np.ones(scaled(1_000_000)))
        sending.wait() if sending else comm.recv(x, 0)
        return x.any()

    assert pair.run(overtake) == [False, False]


def test_messages_stay_within_their_communicator(pair):
    def cross(comm):
        with comm.split(0) as twin:
            if comm.rank == 0:
                works = [c.send(np.full(1, n), 1, wait=False) for n, c in enumerate([comm, twin])]
                return [work.wait() for work in works]
            x = np.zeros(2, int)
            twin.recv(x[1:], 0)
            comm.recv(x[:1], 0)
            return x.tolist()

    assert pair.run(cross)[1] == [0, 1]


@pytest.mark.parametrize(
    ("count", "dtype"), [(999, "int32"), (1001, "int32"), (900_000, "int32"), (1000, "float32")]
)
def test_a_message_of_another_length_or_type_is_a_mismatch(pair, count, dtype):
    def send(comm):
        comm.send(np.ones(count, dtype), 1)
        comm.barrier()

    pair[0].start(send)
    pair[1].start(lambda comm: comm.recv(np.zeros(1000, np.int32), 0))
    for error in pair.errors():
        assert isinstance(error, oarlock.Mismatch), error
        assert all(word in str(error) for word in (str(count), dtype, "1000", "int32")), error
