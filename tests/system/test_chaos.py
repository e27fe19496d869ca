"""A short chaos run. `make chaos` is the long one."""

import subprocess
import sys

import pytest

from harness.job import environment


@pytest.mark.parametrize("options", [[], ["--network"]], ids=["ranks", "network"])
def test_random_faults_cause_no_hang_wrong_value_or_leftover(options):
    command = [sys.executable, "-m", "chaos", "--faults=25", "--jobs=5", "--seed=2", *options]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All 25 faults were survived" in done.stdout


def test_faults_of_servers_and_workers_lose_double_and_split_no_push():
    command = [sys.executable, "-m", "chaos", "--servers", "--faults=24", "--jobs=3", "--seed=2"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All 24 faults were survived" in done.stdout
