"""Collectives that return new tensors: with gradients, and under torch.compile."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch_ranks import assert_equal, on_ranks, values

SIZE = 2
RANKS = range(SIZE)


def inputs():
    return torch.stack([values(r, SIZE, 3) for r in RANKS])


def exchange(x, world):
    return [
        functional.all_reduce(x * 2, "sum", world) + 1,
        functional.reduce_scatter_single(x, "max", 0, world),
        functional.all_gather_single(x, 0, world),
        functional.all_to_all_single(x, None, None, world),
        functional.broadcast(x, 1, world),
        *functional.all_reduce_coalesced([x, x[0]], "avg", world),
    ]


def exchanged(xs, rank):
    """What `exchange` gives a rank, from all ranks' inputs."""
    gathered = xs.flatten(0, 1)
    share = xs.amax(0)[rank : rank + 1]
    return [xs.sum(0) * 2 + 1, share, gathered, xs[:, rank], xs[1], xs.mean(0), xs.mean(0)[0]]


@on_ranks(SIZE)
def test_functional_collectives_work_eagerly_and_in_one_compiled_graph(rank):
    compiled = torch.compile(exchange, backend="aot_eager", fullgraph=True)
    for function in (exchange, compiled):
        x = inputs()[rank]
        outputs = [*map(functional.wait_tensor, function(x, dist.group.WORLD))]
        assert_equal(outputs, exchanged(inputs(), rank))
        assert_equal(x, inputs()[rank])


# Each call on a rank's x, and what it gives rank r as a function of all ranks' xs.
DIFFERENTIABLE = [
    (differentiable.all_reduce, lambda xs, r: xs.sum(0)),
    (lambda x: differentiable.broadcast(x, 1), lambda xs, r: xs[1]),
    (lambda x: torch.stack(differentiable.all_gather(x)), lambda xs, r: xs),
    (lambda x: differentiable.scatter([*x], 1), lambda xs, r: xs[1, r]),
    (lambda x: torch.stack(differentiable.gather(x, 1)), lambda xs, r: xs * (r == 1)),
    (lambda x: differentiable.reduce(x, 1) * (dist.get_rank() == 1), lambda xs, r: xs.sum(0) * r),
    (lambda x: differentiable.reduce_scatter(torch.empty(3), [*x]), lambda xs, r: xs.sum(0)[r]),
    (lambda x: differentiable.all_to_all_single(torch.empty(SIZE, 3), x), lambda xs, r: xs[:, r]),
    (
        lambda x: torch.stack(differentiable.all_to_all([torch.empty(3) for _ in RANKS], [*x])),
        lambda xs, r: xs[:, r],
    ),
]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@on_ranks(SIZE)
def test_differentiable_collectives_give_the_gradients_of_one_process(rank):
    def loss(output, r):
        return (output * values(r + SIZE, *output.shape)).sum()

    for call, meaning in DIFFERENTIABLE:
        x, xs = inputs()[rank].requires_grad_(), inputs().requires_grad_()
        output = call(x)
        assert_equal(output, meaning(xs, rank))
        loss(output, rank).backward()
        sum(loss(meaning(xs, r), r) for r in RANKS).backward()
        assert_equal(x.grad, xs.grad[rank])
