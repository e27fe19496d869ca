"""The recommender example, on the real ratings and real servers."""

import functools

import pytest
from torch_ranks import run_ranks

from harness import movielens


@pytest.fixture
def example(tmp_path, monkeypatch):
    unjoined = functools.partial(run_ranks, backend=None)
    return movielens.Example("movielens", unjoined, tmp_path, monkeypatch)


def test_the_error_is_that_of_one_process_though_a_server_is_killed(example):
    movielens.check_error_with_a_server_killed(example)


def test_a_killed_job_resumes_to_the_bits_of_an_unbroken_one(example):
    movielens.check_that_a_killed_job_resumes(example)
