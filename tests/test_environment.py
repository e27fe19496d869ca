"""What `init` makes of launchers' variables. tests/clusters has the launchers themselves."""

import os
from unittest import mock

import pytest

import oarlock
from harness.job import eventually

TORCHRUN = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1"
MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=1000"
PADDLE = "PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=4 PADDLE_LOCAL_SIZE=2"
# As oarlock.paddle leaves them under another launcher.
LABELS = "PADDLE_TRAINER_ID=3 PADDLE_TRAINERS_NUM=4 PADDLE_TRAINER_ENDPOINTS=a:rank0,a:rank1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4"
SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_JOB_ID=77 SLURM_STEP_ID=0"
NODES = "SLURM_STEP_NODELIST=127.0.0.[1-3]"


def failure(solo, variables, **options):
    """No other rank comes, so a good environment ends in a timeout that says what was tried."""

    def join(_):
        with mock.patch.dict(os.environ, [pair.split("=") for pair in variables.split()]):
            oarlock.init(timeout=0.01, **options)

    solo.start(join)
    return solo.error()


@pytest.mark.parametrize(
    ("variables", "rank", "address"),
    [
        (f"{TORCHRUN} {MASTER}", 1, "127.0.0.1:1122"),
        (f"{TORCHRUN} {MASTER} OARLOCK_ADDRESS=127.0.0.1:9", 1, "127.0.0.1:9"),
        (f"{TORCHRUN} {MASTER} {SRUN} {NODES}", 1, "127.0.0.1:1122"),
        (f"{PADDLE} PADDLE_MASTER=127.0.0.1:2000", 2, "127.0.0.1:2122"),
        (f"{PADDLE} PADDLE_TRAINER_ENDPOINTS=127.0.0.1:3000,b:1", 2, "127.0.0.1:3122"),
        (f"RANK=1 WORLD_SIZE=2 {MASTER} {PADDLE} PADDLE_MASTER=127.0.0.1:2000", 2, ":2122"),
        (f"{OPEN_MPI} PMIX_NAMESPACE=job {SRUN} {NODES}", 3, "localhost:2"),
        (f"{OPEN_MPI} {MASTER}", 3, "127.0.0.1:1122"),
        (f"{SRUN} {NODES} MASTER_PORT=1000", 5, "127.0.0.1:1122"),
        (f"RANK=5 WORLD_SIZE=6 {SRUN} {NODES}", 5, "127.0.0.1:2"),
        (f"WORLD_SIZE=6 {MASTER} {SRUN}", 5, "127.0.0.1:1122"),
        (f"{TORCHRUN} {MASTER} PADDLE_TRAINERS_NUM=2 PADDLE_MASTER=[::1]:1", 1, "127.0.0.1:1122"),
        (f"{LABELS} {OPEN_MPI} PMIX_NAMESPACE=job", 3, "localhost:2"),
        (f"RANK=11 WORLD_SIZE=12 {MASTER} {SRUN}", 11, "127.0.0.1:1122"),
    ],
)
def test_the_innermost_launcher_gives_the_rank_and_the_address(solo, variables, rank, address):
    error = failure(solo, variables)
    assert isinstance(error, oarlock.Timeout), repr(error)
    assert f"rank {rank} waited" in str(error) and address in str(error)


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ("RANK=1", "RANK WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK WORLD_SIZE"),
        ("RANK=2 WORLD_SIZE=2", "RANK WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE"),
        ("PADDLE_TRAINER_ID=1", "PADDLE_TRAINER_ID PADDLE_TRAINERS_NUM"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK=1", "PMI_RANK PMI_SIZE"),
        ("SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID SLURM_STEP_NUM_TASKS"),
        (TORCHRUN, "MASTER_ADDR MASTER_PORT OARLOCK_ADDRESS"),
        (f"{TORCHRUN} MASTER_ADDR=::1", "MASTER_ADDR MASTER_PORT"),
        (f"{TORCHRUN} MASTER_PORT=1", "MASTER_ADDR MASTER_PORT"),
        (f"{TORCHRUN} MASTER_ADDR=::1 MASTER_PORT=99999", "MASTER_PORT"),
        (f"{TORCHRUN} MASTER_ADDR=::1 MASTER_PORT=0", "MASTER_PORT"),
        (f"{TORCHRUN} {MASTER} LOCAL_WORLD_SIZE=3", "LOCAL_WORLD_SIZE WORLD_SIZE"),
        (f"{TORCHRUN} {MASTER} LOCAL_RANK=1", "LOCAL_RANK LOCAL_WORLD_SIZE"),
        (PADDLE, "PADDLE_MASTER OARLOCK_ADDRESS"),
        (f"{PADDLE} PADDLE_MASTER=nowhere", "PADDLE_MASTER"),
        (f"RANK=0 WORLD_SIZE=1 {OPEN_MPI}", "RANK WORLD_SIZE OMPI_COMM_WORLD_SIZE"),
        (f"WORLD_SIZE=1 {OPEN_MPI}", "WORLD_SIZE OMPI_COMM_WORLD_SIZE"),
        (f"RANK=0 WORLD_SIZE=6 {SRUN} {NODES}", "RANK SLURM_PROCID"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_FD=999", "PMI_FD OARLOCK_ADDRESS"),
        (SRUN, "SLURM_STEP_NODELIST OARLOCK_ADDRESS"),
        (f"{SRUN} SLURM_STEP_NODELIST=a[1-", "SLURM_STEP_NODELIST"),
        (f"{SRUN} {NODES} SLURM_PROCID=0 SLURMD_NODENAME=b", "SLURMD_NODENAME SLURM_STEP_NODELIST"),
    ],
)
def test_a_half_set_or_contradictory_environment_is_named(solo, variables, names):
    error = failure(solo, variables)
    assert isinstance(error, ValueError), repr(error)
    assert all(name in str(error) for name in names.split()), error


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (f"RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 {OPEN_MPI}", "although OMPI_COMM_WORLD_SIZE"),
        (f"{SRUN} {NODES} SLURM_PTY_PORT=1", "srun --pty"),
    ],
)
def test_an_environment_that_is_seldom_meant_gets_a_warning(spawn, variables, words):
    [rank] = spawn(1, **dict(pair.split("=") for pair in variables.split()))
    rank.start_joining(timeout=0.01)
    eventually(lambda: words in rank.stderr())


def test_options_settle_a_contradiction(solo):
    error = failure(solo, f"RANK=0 WORLD_SIZE=1 {OPEN_MPI} {MASTER}", rank=1, size=2)
    assert isinstance(error, oarlock.Timeout), repr(error)
