"""oarlock's `EmbeddingBagCollection` on TorchRec's input, beside TorchRec's own."""

import pytest
import torch
import torchrec
from torch.testing import assert_close
from torchrec import KeyedJaggedTensor

import oarlock.torch
from harness import embeddings
from harness.embeddings import COUNT, DIM, RATE, WEIGHTS
from harness.forked import as_test, run_forked

addresses, tables = embeddings.addresses, embeddings.tables

FEATURES = {"users": ["user"], "films": ["item", "seen"]}
# In another order, and with a feature that the collections lack.
NAMES = ["seen", "other", "user", "item"]


def run_alone(size, body):
    run_forked(size, lambda rank, _: (torch.set_num_threads(1), body(rank)))


def collections(tables, prefix, mode="sum", is_weighted=False):
    pooling, features = torchrec.PoolingType[mode.upper()], {}
    configs = [
        torchrec.EmbeddingBagConfig(COUNT, DIM, name=name, feature_names=names, pooling=pooling)
        for name, names in FEATURES.items()
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted)
    for name, names in FEATURES.items():
        table = tables.empty(f"{prefix}-{name}")
        table.assign(range(COUNT), WEIGHTS)
        theirs.embedding_bags[name].weight.data.copy_(torch.tensor(WEIGHTS))
        features |= dict.fromkeys(names, table)
    return oarlock.torch.EmbeddingBagCollection(features, mode), theirs


def jagged(kind):
    torch.manual_seed(0)
    bags, options = [5] * len(NAMES), {}
    if kind == "variable":
        bags = [2, 5, 3, 4]
        options["stride_per_key_per_rank"] = [[it] for it in bags]
        options["inverse_indices"] = NAMES, torch.stack([torch.arange(5) % it for it in bags])
    lengths = torch.randint(4, (sum(bags),), dtype=torch.int32)
    keys = torch.randint(COUNT, (int(lengths.sum()),))
    if kind == "weighted":
        options["weights"] = torch.rand(len(keys), requires_grad=True)
    return KeyedJaggedTensor(NAMES, keys, lengths=lengths, **options)


@as_test(run_alone, 1)
def test_a_keyed_jagged_tensor_trains_as_in_torchrec(_, tables):
    for kind in "sum", "mean", "weighted", "variable":
        mode = "mean" if kind == "mean" else "sum"
        ours, theirs = collections(tables, kind, mode, kind == "weighted")
        results = []
        assert_close(oarlock.torch.to_local(ours)(jagged(kind)), theirs(jagged(kind)).to_dict())
        ours.prefetch(jagged(kind))
        for model in ours, theirs:
            pooled = model(input := jagged(kind))
            pooled = pooled if model is ours else pooled.to_dict()
            torch.cat(list(pooled.values()), 1).cumsum(1).square().mean().backward()
            torch.optim.SGD(model.parameters(), RATE).step()
            results.append([pooled, input.weights().grad] if kind == "weighted" else [pooled])
        assert_close(*results)
        for name, (feature, *_) in FEATURES.items():
            rows = torch.from_numpy(ours.layer(feature).table.pull(range(COUNT)))
            assert_close(rows, theirs.embedding_bags[name].weight.data)


@as_test(run_alone, 1)
def test_a_keyed_jagged_tensor_may_lack_features_but_must_be_whole(_, tables):
    ours, input = collections(tables, "errors")[0], jagged("sum")
    assert_close(ours(input.permute([1, 3])), {"item": ours(input)["item"]})
    with pytest.raises(ValueError, match=r"has the features \['other'\], and none of"):
        ours(input.permute([1]))
    for words, offsets in [
        ("at most its 3 values", [0, 1, 2, 3, 4]),
        ("at most its 3 values", [0, 1, 3, 3, 2]),
        ("'item' go from 0 to -1", [0, 1, 2, 1, 3]),
        ("needs 5 offsets, not 6", [0, 1, 2, 3, 3, 3]),
    ]:
        with pytest.raises(ValueError, match=words):
            ours(
                KeyedJaggedTensor(["user", "item"], torch.arange(3), offsets=torch.tensor(offsets))
            )
