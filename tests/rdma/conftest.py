"""What the RDMA tests need of the machine."""

import subprocess

import pytest


@pytest.fixture(scope="session")
def verbs_headers():
    if subprocess.run(["dpkg", "--status", "libibverbs-dev"], capture_output=True).returncode:
        subprocess.run(["apt-get", "update"], check=True)
        subprocess.run(["apt-get", "install", "-y", "libibverbs-dev"], check=True)
