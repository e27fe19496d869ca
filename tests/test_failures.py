"""Dead, frozen, late and disagreeing ranks: always an error that names them, never a hang."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import oarlock
from harness import here
from harness.operations import WITH_PARTS, assert_works, keep_reducing


def assert_all(errors, kind, ranks):
    for error in errors:
        assert isinstance(error, kind), repr(error)
        assert error.ranks == ranks, repr(error)


@pytest.mark.parametrize(("victim", "count"), [(0, 10), (2, 10), (1, 2_000_000)])
def test_survivors_name_a_rank_killed_in_mid_run(spawn, transport, victim, count):
    """nccl#279, gloo#520"""
    job = spawn(4).join(transport=transport)
    job.run(assert_works)
    job.start(lambda comm: keep_reducing(comm, count))
    assert job[victim].is_busy_after(0.2)
    job[victim].kill()

    survivors = job.without(victim)
    errors = survivors.errors() + survivors.fail(lambda comm: comm.barrier())
    assert_all(errors, oarlock.PeerLost, [victim])
    for error in errors:
        assert f"rank {victim} (host " in str(error) and f"pid {job[victim].pid})" in str(error)
    assert [rank.exit() for rank in survivors] == [0] * 3


def test_a_death_ends_every_kind_of_wait(spawn, transport):
    job = spawn(5).join(transport=transport)
    job.run(assert_works)
    job[0].start(lambda comm: comm.recv(np.zeros(1), 4))
    job[1].start(lambda comm: comm.recv(np.zeros(1)))
    job[2].start(lambda comm: comm.send(np.zeros(8_000_000), 4))
    job[3].start(lambda comm: comm.barrier(wait=False).wait())
    assert job[0].is_busy_after(0.2)
    job[4].kill()
    assert_all(job.without(4).errors(), oarlock.PeerLost, [4])


def test_a_rank_killed_before_its_subgroup_is_used(spawn, transport):
    """nccl#279, gloo#520"""

    def split(comm):
        here.part = comm.split(comm.rank % 2, key=-comm.rank)

    job = spawn(5).join(transport=transport)
    job.run(split)
    job[4].kill()
    assert_all(job.only(0, 2).fail(lambda _: keep_reducing(here.part)), oarlock.PeerLost, [0])
    job.only(1, 3).run(lambda _: assert_works(here.part))


def test_a_rank_killed_while_its_forked_child_lives_on(spawn, transport):
    """nccl#279, gloo#520"""

    def fork(_):
        if os.fork() == 0:
            time.sleep(600)
            os._exit(0)

    job = spawn(3).join(transport=transport)
    job.run(assert_works)
    job[1].run(fork)
    job[1].kill()
    assert_all(job.without(1).fail(keep_reducing), oarlock.PeerLost, [1])


def test_a_frozen_rank_is_waited_for_and_then_named(spawn, transport):
    """nccl#279, gloo#520"""
    job = spawn(3).join(transport=transport)
    job.run(assert_works)
    job[1].signal(signal.SIGSTOP)
    job.start(assert_works)
    assert job[0].is_busy_after(0.5)
    job[1].signal(signal.SIGCONT)
    job.results()

    job.run(lambda comm: setattr(comm, "timeout", 0.5))
    job[1].signal(signal.SIGSTOP)
    assert_all(job.without(1).fail(assert_works), oarlock.Timeout, [1])


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_a_timeout_names_the_ranks_that_never_came(launch, transport, count):
    def wait_briefly(comm):
        comm.timeout = 0.5
        keep_reducing(comm, count)

    job = launch(5, transport=transport)
    job.run(assert_works)
    assert_all(job.without(1, 3).fail(wait_briefly), oarlock.Timeout, [1, 3])
    assert_all(job.only(1, 3).fail(keep_reducing), oarlock.Timeout, [1, 3])


def test_a_receive_times_out(pair):
    pair[0].run(lambda comm: setattr(comm, "timeout", 0.2))
    assert_all(pair.only(0).fail(lambda comm: comm.recv(np.zeros(1), 1)), oarlock.Timeout, [1])


def floats(count):
    return np.ones(count, np.float32)


# What most ranks call, what rank 2 calls, and words that the error must have.
MISMATCHES = {
    "count": (
        lambda c: c.all_reduce(floats(1000)),
        lambda c: c.all_reduce(floats(1001)),
        ["1000", "1001"],
    ),
    "algorithm": (
        lambda c: c.all_reduce(floats(7)),
        lambda c: c.all_reduce(floats(3_000_000)),
        ["7", "3000000"],
    ),
    "empty": (lambda c: c.all_reduce(floats(777)), lambda c: c.all_reduce(floats(0)), ["777"]),
    "type": (
        lambda c: c.all_reduce(floats(9)),
        lambda c: c.all_reduce(np.ones(9, np.int32)),
        ["float32", "int32"],
    ),
    "op": (
        lambda c: c.all_reduce(floats(500_000)),
        lambda c: c.all_reduce(floats(500_000), "max"),
        ["sum", "max"],
    ),
    "root": (lambda c: c.broadcast(floats(9), 0), lambda c: c.broadcast(floats(9), 1), ["root"]),
    "call": (lambda c: c.all_reduce(floats(9)), lambda c: c.barrier(), ["all_reduce", "barrier"]),
    "started": (
        lambda c: c.all_gather(floats(1), floats(4), wait=False).wait(),
        lambda c: c.reduce_scatter(floats(4), floats(1), wait=False).wait(),
        ["all_gather", "reduce_scatter"],
    ),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_gives_both_calls_and_the_odd_rank(launch, transport, case):
    """nccl#1417, pytorch#150248"""
    usual, odd, words = MISMATCHES[case]

    def disagree(comm):
        (odd if comm.rank == 2 else usual)(comm)
        # Only a rank that got what it should, or that just sends, may get this far.
        assert case == "root" and comm.rank != 2
        comm.barrier()

    errors = launch(4, transport=transport).fail(disagree)
    for error in errors:
        assert isinstance(error, oarlock.Mismatch), repr(error)
        assert all(word in str(error) for word in [*words, "rank 2"]), error
        # Over TCP a rank sees only its partner's call, and can't tell which of the two is odd.
        assert error.ranks == [2] or (transport == "tcp" and 2 in error.ranks), repr(error)


@pytest.mark.parametrize("scale", [1, 200_000])
@pytest.mark.parametrize("name", [operation.__name__ for operation in WITH_PARTS])
def test_uneven_counts_that_disagree_are_a_mismatch(trio, name, scale):
    def disagree(comm):
        counts = np.array([1, 3, 2] if comm.rank == 0 else [1, 2, 3]) * scale
        own, whole = floats(counts[comm.rank]), floats(6 * scale)
        if name == "all_to_all":
            received = [len(own)] * 3
            comm.all_to_all(whole, floats(sum(received)), send_counts=counts, recv_counts=received)
        else:
            tensors = (own, whole) if "gather" in name else (whole, own)
            getattr(comm, name)(*tensors, counts=counts)
        comm.barrier()

    errors = trio.fail(disagree)
    assert all(isinstance(error, oarlock.Mismatch) for error in errors), errors


def test_abort_from_another_thread_fails_all_ranks(trio):
    def abort_soon(comm):
        threading.Timer(0.1, comm.abort).start()
        comm.recv(np.zeros(1), 0)

    trio[1].start(abort_soon)
    trio.without(1).start(lambda comm: comm.barrier())
    assert_all(trio.errors(), oarlock.Aborted, [1])
    assert_all(trio.fail(lambda comm: comm.barrier(wait=False).wait()), oarlock.Aborted, [1])


def test_a_rank_that_closes_fails_only_the_calls_that_need_it(trio):
    def close(comm):
        pending = comm.recv(np.zeros(1), 0, wait=False)
        with comm:
            comm.send(np.full(1, 7), 0)
        comm.close()
        for call in pending.wait, comm.barrier:
            with pytest.raises(oarlock.Aborted, match="closed"):
                call()

    def receive(comm):
        x = np.zeros(2, int)
        comm.recv(x[:1], 2)
        comm.recv(x[1:], 1)
        return x.tolist()

    trio[2].run(close)
    trio[1].run(lambda comm: comm.send(np.full(1, 8), 0))
    assert trio[0].run(receive) == [7, 8]
    assert_all(trio.without(2).fail(lambda comm: comm.barrier()), oarlock.PeerLost, [2])
