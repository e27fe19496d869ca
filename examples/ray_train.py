"""Trains a classifier of scikit-learn's digits with Ray Train, over oarlock.

python examples/ray_train.py
"""

import argparse
import tempfile

import numpy as np
import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer, prepare_model
from sklearn.datasets import load_digits
from torch import nn

import oarlock

BATCH_SIZE = 60
HELD_OUT = 297


def train(config: dict[str, int]) -> None:
    # Ray Train has set up torch.distributed. oarlock's own calls need no argument either.
    comm = oarlock.init()
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    torch.manual_seed(0)
    order = torch.randperm(len(labels))
    model = prepare_model(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for _ in range(config["epochs"]):
        for batch in order[HELD_OUT:].split(BATCH_SIZE):
            share = batch[comm.rank :: comm.size]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[share]), labels[share]).backward()
            optimizer.step()

    share = order[:HELD_OUT][comm.rank :: comm.size]
    with torch.no_grad():
        right = np.array(int((model(images[share]).argmax(1) == labels[share]).sum()))
    comm.all_reduce(right)
    if comm.rank == 0:
        backend = torch.distributed.get_backend()
        print(f"{comm.size} workers over {backend}: {right / HELD_OUT:.1%} of held-out digits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        TorchTrainer(
            train,
            train_loop_config={"epochs": options.epochs},
            torch_config=TorchConfig(backend="oarlock"),
            scaling_config=ray.train.ScalingConfig(num_workers=options.workers),
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()


if __name__ == "__main__":
    main()
