"""Trains a DLRM of 26 sparse features: their tables on parameter servers, and the rest under DDP.

oarlock run -n 2 --servers 2 -- python examples/dlrm.py
python examples/dlrm.py --alone

The clicks are synthetic, in the shape of Criteo's log: 13 counts and 26 categories for each.
"""

import argparse
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import oarlock.torch
from oarlock import ps

COUNTS, DIM, BATCH, HELD_OUT = 13, 32, 1024, 8192
# How many categories each feature has. A table needs no such size, but PyTorch's own layer does.
SIZES = [4, 10, 30, 100, 300, 1000, 3000, 10_000, 10_000, 30_000, 30_000, 100_000, 100_000] * 2
FEATURES = {f"C{index + 1}": size for index, size in enumerate(SIZES)}
DENSE_RATE, ROW_RATE, ROW_EPS, INITIAL_STD = 0.002, 0.03, 1e-6, 0.05

# Each feature's keys, and where each sample's bag starts among them.
Bags = dict[str, tuple[Tensor, Tensor]]


class Clicks(NamedTuple):
    counts: Tensor
    bags: Bags
    clicked: Tensor


def clicks(seed: int, samples: int = BATCH, rank: int = 0, size: int = 1) -> Clicks:
    """A rank's share of a batch. Each category and each count moves the odds of a click."""
    random = torch.Generator().manual_seed(seed)
    counts = torch.randn(samples, COUNTS, generator=random).exp().log1p()
    # Zipf's law: the n-th category is n times as rare as the first.
    keys = (torch.tensor(SIZES) ** torch.rand(samples, len(SIZES), generator=random)).long()
    effects = torch.sin(keys * 12.9898 + torch.arange(len(SIZES)))
    odds = 0.6 * effects.sum(1) + counts[:, 0] - counts[:, 1] - 1.5
    clicked = torch.bernoulli(odds.sigmoid(), generator=random)
    counts, keys, clicked = (it[rank::size] for it in (counts, keys, clicked))
    offsets = torch.arange(len(keys))
    bags = {name: (own, offsets) for name, own in zip(FEATURES, keys.T.contiguous(), strict=True)}
    return Clicks(counts, bags, clicked)


class Dlrm(nn.Module):
    """The counts become one more row, and the dot products of all pairs of rows give the odds."""

    def __init__(self, embeddings: nn.Module) -> None:
        super().__init__()
        self.embeddings, rows = embeddings, len(FEATURES) + 1
        first, second = torch.triu_indices(rows, rows, offset=1)
        self.register_buffer("pairs", first * rows + second, persistent=False)
        torch.manual_seed(0)
        self.bottom = nn.Sequential(*layers(COUNTS, 128, 64, DIM))
        self.top = nn.Sequential(*layers(DIM + len(first), 256, 128), nn.Linear(128, 1))

    def forward(self, counts: Tensor, bags: Bags) -> Tensor:
        dense = self.bottom(counts)
        rows = torch.stack([dense, *self.embeddings(bags).values()], 1)
        products = (rows @ rows.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def layers(*widths: int) -> list[nn.Module]:
    return [it for pair in pairwise(widths) for it in (nn.Linear(*pair), nn.ReLU())]


def declare_tables(client: ps.Client, prefix: str = "dlrm") -> dict[str, ps.SparseTable]:
    options = {"optimizer": ps.Adagrad(ROW_RATE, eps=ROW_EPS), "init": ps.Normal(std=INITIAL_STD)}
    return {name: client.sparse_table(f"{prefix}-{name}", DIM, **options) for name in FEATURES}


class OwnEmbeddings(nn.ModuleDict):
    """PyTorch's layers, in the place of the collection."""

    def __init__(self) -> None:
        super().__init__()
        torch.sparse.check_sparse_tensor_invariants.disable()  # The default, which otherwise warns.
        torch.manual_seed(1)
        for name, size in FEATURES.items():
            rows = torch.randn(size + 1, DIM) * INITIAL_STD
            self[name] = nn.EmbeddingBag.from_pretrained(rows, False, mode="sum", sparse=True)

    def forward(self, bags: Bags) -> dict[str, Tensor]:
        return {name: layer(*bags[name]) for name, layer in self.items()}


def own_optimizers(model: Dlrm) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], DENSE_RATE),
        torch.optim.Adagrad(model.embeddings.parameters(), ROW_RATE, eps=ROW_EPS),
    ]


def train_a_step(model: nn.Module, optimizers: list[torch.optim.Optimizer], batch: Clicks) -> float:
    for optimizer in optimizers:
        optimizer.zero_grad()
    odds = model(batch.counts, batch.bags)
    loss = nn.functional.binary_cross_entropy_with_logits(odds, batch.clicked)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


@torch.no_grad()
def report(who: str, model: Dlrm) -> None:
    """The area under the ROC curve: how often a click outranks a sample without one."""
    counts, bags, clicked = clicks(seed=0, samples=HELD_OUT)
    clicked = clicked[model(counts, bags).argsort()]
    area = ((1 - clicked).cumsum(0) * clicked).sum() / (clicked.sum() * (1 - clicked).sum())
    print(f"{who}: AUC {area:.4f} on {HELD_OUT:,} held-out samples. Guessing gives 0.5")


def train_on_servers(steps: int) -> None:
    dist.init_process_group("oarlock")
    rank, size = dist.get_rank(), dist.get_world_size()
    with ps.connect() as client:
        model = Dlrm(oarlock.torch.EmbeddingBagCollection(declare_tables(client)))
        parallel = DistributedDataParallel(model)
        # Adam for the dense part. The rows take their tables' Adagrad in the same step.
        optimizer = torch.optim.Adam(model.parameters(), DENSE_RATE)
        for step in range(steps):
            train_a_step(parallel, [optimizer], clicks(1 + step, rank=rank, size=size))
        if rank == 0:
            report(f"{size} trainers, {len(client.transports)} servers", model)
    dist.destroy_process_group()


def train_alone(steps: int) -> None:
    """The same model and batches, with PyTorch's own embeddings."""
    model = Dlrm(OwnEmbeddings())
    optimizers = own_optimizers(model)
    for step in range(steps):
        train_a_step(model, optimizers, clicks(1 + step))
    report("one process", model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--alone", action="store_true", help="one process, and no servers")
    arguments = parser.parse_args()
    (train_alone if arguments.alone else train_on_servers)(arguments.steps)


if __name__ == "__main__":
    main()
