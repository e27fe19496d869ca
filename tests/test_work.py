"""Started calls."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from harness import here
from harness.job import eventually, scaled


def test_a_wait_that_runs_out_harms_nothing(pair):
    def start(comm):
        here.x = np.ones(3)
        here.work = comm.all_reduce(here.x, wait=False)

    def run_out(_):
        for timeout in (0, 0.05):
            began = time.monotonic()
            with pytest.raises(TimeoutError):
                here.work.wait(timeout)
            assert time.monotonic() - began >= timeout and not here.work.done()
        with pytest.raises(ValueError):
            here.work.wait(-1)

    pair[0].run(start)
    pair[0].run(run_out)
    pair[1].run(start)
    assert pair.run(lambda _: (here.work.wait(float("inf")), here.x.sum())) == [(None, 6)] * 2


@pytest.mark.parametrize("step", [1, 2])
def test_a_call_ends_with_nobody_waiting(pair, step):
    def poll(comm):
        x = np.ones(scaled(2_000_000))[::step]
        eventually(comm.all_reduce(x, wait=False).done)
        return (x == 2).all()

    assert all(pair.run(poll))


def test_a_message_times_out_only_while_it_is_waited_for(pair):
    def post(comm):
        comm.timeout = 0.2
        early = comm.recv(np.zeros(1), 1, tag=9, wait=False)
        time.sleep(0.6)
        assert not early.done()
        # Waiting for one message does not start the clock of another.
        comm.timeout = 1
        other = comm.recv(np.zeros(1), 1, tag=5, wait=False)
        with pytest.raises(oarlock.Timeout, match="tag 5"):
            other.wait()

    pair[0].run(post)


@pytest.mark.parametrize("step", [1, 2])
def test_many_threads_wait_for_one_call(pair, step):
    def receive(comm):
        x = np.zeros(scaled(1_000_000) * step)[::step]
        work = comm.recv(x, wait=False)
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(lambda _: (work.wait(), x[-1], x.sum()), range(8)))

    pair[0].start(receive)
    assert pair[0].is_busy_after(0.1)
    pair[1].start(lambda comm: comm.send(np.ones(scaled(1_000_000)), 0))
    assert pair.results()[0] == [(1, 1, scaled(1_000_000))] * 8


@pytest.mark.parametrize("step", [1, 2])
def test_a_dropped_work_still_writes_its_output_and_then_frees_it(pair, step):
    def drop(comm):
        here.memory = np.ones(scaled(100_000))
        x = here.memory[::step]
        here.tensor = weakref.ref(x)
        comm.all_reduce(x, wait=False)

    def finish(comm):
        comm.barrier()
        assert (here.memory[::step] == 2).all()
        # The reference goes at the next entry into oarlock, for which reading the rank will do.
        eventually(lambda: comm.rank >= 0 and here.tensor() is None)

    pair[0].run(drop)
    assert pair[0].run(lambda _: here.tensor() is not None)
    pair[1].run(drop)
    pair.run(finish)


def test_a_dropped_communicator_finishes_its_calls(pair):
    def abandon(comm):
        x = np.ones(scaled(500_000))
        comm.split(0).all_reduce(x, wait=False).wait()
        return (x == 2).all()

    assert all(pair.run(abandon))


def test_a_failed_call_raises_at_every_wait_and_spares_a_strided_output(pair):
    def fail(comm):
        x = np.ones(10)
        work = comm.recv(x[::2], 1, wait=False)
        comm.abort()
        for _ in range(2):
            with pytest.raises(oarlock.Aborted):
                work.wait()
        assert work.done() and (x == 1).all()

    pair[0].run(fail)


def test_other_threads_run_while_a_call_waits(pair):
    def help_out(comm):
        x = np.zeros(1)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: (time.sleep(0.05), comm.send(np.ones(1), 1 - comm.rank)))
            comm.recv(x)
        return x.item()

    assert pair.run(help_out) == [1, 1]


def test_an_older_strided_result_does_not_overwrite_a_newer_one(trio):
    def broadcast_twice(comm):
        x = np.full(10, comm.rank)
        comm.broadcast(x[::2], 0, wait=False)
        comm.broadcast(np.full(5, 7) if comm.rank == 1 else x[::2], 1)
        return x[0]

    assert trio.run(broadcast_twice) == [7, 0, 7]
