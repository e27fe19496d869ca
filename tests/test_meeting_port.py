"""A job holds its meeting port: against other jobs, but not against its own processes."""

import time

import pytest

import oarlock
from harness import here
from harness.faults import within
from harness.operations import assert_works, exchange


def test_a_second_job_on_a_running_job_s_port_fails_and_names_it(launch, port, address):
    """pytorch#73320"""
    job = launch(6)
    first, second = job.only(0, 1, 2).join(address=address, transport="tcp"), job.only(3, 4, 5)
    with within(4):
        with within(0):
            for index, rank in enumerate(second):
                rank.start_joining(rank=index, size=3, address=address, transport="tcp")
            errors = [second[0].error()]
        errors += second.without(0).errors()
    for error in errors:
        assert isinstance(error, oarlock.Error) and str(port) in str(error), repr(error)
    first.run(exchange)
    first.run(assert_works)


def test_another_job_can_have_the_port_once_the_first_has_closed(launch, address):
    job = launch(4)
    job.only(0, 1).join(address=address).run(lambda comm: comm.close())
    job.only(2, 3).join(address=address).run(assert_works)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("close", [True, False], ids=["closed", "open"])
def test_a_job_s_own_processes_can_meet_there_again(launch, address, close, late):
    def again(first):
        time.sleep(0.3 * (first.rank == late))
        if close:
            first.close()
        here.comm = oarlock.init(rank=first.rank, size=3, address=address, timeout=20)
        assert_works(here.comm)
        if not close:
            assert_works(first)

    job = launch(3, address=address)
    job.run(again)
    job.run(again)
