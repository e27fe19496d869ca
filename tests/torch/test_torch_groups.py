"""Making, mixing and destroying process groups."""

import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks

import oarlock


def members(group=None):
    """The global ranks that answer a collective, in the group's order."""
    out = torch.empty(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_single(out, torch.tensor([dist.get_rank()]), group)
    return out.tolist()


def communicator(group):
    return group._get_backend(torch.device("cpu")).comm


@on_ranks(4)
def test_overlapping_groups_hold_only_their_members(rank):
    lists = [[0, 2], [1, 2, 3], [3], [0, 2]]
    for ranks, group in [(ranks, dist.new_group(ranks)) for ranks in lists]:
        if rank in ranks:
            assert dist.get_backend(group) == "oarlock"
            assert members(group) == ranks
            x = torch.tensor(rank)
            dist.broadcast(x, ranks[-1], group)
            assert x == ranks[-1]


@on_ranks(2)
def test_groups_of_the_same_ranks_keep_their_own_order(rank):
    groups, xs = [dist.new_group(), dist.new_group()], [torch.tensor(1), torch.tensor(10)]
    for work in [dist.all_reduce(xs[i], group=groups[i], async_op=True) for i in (rank, 1 - rank)]:
        work.wait()
    assert xs == [2, 20]


@on_ranks(3)
def test_members_alone_can_make_a_group(rank):
    if rank > 0:
        assert members(dist.new_group([1, 2], use_local_synchronization=True)) == [1, 2]


@on_ranks(4)
def test_split_group_keeps_the_order_given(rank):
    group = dist.split_group(split_ranks=[[3, 0], [1]])
    if rank == 2:
        assert group == dist.GroupMember.NON_GROUP_MEMBER
    else:
        assert members(group) == ([1] if rank == 1 else [3, 0])


@on_ranks(3, backend="gloo")
def test_a_group_can_use_oarlock_in_a_gloo_job(rank):
    group = dist.new_group([0, 2], backend="oarlock")
    if rank != 1:
        assert communicator(group).size == 2
        assert members(group) == [0, 2]
    dist.barrier()


@on_ranks(2, backend="cpu:oarlock")
def test_the_backend_can_be_named_by_device(rank):
    assert communicator(dist.group.WORLD).size == 2
    assert members() == [0, 1]


@on_ranks(2)
def test_pg_options_are_the_keywords_of_init(rank):
    assert communicator(dist.group.WORLD)._transport == "shm"
    group = dist.new_group(pg_options={"transport": "tcp"})
    assert communicator(group)._transport == "tcp"
    assert members(group) == [0, 1]
    with pytest.raises(TypeError, match="pg_options as a dict"):
        dist.new_group(pg_options="tcp")


@on_ranks(2)
def test_a_job_can_start_again_on_the_same_store(rank):
    for _ in range(3):
        dist.destroy_process_group()
        dist.init_process_group("oarlock")
        assert members() == [0, 1]


@on_ranks(2, backend=None)
def test_a_timeout_in_code_wins_over_the_environment(rank):
    os.environ["OARLOCK_TIMEOUT"] = "77"
    dist.init_process_group("oarlock")
    assert communicator(dist.group.WORLD).timeout == 77
    group = dist.new_group(timeout=timedelta(seconds=55))
    assert communicator(group).timeout == 55
    dist.set_timeout(timedelta(seconds=33), group)
    dist.barrier(group, timeout=timedelta(seconds=20))
    assert communicator(group).timeout == 33


@on_ranks(2)
def test_destroyed_groups_leave_nothing_behind(rank):
    def use_a_group():
        group = dist.new_group()
        dist.all_reduce(torch.ones(3), group=group, async_op=True).get_future().wait()
        comm = communicator(group)
        dist.destroy_process_group(group)
        with pytest.raises(oarlock.Aborted):
            comm.barrier()
        dist.barrier()
        return threading.active_count(), len(os.listdir("/dev/fd"))

    threads, descriptors = use_a_group()
    for _ in range(20):
        threads_now, descriptors_now = use_a_group()
    assert threads_now == threads
    assert descriptors_now <= descriptors
