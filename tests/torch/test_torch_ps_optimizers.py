"""The parameter server's optimizers against torch.optim, and PyTorch's tensors as arguments."""

import pytest
import torch
from torch_ranks import on_ranks

from harness.servers import Servers
from oarlock import ps

ROWS, DIM, STEPS = 30, 19, 12
ADAGRAD = {"lr": 0.3, "lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}
ADAM = {"lr": 0.1, "betas": (0.7, 0.9), "eps": 0.05}
DENSE = [
    (ps.Sgd, torch.optim.SGD, {}),
    (ps.Sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
    (ps.Sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    (ps.Adagrad, torch.optim.Adagrad, {}),
    (ps.Adagrad, torch.optim.Adagrad, ADAGRAD | {"weight_decay": 0.1}),
    (ps.Adam, torch.optim.Adam, {}),
    (ps.Adam, torch.optim.Adam, ADAM | {"weight_decay": 0.1}),
]
# PyTorch has no weight decay for sparse gradients, and its momentum moves rows that have none.
SPARSE = [
    (ps.Sgd, torch.optim.SGD, {}),
    (ps.Adagrad, torch.optim.Adagrad, {}),
    (ps.Adagrad, torch.optim.Adagrad, ADAGRAD),
    (ps.Adam, torch.optim.SparseAdam, {}),
    (ps.Adam, torch.optim.SparseAdam, ADAM),
]


@pytest.fixture(scope="module")
def addresses():
    with Servers(2) as servers:
        yield servers.addresses


def steps(optimizer, table):
    """Counts the steps, and makes the table's rate follow a schedule of PyTorch's."""
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)
    for step in range(STEPS):
        optimizer.zero_grad()
        yield step
        schedule.step()
        table.lr = schedule.get_last_lr()[0]


def assert_close(pulled, expected, case):
    torch.testing.assert_close(
        torch.from_numpy(pulled), expected, rtol=1e-5, atol=1e-6, msg=lambda it: f"{case}: {it}"
    )


@on_ranks(1, backend=None)
def test_dense_tables_follow_pytorch(rank, addresses):
    torch.manual_seed(0)
    client = ps.connect(addresses)
    for index, (ours, theirs, options) in enumerate(DENSE):
        weight = torch.randn(ROWS, DIM, requires_grad=True)
        table = client.dense_table(f"dense{index}", weight, optimizer=ours(**options))
        optimizer = theirs([weight], **options)
        for _ in steps(optimizer, table):
            weight.grad = torch.randn(ROWS, DIM)
            table.push(weight.grad)
            optimizer.step()
            assert_close(table.pull(), weight.detach(), table.optimizer)


@on_ranks(1, backend=None)
def test_sparse_tables_follow_pytorch(rank, addresses):
    torch.manual_seed(0)
    client = ps.connect(addresses)
    for index, (ours, theirs, options) in enumerate(SPARSE):
        layer = torch.nn.Embedding(ROWS, DIM, sparse=True)
        table = client.sparse_table(f"sparse{index}", DIM, optimizer=ours(**options))
        table.assign(torch.arange(ROWS), layer.weight)
        optimizer = theirs(layer.parameters(), **options)
        for step in steps(optimizer, table):
            keys = torch.randint(ROWS, (1,) if step % 3 == 1 else (4, 5))
            grads = torch.randn(*keys.shape, DIM)
            table.push(keys, grads)
            layer(keys).backward(grads)
            optimizer.step()
            assert_close(table.pull(torch.arange(ROWS)), layer.weight.detach(), table.optimizer)


@on_ranks(1, backend=None)
def test_tensors_of_other_types_and_layouts_are_converted(rank, addresses):
    table = ps.connect(addresses).sparse_table("tensors", 2)
    keys, rows = (
        torch.tensor([5, 0, -3, 0], dtype=torch.int32)[::2],
        torch.tensor([[1.5, 2], [3, 4]]),
    )
    for given in [rows.bfloat16(), (2 * rows).half().T, rows.double(), torch._neg_view(rows)]:
        table.assign(keys, given)
        assert table.pull([5, 2**64 - 3]).tolist() == given.tolist()
    with pytest.raises(TypeError, match=r"keys must be integers.*torch.float32"):
        table.pull(keys.float())
    with pytest.raises(TypeError, match="rows is no dense tensor"):
        table.assign(keys, rows.to_sparse())
