"""Dead ranks, ranks that disagree, and what oarlock can't run."""

import os

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_layers
from paddle.distributed.utils import moe_utils
from paddle_ranks import noise, on_ranks

import oarlock.paddle

DIED = 9


def die(*_):
    os._exit(DIED)


def assert_names_rank_1(call):
    with pytest.raises(oarlock.PeerLost, match=r"rank 1 \(host .*, pid \d+\)") as failure:
        call()
    assert failure.value.ranks == [1]


def layers():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))


def input_with_hook(hook):
    x = noise(0, 2, 4)
    x.stop_gradient = False
    x.register_hook(hook)
    return x


@on_ranks(3, exit_codes=[0, DIED, 0])
def test_a_dead_rank_is_named_by_a_call_and_by_a_task(rank):
    x = paddle.ones([4])
    dist.barrier()
    if rank == 1:
        die()
    if rank == 0:
        assert_names_rank_1(lambda: dist.all_reduce(x))
    else:
        assert_names_rank_1(lambda: dist.all_reduce(x, sync_op=False).wait())


@pytest.mark.parametrize("when", ["before", "during"])
@on_ranks(2, exit_codes=[0, DIED])
def test_a_dead_rank_is_named_by_data_parallels_backward(rank, when):
    model = paddle.DataParallel(layers(), comm_buffer_size=1e-5, last_comm_buffer_size=1e-5)
    loss = model(input_with_hook(die if rank == 1 else lambda _: None)).sum()
    dist.barrier()
    if when == "before":
        if rank == 1:
            die()
        assert_names_rank_1(dist.barrier)
    assert_names_rank_1(loss.backward)
    assert_names_rank_1(model(noise(0, 2, 4)).sum().backward)


@on_ranks(2, exit_codes=[0, DIED])
def test_a_dead_rank_is_named_by_a_parallel_layers_backward(rank):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    loss = mp_layers.ColumnParallelLinear(4, 4)(input_with_hook(lambda _: None)).sum()
    dist.barrier()
    if rank == 1:
        die()
    assert_names_rank_1(loss.backward)


@on_ranks(2)
def test_a_pass_that_fails_halfway_on_one_rank_fails_on_the_other(rank):
    class Broken(paddle.autograd.PyLayer):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, gradient: gradient * (1 / rank))

    inner = layers()
    inner[1].register_forward_pre_hook(lambda _, inputs: Broken.apply(*inputs))
    model = paddle.DataParallel(inner, comm_buffer_size=1e-5, last_comm_buffer_size=1e-5)
    with pytest.raises(oarlock.Aborted if rank else OSError, match=r"rank 0|ZeroDivisionError"):
        model(noise(0, 2, 4)).sum().backward()
    dist.barrier()


@on_ranks(2)
def test_ranks_that_disagree_get_a_mismatch(rank):
    with pytest.raises(oarlock.Mismatch, match="5 float32"):
        dist.all_reduce(paddle.ones([4 + rank]))


@on_ranks(2)
def test_a_model_converted_after_wrapping_is_refused(rank):
    model = paddle.DataParallel(layers())
    model.to(dtype="float64")
    with pytest.raises(TypeError, match="convert the model before wrapping it"):
        model(noise(0, 2, 4).astype("float64")).sum().backward()


@on_ranks(2)
def test_what_communicates_from_cpp_is_refused(rank):
    x, labels, world = noise(0, 2, 4), paddle.to_tensor([0, 1]), dist.get_group()
    multi_label = mp_layers.ParallelMultiLabelCrossEntropy(world)
    for feature, call in [
        ("SyncBatchNorm", lambda: nn.SyncBatchNorm(4)(x)),
        ("margin_cross_entropy", lambda: F.margin_cross_entropy(x, labels)),
        ("class_center_sample", lambda: F.class_center_sample(labels, 4, 3)),
        ("ParallelMultiLabelCrossEntropy", lambda: multi_label(x, labels, x)),
        ("global_scatter", lambda: moe_utils.global_scatter(x, labels, labels)),
        ("global_gather", lambda: moe_utils.global_gather(x, labels, labels)),
        ("auto-parallel", lambda: dist.ProcessMesh([0, 1])),
        ("_C_ops.all_reduce_", lambda: paddle._C_ops.all_reduce_(x, 0, 0)),
    ]:
        with pytest.raises(NotImplementedError, match=f"oarlock can't run .*{feature}"):
            call()
    with pytest.raises(AttributeError, match="oarlock's process group has no 'get_stream'"):
        world.process_group.get_stream()

    _, sampled = F.class_center_sample(labels, 4, 3, group=False)
    assert len(sampled) == 3
    dist.barrier()


@on_ranks(1, joined=False)
def test_a_mesh_made_before_joining_is_refused(rank):
    dist.ProcessMesh([0])
    with pytest.raises(NotImplementedError, match="auto-parallel"):
        oarlock.paddle.init_parallel_env()
