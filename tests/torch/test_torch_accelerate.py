"""Hugging Face's accelerate, in a group that the script has made."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torch_models import BATCH, assert_close, batches, loss_of, make_model, sgd, train, weights_of
from torch_ranks import on_ranks


@on_ranks(2)
def test_accelerate_ends_with_the_weights_of_one_process(rank):
    launchers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ |= {name: str(value) for name, value in launchers.items()} | {"OMP_NUM_THREADS": "1"}
    accelerator, model = Accelerator(cpu=True), make_model(seed=rank)
    data = TensorDataset(*map(torch.cat, zip(*batches(), strict=True)))
    model, optimizer, loader = accelerator.prepare(
        model, sgd(model.parameters()), DataLoader(data, BATCH // 2)
    )
    assert isinstance(model, DistributedDataParallel)
    assert dist.get_backend(model.process_group) == "oarlock"

    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, x, y))
        optimizer.step()
    assert_close(weights_of(model), train(make_model()))
    assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1]
    assert accelerator.reduce(torch.tensor(rank + 1), "sum") == 3
    accelerator.end_training()
