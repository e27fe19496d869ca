"""Ranks that keep others waiting for half a minute, on other hosts, are slow and not dead.

All the jobs here share one such wait. Each test then ends the wait of its own.
"""

import ctypes
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from harness.faults import name_of
from harness.job import Job, Rank, eventually
from harness.network import INTERFACE, Network
from harness.operations import assert_works

WARNING_S = 30
TRANSFER_BYTES = 64 << 20


def hold_up_a_barrier(job):
    """Rank 1 holds the GIL, and rank 2 is stopped."""

    def cpu_share(comm):
        began, used = time.monotonic(), time.process_time()
        if comm.rank == 1:
            ctypes.PyDLL(None).sleep(WARNING_S + 3)
        comm.barrier()
        return (time.process_time() - used) / (time.monotonic() - began)

    job[2].signal(signal.SIGSTOP)
    job.start(cpu_share)


def hold_up_a_transfer(job):
    """Rank 1 stops when the first bytes of a large message have come."""

    def receive(comm):
        x = np.zeros(TRANSFER_BYTES, np.uint8)
        work = comm.recv(x, 0, wait=False)
        eventually(lambda: x[0])
        os.kill(os.getpid(), signal.SIGSTOP)
        work.wait()
        return x.all()

    job[0].start(lambda comm: comm.send(np.ones(TRANSFER_BYTES, np.uint8), 1))
    job[1].start(receive)


@pytest.fixture(scope="module")
def waits():
    def start(size, **options):
        hosts = [network.add_host([4]) for _ in range(size)]
        job = Job(Rank(host.prefix, OARLOCK_SECRET="sesame") for host in hosts)
        everyone.extend(job)
        job.join(hosts[0].address[4], **options).run(assert_works)
        job.hosts = hosts
        return job

    network, everyone = Network(), Job()
    try:
        barrier, transfer = start(4, peer_timeout=2), start(2, peer_timeout=2)
        endless, patient = start(2, timeout=float("inf")), start(2, peer_timeout=120)
        endless[0].start(assert_works)
        network.unplug(patient.hosts[1])
        patient[0].start(assert_works)
        transfer.hosts[0].limit_rate(INTERFACE, "500mbit")
        hold_up_a_transfer(transfer)
        hold_up_a_barrier(barrier)

        time.sleep(WARNING_S - 5)
        early_logs = [rank.stderr() for rank in barrier]
        time.sleep(6)
        yield SimpleNamespace(
            barrier=barrier,
            early_logs=early_logs,
            transfer=transfer,
            endless=endless,
            patient=patient,
        )
    finally:
        everyone.discard()
        network.delete()


def test_a_warning_after_thirty_seconds_names_the_ranks_that_are_awaited(waits):
    job = waits.barrier
    assert not any(waits.early_logs)
    eventually(lambda: all(name_of(job, r) in job[0].stderr() + job[3].stderr() for r in (1, 2)))


def test_a_stopped_rank_and_one_that_holds_the_gil_are_awaited_asleep(waits):
    """mpi4py#419"""
    job = waits.barrier
    job[2].signal(signal.SIGCONT)
    shares = job.results()
    assert max(shares[0], shares[3]) < 0.01
    job.run(assert_works)


def test_a_rank_stopped_with_its_socket_buffers_full_is_awaited(waits):
    job = waits.transfer
    assert any(it.unsent_bytes for it in job.hosts[0].connections()), "no buffer is full"
    job[1].signal(signal.SIGCONT)
    assert job.results() == [None, True]
    job.run(assert_works)


def test_a_timeout_of_infinity_never_warns(waits):
    job = waits.endless
    job[1].start(assert_works)
    job.results()
    assert [rank.stderr() for rank in job] == ["", ""]


def test_a_silent_host_is_awaited_for_as_long_as_the_peer_timeout_says(waits):
    rank = waits.patient[0]
    assert rank.is_busy_after(0), rank.error()
