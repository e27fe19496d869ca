"""A small model, and a way to train it that parallel runs and one process share."""

import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH = 8, 12


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 50), nn.Linear(50, 1))


def batches(steps=STEPS, make_input=lambda: torch.randn(BATCH, 8)):
    torch.manual_seed(1)
    return [(make_input(), torch.randn(BATCH, 1)) for _ in range(steps)]


def my_share(group=None):
    return slice(dist.get_rank(group), None, dist.get_world_size(group))


def loss_of(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, lr=0.05, **options)


def train(model, share=slice(None), optimizer=None, **data):
    optimizer = optimizer or sgd(model.parameters())
    for x, y in batches(**data):
        optimizer.zero_grad()
        loss_of(model, x[share], y[share]).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    """Whole, also where they are sharded."""
    weights = [parameter.detach() for parameter in model.parameters()]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in weights]


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
