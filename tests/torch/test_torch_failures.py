"""A fault reaches the PyTorch user as an error that names the rank, never as a hang."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch_ranks import on_ranks, wait_until

import oarlock

RANK_1_IS_KILLED = [0, -signal.SIGKILL, 0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def meet(folder, size):
    """A barrier that no failure of the group can reach."""
    (folder / f"{dist.get_rank()}.here").touch()
    wait_until(lambda: len(list(folder.glob("*.here"))) == size)


@on_ranks(3, exit_codes=RANK_1_IS_KILLED)
def test_a_killed_rank_fails_works_futures_and_later_calls(rank, tmp_path):
    if rank == 1:
        meet(tmp_path, 3)
        die()
    work = dist.all_reduce(torch.ones(3), async_op=True)
    future = work.get_future()
    meet(tmp_path, 3)
    with pytest.raises(RuntimeError, match=r"PeerLost.*rank 1"):
        future.wait()
    with pytest.raises(oarlock.PeerLost, match="rank 1") as caught:
        work.wait()
    assert caught.value.ranks == [1]
    with pytest.raises(oarlock.PeerLost, match="rank 1"):
        dist.all_reduce(torch.ones(3))


@on_ranks(3, exit_codes=RANK_1_IS_KILLED)
def test_a_killed_rank_fails_the_backward_pass_of_ddp(rank, tmp_path):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    meet(tmp_path, 3)
    if rank == 1:
        die()
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()


@on_ranks(2)
def test_ranks_that_disagree_get_an_error(rank):
    with pytest.raises(oarlock.Mismatch):
        dist.all_reduce(torch.ones(1000 + rank))


@on_ranks(3)
def test_a_monitored_barrier_names_the_missing_rank(rank, tmp_path):
    dist.barrier()
    if rank != 1:
        with pytest.raises(oarlock.Timeout, match="rank 1"):
            dist.monitored_barrier(timeout=timedelta(seconds=1))
    meet(tmp_path, 3)


@on_ranks(2)
def test_an_abort_ends_the_other_ranks_wait(rank, tmp_path):
    meet(tmp_path, 2)
    if rank == 0:
        dist.group.WORLD.abort()
    else:
        with pytest.raises(oarlock.Aborted):
            dist.barrier()


@on_ranks(2)
def test_data_loader_workers_fork_with_a_call_in_flight_and_harm_nothing(rank, tmp_path):
    """horovod#2898"""

    def load(collate):
        options = {"collate_fn": collate, "multiprocessing_context": "fork"}
        return list(DataLoader(range(4), 2, num_workers=2, **options))

    x = torch.ones(1_000_000)
    if rank == 0:
        work = dist.all_reduce(x, async_op=True)
        assert load(sum) == [1, 5]
        with pytest.raises(oarlock.Error, match="fork"):
            load(lambda _: dist.barrier())
    meet(tmp_path, 2)
    if rank == 1:
        work = dist.all_reduce(x, async_op=True)
    work.wait()
    dist.all_reduce(x)
    assert (x == 4).all()
