"""Fixtures for jobs that span hosts."""

import os

import pytest

from harness.job import Job
from harness.network import Network


@pytest.fixture
def network():
    assert os.geteuid() == 0, "these tests make network namespaces, which needs root"
    network = Network()
    yield network
    network.delete()


@pytest.fixture
def place(network, spawn):
    """Starts rank r on host `placement[r]`, adding hosts as needed. The ranks have not joined."""

    def place(placement, **settings):
        while len(network.hosts) <= max(placement):
            network.add_host()
        return Job(spawn(1, network.hosts[host].prefix, **settings)[0] for host in placement)

    return place
