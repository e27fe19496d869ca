"""Every survivor raises the same error, soon, and it says who is at fault and what all had done."""

import re
import signal
import time

import numpy as np
import pytest

import oarlock
from harness.faults import DEATH_S, MISMATCH_S, assert_blame, name_of, within
from harness.operations import assert_works, keep_reducing


def last_calls(error):
    _, heading, calls = str(error).partition("\nLast calls:\n")
    assert heading, error
    return calls


@pytest.mark.parametrize(("transport", "victim"), [("shm", 0), ("tcp", 0), ("tcp", 2)])
def test_a_death_is_the_cause_on_every_rank_whatever_its_call(spawn, transport, victim):
    job = spawn(4).join(transport=transport)
    job.run(lambda comm: comm.all_reduce(np.ones(1000, np.float32)))
    survivors = job.without(victim)
    survivors[0].start(lambda comm: comm.barrier())
    survivors[1].start(lambda comm: comm.recv(np.zeros(1), victim, wait=False).wait())
    assert survivors[0].is_busy_after(0.2)
    with within(DEATH_S):
        job[victim].kill()
        errors = survivors.only(0, 1).errors()

    errors += survivors.fail(assert_works)
    assert_blame(errors, oarlock.PeerLost, job, [victim])
    assert re.search(r"#\d+ all_reduce\(1000 float32 values, op sum\)", last_calls(errors[0]))


def test_a_survivor_that_exits_on_the_error_is_not_blamed(spawn, transport):
    job = spawn(3).join(transport=transport)
    job.run(assert_works)
    job[2].kill()
    errors = job.only(0).fail(keep_reducing)
    job[0].exit()
    assert_blame(errors + job.only(1).fail(keep_reducing), oarlock.PeerLost, job, [2])


def test_a_timeout_comes_at_the_deadline_and_gives_the_last_call_of_the_absent(launch, transport):
    def wait_a_second(comm):
        comm.timeout = 1
        comm.barrier()

    job = launch(4, transport=transport)
    job.run(lambda comm: comm.all_reduce(np.ones(77, np.int16), "max"))
    began = time.monotonic()
    with within(1.5):
        errors = job.only(0, 2).fail(wait_a_second)
    assert time.monotonic() - began >= 1
    cause = assert_blame(errors, oarlock.Timeout, job, [1, 3])
    assert "all_reduce(77 int16 values, op max)" in cause
    assert "barrier" in last_calls(errors[0])


def test_a_timeout_follows_a_chain_of_waits_to_the_frozen_rank(trio):
    trio.run(assert_works)
    trio[0].run(lambda comm: setattr(comm, "timeout", 0.5))
    trio[2].signal(signal.SIGSTOP)
    errors = trio.only(1, 0).fail(lambda comm: comm.recv(np.zeros(1), comm.rank + 1))
    trio[2].signal(signal.SIGCONT)
    assert_blame(errors, oarlock.Timeout, trio, [2])


@pytest.mark.parametrize(("odd", "count"), [(0, 1001), (2, 1001), (3, 3_000_000)])
def test_a_mismatch_names_only_the_odd_rank(launch, transport, odd, count):
    """nccl#1417, pytorch#150248"""
    job = launch(4, transport=transport)
    job.run(assert_works)
    job.without(odd).start(lambda comm: comm.all_reduce(np.ones(1000, np.float32)))
    assert job[1].is_busy_after(0.3)
    with within(MISMATCH_S):
        job[odd].start(lambda comm: comm.all_reduce(np.ones(count, np.float32)))
        errors = job.errors()
    cause = assert_blame(errors, oarlock.Mismatch, job, [odd])
    assert all(f"all_reduce({n} float32 values, op sum)" in cause for n in (1000, count)), cause


def test_an_abort_is_the_cause_on_its_own_rank_too(trio):
    trio.run(assert_works)
    trio.without(1).start(keep_reducing)
    trio[1].run(lambda comm: comm.abort())
    trio[1].start(keep_reducing)
    assert_blame(trio.errors(), oarlock.Aborted, trio, [1])


def test_an_error_lists_only_the_last_few_calls(pair):
    def call_often(comm):
        for count in range(100, 200):
            comm.all_reduce(np.ones(count))
        comm.all_reduce(np.ones(500 + comm.rank))

    error, _ = pair.fail(call_often)
    assert any(name_of(pair, rank) in str(error) for rank in (0, 1)), error
    counts = {int(count) for count in re.findall(r"all_reduce\((\d+) ", last_calls(error))}
    assert {199, 500, 501} <= counts and min(counts) > 150, error


@pytest.mark.parametrize("seconds", [-1, 0, float("nan")])
def test_a_peer_timeout_that_is_not_positive_is_refused(solo, seconds):
    solo.start_joining(peer_timeout=seconds)
    assert isinstance(solo.error(), ValueError)


@pytest.mark.parametrize("text", ["0", "soon"])
def test_a_bad_peer_timeout_in_the_environment_is_named(spawn, text):
    [error] = spawn(1, OARLOCK_PEER_TIMEOUT=text).fail(lambda _: repr(oarlock.init()))
    assert isinstance(error, ValueError), repr(error)
    assert "OARLOCK_PEER_TIMEOUT" in str(error) and "seconds" in str(error)
