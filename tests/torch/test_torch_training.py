"""Parallel training ends where one process does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import assert_equal, on_ranks, wait_until

SIZE = 3


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 50), nn.Linear(50, 1))


def train(model, share=slice(None), make_input=lambda: torch.randn(12, 8)):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(8):
        x, y = make_input(), torch.randn(12, 1)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[share]), y[share]).backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=lambda options: "-".join(options) or "default",
)
@on_ranks(SIZE)
def test_ddp_ends_with_the_weights_of_one_process(rank, options):
    # Ranks start apart, so DDP must also broadcast rank 0's weights.
    model = DistributedDataParallel(make_model(seed=rank), **options)
    weights = train(model, slice(rank, None, SIZE))
    torch.testing.assert_close(weights, train(make_model()), rtol=0, atol=1e-6)

    mine = nn.utils.parameters_to_vector(weights)
    everyones = torch.empty(SIZE, len(mine))
    dist.all_gather_single(everyones, mine)
    assert_equal(everyones, mine.expand_as(everyones))


@on_ranks(SIZE)
def test_ddp_runs_a_communication_hook(rank):
    model = DistributedDataParallel(make_model(), bucket_cap_mb=0.001)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    weights = train(model, slice(rank, None, SIZE))
    torch.testing.assert_close(weights, train(make_model()), rtol=0, atol=1e-3)


@on_ranks(SIZE, backend=None)
def test_ddp_works_in_pytorchs_debug_mode(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("oarlock")
    model = DistributedDataParallel(make_model(), process_group=dist.new_group())
    weights = train(model, slice(rank, None, SIZE))
    torch.testing.assert_close(weights, train(make_model()), rtol=0, atol=1e-6)


@on_ranks(SIZE)
def test_ddp_trains_a_sparse_embedding(rank):
    def make_input():
        return torch.randint(20, (12,))

    model = make_model()
    model.insert(0, nn.Embedding(20, 8, sparse=True))
    parallel = DistributedDataParallel(copy.deepcopy(model))
    weights = train(parallel, slice(rank, None, SIZE), make_input)
    torch.testing.assert_close(weights, train(model, make_input=make_input), rtol=0, atol=1e-6)


@on_ranks(SIZE)
def test_ddp_keeps_a_bool_buffer_in_step(rank):
    model = make_model()
    model.register_buffer("mask", torch.arange(67) % SIZE == rank)
    parallel = DistributedDataParallel(model)
    assert_equal(model.mask, torch.arange(67) % SIZE == 0)

    model.mask.copy_(torch.arange(67) > rank)
    train(parallel)
    assert_equal(model.mask, torch.arange(67) > 0)


@on_ranks(2)
def test_ddp_reduces_gradients_while_the_backward_pass_goes_on(rank):
    first, last = nn.Linear(1, 1, bias=False), nn.Linear(1, 100_000, bias=False)
    nn.init.ones_(first.weight)
    model = DistributedDataParallel(
        nn.Sequential(first, last), bucket_cap_mb=0.001, gradient_as_bucket_view=True
    )
    for _ in range(2):  # DDP settles its buckets after the first step.
        model(torch.ones(1)).sum().backward()
    model.zero_grad(set_to_none=False)
    stalls = []

    def stall(gradient):
        # The backward pass stops here, and calls nothing, until the last layer has the mean.
        wait_until(lambda: bool((last.weight.grad == 15).all()))
        stalls.append(gradient)

    first.weight.register_hook(stall)
    model(torch.tensor([10.0 * (rank + 1)])).sum().backward()
    assert len(stalls) == 1


@on_ranks(SIZE)
def test_fsdp_ends_with_the_weights_of_one_process(rank):
    model, mesh = make_model(), init_device_mesh("cpu", (SIZE,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    weights = [shard.full_tensor() for shard in train(model, slice(rank, None, SIZE))]
    torch.testing.assert_close(weights, train(make_model()), rtol=0, atol=1e-6)
