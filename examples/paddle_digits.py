"""Trains a classifier of scikit-learn's digits with Paddle's DataParallel, over oarlock.

oarlock run -n 2 -- python examples/paddle_digits.py
"""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from sklearn.datasets import load_digits

import oarlock.paddle

BATCH_PER_RANK = 32
TEST_IMAGES = 360


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

    oarlock.paddle.init_parallel_env()  # The only line that differs from a script for Gloo.
    rank, size = dist.get_rank(), dist.get_world_size()

    pixels, digits = load_digits(return_X_y=True)
    images, labels = paddle.to_tensor(pixels / 16, "float32"), paddle.to_tensor(digits)
    random = np.random.default_rng(0)  # Every rank draws the same batches, and takes its share.
    test, train = np.split(random.permutation(len(digits)), [TEST_IMAGES])

    paddle.seed(0)
    layers = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    model = paddle.DataParallel(layers)
    optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
    for _ in range(steps):
        share = random.choice(train, (size, BATCH_PER_RANK))[rank]
        nn.functional.cross_entropy(model(images[share]), labels[share]).backward()
        optimizer.step()
        optimizer.clear_grad()

    share = test[rank::size]
    with paddle.no_grad():
        correct = (model(images[share]).argmax(1) == labels[share]).sum()
    dist.all_reduce(correct)
    if rank == 0:
        accuracy = correct.item() / TEST_IMAGES
        print(f"{size} ranks on {dist.get_backend()}, {steps} steps: accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
