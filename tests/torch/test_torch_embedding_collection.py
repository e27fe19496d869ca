"""`EmbeddingBagCollection`, beside an `nn.EmbeddingBag` for each table."""

import copy
import functools
import os
import pickle
import re
import urllib.request

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, lr_scheduler
from torch.testing import assert_close
from torch_ranks import assert_equal, on_ranks, run_ranks

import oarlock.torch
from harness import embeddings
from harness.embeddings import COUNT, KEYS, RATE
from harness.servers import Servers
from oarlock import ps
from oarlock.torch import EmbeddingBagCollection

addresses, tables = embeddings.addresses, embeddings.tables
alone = on_ranks(1, backend=None)

DIMS = {"users": 3, "items": 20}
# Two features share a table, and are not next to each other.
FEATURES = {"seen": "items", "user": "users", "item": "items"}
# A feature's keys for oarlock's layer, or the same as indices for PyTorch's.
OURS, THEIRS = 0, 1
BAGS = 5


def weights_of(table):
    """Rounded, so that a bag's largest value is often in several rows."""
    return torch.randn(COUNT, DIMS[table], generator=torch.Generator().manual_seed(0)).round() / 2


def declare(tables, prefix="", *, rank=0, filled=True, optimizer=embeddings.SGD, **options):
    tables.client = tables.client or ps.connect(tables.addresses, worker=rank, timeout=30)
    made = {}
    for name, dim in DIMS.items():
        whole = f"{tables.prefix}.{prefix}.{name}"
        made[name] = tables.client.sparse_table(whole, dim, optimizer=optimizer, **options)
        if filled and rank == 0:
            made[name].assign(KEYS, weights_of(name))
    return {feature: made[table] for feature, table in FEATURES.items()}


class Reference(nn.ModuleDict):
    def __init__(self, mode="sum", **options):
        make = functools.partial(nn.EmbeddingBag.from_pretrained, freeze=False, mode=mode)
        super().__init__({f"of_{it}": make(weights_of(it), **options) for it in DIMS})

    def layer(self, feature):
        return self[f"of_{FEATURES[feature]}"]

    def forward(self, input):
        return {it: self.layer(it)(*input[it]) for it in FEATURES if it in input}


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        torch.manual_seed(0)
        self.bags, self.dense = bags, nn.Linear(sum(DIMS[it] for it in FEATURES.values()), 1)

    def forward(self, input):
        return self.dense(torch.cat(list(self.bags(input).values()), 1)).sub(1).square().mean()


def batch(seed, side=OURS, names=FEATURES):
    """Bags of 0 to 4 keys, with repeats."""
    random, features = np.random.default_rng(seed), {}
    for name in names:
        lengths = random.permutation(BAGS)
        chosen = random.integers(0, COUNT, lengths.sum())
        offsets = torch.tensor(lengths.cumsum() - lengths)
        features[name] = torch.tensor(chosen if side == THEIRS else KEYS[chosen]), offsets
    return features


def total(pooled):
    return sum((it * it.detach().cos()).sum() for it in pooled.values())


def assert_same_rows(collection, reference):
    for name in FEATURES:
        rows = torch.from_numpy(collection.layer(name).table.pull(KEYS, read_only=True))
        assert_close(rows, reference.layer(name).weight.detach(), rtol=1e-4, atol=1e-5)


def compare(features, loop, mode="sum"):
    """Runs `loop(model, optimizer, inputs)` with both kinds, where `inputs` takes a seed."""
    models = Model(EmbeddingBagCollection(features, mode)), Model(Reference(mode))
    for side, model in enumerate(models):
        loop(model, SGD(model.parameters(), RATE), functools.partial(batch, side=side))
    assert_same_rows(models[OURS].bags, models[THEIRS].bags)
    assert_close(*(it.dense.state_dict() for it in models), rtol=1e-4, atol=1e-5)
    assert not torch.equal(models[THEIRS].bags.layer("item").weight, weights_of("items"))


def plain(model, optimizer, inputs, before_step=lambda: None):
    for seed in range(3):
        optimizer.zero_grad()
        model(inputs(seed)).backward()
        before_step()
        optimizer.step()


@alone
def test_each_mode_pools_and_trains_as_pytorchs(_, tables):
    for mode in "sum", "mean", "max":
        features = declare(tables, mode)
        collection, reference = EmbeddingBagCollection(features, mode), Reference(mode)
        pooled = collection(dict(reversed(batch(0).items())))
        assert list(pooled) == list(FEATURES)
        assert_close(pooled, reference(batch(0, THEIRS)))
        assert len({it.grad_fn for it in pooled.values()}) == 1
        compare(features, plain, mode)
        assert [it.steps for it in features.values()] == [3] * 3


@alone
def test_other_forms_of_bags(_, tables):
    collection, reference = EmbeddingBagCollection(declare(tables), "mean"), Reference("mean")
    chosen = torch.tensor([[0, 1, 1], [1, 1, 0]])
    keys, none = torch.tensor(KEYS)[chosen], chosen[0, :0]
    for ours, theirs, offsets in [
        (keys, chosen, None),
        (keys.T[0], chosen.T[0], torch.tensor([0, 9, 2])[::2]),
        (keys[0].int(), chosen[0].int(), torch.tensor([0, 1]).int()),
        (keys[0].view(torch.uint64), chosen[0], torch.tensor([0])),
        (none, none, torch.tensor([0, 0])),
    ]:
        pooled = collection({"user": (ours, offsets)})
        assert_close(pooled, reference({"user": (theirs, offsets)}))
        pooled["user"].mul_(2).sum().backward()
    assert collection({"user": (none, none)})["user"].shape == (0, DIMS["users"])
    assert collection({}) == {}


@alone
def test_a_gradient_may_have_any_strides(_, tables):
    models = EmbeddingBagCollection(declare(tables)), Reference()
    values = torch.linspace(-1, 1, 200)
    for strides in (3, 1), (7, 1), (0, 1), (0, 0), (1, 5), (1, 1), (9, 2):
        for side, model in enumerate(models):
            gradient = values.as_strided((BAGS, DIMS["users"]), strides, storage_offset=2)
            model(batch(0, side))["user"].backward(gradient)
            optimizer = SGD(model.parameters(), RATE)
            optimizer.step()
            optimizer.zero_grad()
        assert_same_rows(*models)


@alone
def test_weights_count_and_get_their_gradient(_, tables):
    models, results = (EmbeddingBagCollection(declare(tables)), Reference()), []
    for side, model in enumerate(models):
        model.layer("user").requires_grad_(False)
        input, weights = batch(0, side), torch.linspace(-1, 2, 10).requires_grad_()
        input["user"] += (weights,)
        input["item"] += (weights.square(),)
        pooled = model(input)
        # This asks for no parameter's gradient, so it must leave none.
        asked = torch.autograd.grad(total(pooled), weights, retain_graph=True)
        total(pooled).backward()
        SGD(model.parameters(), RATE).step()
        results.append((pooled, asked, weights.grad))
    assert_close(*results)
    assert_same_rows(*models)


@alone
def test_it_follows_the_optimizer(_, tables):
    def scheduled(model, optimizer, inputs):
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            plain(model, optimizer, inputs)
            scheduler.step()

    def clipped(model, optimizer, inputs):
        plain(model, optimizer, inputs, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))

    def hooked(model, optimizer, inputs):
        for parameter in model.parameters():
            parameter.register_hook(lambda it: it.clamp(-0.01, 0.01))
        plain(model, optimizer, inputs)

    def scaled(model, optimizer, inputs):
        scaler = torch.amp.GradScaler("cpu")
        for seed, factor in enumerate([1, torch.inf, 1]):
            optimizer.zero_grad()
            scaler.scale(model(inputs(seed)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    def accumulated(model, optimizer, inputs):
        for seed, owner in enumerate([model, model.bags, optimizer]):
            model(inputs(seed)).backward()
            owner.zero_grad()
        (model(inputs(3)) + model(inputs(4))).backward()
        model(inputs(5)).backward()
        optimizer.step()

    def partly_frozen(model, optimizer, inputs):
        model.bags.layer("user").requires_grad_(False)
        assert [it.requires_grad for it in model.bags(inputs(0)).values()] == [True, False, True]
        plain(model, optimizer, inputs)

    def partly_asked(model, optimizer, inputs):
        model(inputs(0)).backward(inputs=list(model.bags.layer("item").parameters()))
        optimizer.step()

    def compiled(model, optimizer, inputs):
        plain(torch.compile(model, backend="eager"), optimizer, inputs)

    loops = scheduled, clipped, hooked, scaled, accumulated, partly_frozen, partly_asked, compiled
    for loop in loops:
        compare(declare(tables, loop.__name__), loop)


@alone
def test_a_feature_that_the_loss_leaves_out_moves_no_row(_, tables):
    features = declare(tables, optimizer=ps.Adam(RATE))
    collection, reference = EmbeddingBagCollection(features), Reference(sparse=True)
    optimizer = torch.optim.SparseAdam(reference.parameters(), RATE)
    for seed, used in enumerate([FEATURES, ["seen"], ["item", "user"]]):
        for side, model in enumerate([collection, reference]):
            pooled = model(batch(seed, side))
            sum(pooled[it].sum() for it in used).backward()
        collection.step()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_rows(collection, reference)
    assert (features["user"].steps, features["item"].steps) == (2, 3)


@alone
def test_only_training_makes_rows(_, tables):
    features = declare(tables, filled=False)
    EmbeddingBagCollection(features).eval()(batch(0))
    frozen = EmbeddingBagCollection(features, freeze=True)(batch(0))
    assert not any(it.requires_grad for it in frozen.values())
    collection = EmbeddingBagCollection(features)
    with torch.inference_mode():
        collection(batch(0))
    assert [len(it) for it in features.values()] == [0] * 3
    collection.layer("item").requires_grad_(False)
    collection(batch(0))
    assert len(features["item"]) == 0
    assert len(features["user"]) == len(batch(0)["user"][0].unique())


@alone
def test_a_prefetch_is_taken_once_and_lasts_one_step(_, tables):
    features = declare(tables)
    collection = EmbeddingBagCollection(features)
    old = [collection(batch(seed)) for seed in range(3)]
    for seed in range(3):
        collection.prefetch(batch(seed))
    for table in features.values():
        table.pull(KEYS)  # The prefetches have been answered.
        table.assign(KEYS, torch.zeros(COUNT, table.dim))
    assert_equal(collection(batch(1)), old[1])
    assert total(collection(batch(1))) == 0
    collection.step()
    assert_equal(collection(batch(0)), old[0])
    collection.step()
    assert total(collection(batch(2))) == 0


def test_many_tables_take_as_many_requests_as_one():
    def requests(server):
        address = re.search(r"metrics are at (\S+/metrics)", server.stderr())[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as page:
            return int(re.search(rb"^oarlock_requests_total (\d+)", page.read(), re.MULTILINE)[1])

    def count(call):
        before = [requests(it) for it in servers]
        result = call()
        return result, [requests(it) - old for it, old in zip(servers, before, strict=True)]

    def body(_):
        client, pushes = servers.connect(), []
        for size in 1, 26:
            names = [f"{size}-{it}" for it in range(size)]
            features = {it: client.sparse_table(it, 4, optimizer=ps.Sgd()) for it in names}
            collection = EmbeddingBagCollection(features)
            input = dict.fromkeys(names, (torch.arange(64), torch.arange(64)))
            pooled, pulls = count(functools.partial(collection, input))
            assert pulls == [1] * len(servers)
            total(pooled).backward()
            pushes.append(count(SGD(collection.parameters()).step)[1])
        assert pushes == [[1] * len(servers)] * 2

    with Servers(1, options=["--metrics", "127.0.0.1:0"]) as servers:
        run_ranks(1, body, backend=None)


@alone
def test_tables_may_belong_to_different_clients(_, tables):
    features = declare(tables)
    features["user"] = ps.connect(tables.addresses, timeout=30).table(features["user"].name)
    features["item"] = tables.client.table(features["item"].name)
    compare(features, plain)
    assert [it.steps for it in features.values()] == [3] * 3


@alone
def test_copies_train_the_same_tables(_, tables):
    features = declare(tables)
    model = Model(EmbeddingBagCollection(features))
    for copied in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_equal(copied(batch(0)), model(batch(0)))
        plain(copied, SGD(copied.parameters(), RATE), batch)
    if (child := os.fork()) == 0:
        try:
            plain(model, SGD(model.parameters(), RATE), batch)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert [it.steps for it in features.values()] == [9] * 3

    state = model.bags.state_dict()
    EmbeddingBagCollection(dict(sorted(features.items(), reverse=True))).load_state_dict(state)
    with pytest.raises(RuntimeError, match="it was saved with the table"):
        EmbeddingBagCollection(declare(tables, "other")).load_state_dict(state)


@alone
def test_a_local_copy_needs_no_server(_, tables):
    model = Model(EmbeddingBagCollection(declare(tables), "mean"))
    local, expected = oarlock.torch.to_local(model), model(batch(0))
    tables.client.close()
    assert_close(pickle.loads(pickle.dumps(local))(batch(0)), expected)
    assert_close(torch.export.export(local, (batch(1),)).module()(batch(0)), expected)


@alone
def test_the_output_follows_the_models_type_and_device(_, tables):
    features, expected = declare(tables), Reference()(batch(0, THEIRS))
    with torch.autocast("cpu"):
        assert_close(EmbeddingBagCollection(features)(batch(0)), expected)
    for dtype in torch.float64, torch.bfloat16:
        pooled = EmbeddingBagCollection(features).to(dtype)(batch(0))
        assert_close(pooled, {name: it.to(dtype) for name, it in expected.items()})
        total(pooled).backward()
    on_meta = EmbeddingBagCollection(features, device="meta")
    for input in batch(0), {name: [it.to("meta") for it in own] for name, own in batch(0).items()}:
        for name, it in on_meta(input).items():
            assert it.is_meta and it.shape == expected[name].shape
    assert_close(on_meta.to_empty(device="cpu")(batch(0)), expected)


@alone
def test_bad_arguments_are_explained(_, tables):
    features = declare(tables, filled=False)
    for error, words, arguments in [
        (TypeError, "must be a dict", [list(features.values())]),
        (ValueError, "at least one feature", [{}]),
        (TypeError, "must be a string", [{1: features["user"]}]),
        (TypeError, "'user' needs a sparse table", [{"user": "users"}]),
        (ValueError, "mode must be", [features, "median"]),
    ]:
        with pytest.raises(error, match=words):
            EmbeddingBagCollection(*arguments)

    collection, keys, zero = EmbeddingBagCollection(features), torch.arange(3), torch.tensor([0])
    for error, words, feature in [
        (ValueError, "'user' start at 1", (keys, zero + 1)),
        (ValueError, "'user' start at -1", (keys, zero - 1)),
        (ValueError, "'user' are empty", (keys, zero[:0])),
        (ValueError, "from 2 to 1 at index 2", (keys, torch.tensor([0, 2, 1]))),
        (ValueError, "from 0 to 4 at index 1.* 3 keys", (keys, torch.tensor([0, 4]))),
        (ValueError, "from 0 to -1", (keys, torch.tensor([0, -1]).int())),
        (TypeError, "offsets of the feature 'user' must be", (keys, zero.float())),
        (TypeError, "keys must be a tensor of 32-bit or 64-bit", (keys.float(), zero)),
        (TypeError, "keys of the feature 'user' must be", ([1], zero)),
        (TypeError, r"must be \(keys, offsets\)", keys),
        (ValueError, "a row for each bag with None", (keys, None)),
        (ValueError, "must have that of its keys", (keys, zero, torch.ones(2))),
        (TypeError, "tensor of floats", (keys, zero, keys)),
    ]:
        with pytest.raises(error, match=words):
            collection({"item": (keys, zero), "user": feature})
    with pytest.raises(ValueError, match="no feature 'usr'"):
        collection({"usr": (keys, zero)})
    with pytest.raises(TypeError, match="KeyedJaggedTensor, not a Tensor"):
        collection(keys)
    with pytest.raises(ValueError, match="need the mode 'sum'"):
        EmbeddingBagCollection(features, "max")({"user": (keys, zero, torch.ones(3))})
    assert [len(it) for it in features.values()] == [0] * 3

    with pytest.raises(NotImplementedError, match=r"autograd\.grad can't"):
        torch.autograd.grad(total(collection(batch(0))), list(collection.parameters()))
    (collection(batch(0))["user"].sum() * torch.nan + total(collection(batch(1)))).backward()
    with pytest.raises(ValueError, match="NaN or infinity"):
        collection.step()
    assert [it.steps for it in features.values()] == [0] * 3


@on_ranks(2)
def test_ddp_matches_pytorchs_layers(rank, tables):
    def loop(model, optimizer, inputs):
        parallel = DistributedDataParallel(model)
        for seed in range(3):
            optimizer.zero_grad()
            with parallel.no_sync():
                parallel(inputs([seed, rank])).backward()
            parallel(inputs([seed, rank, 1])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    for name, options in {"none": {}, "sync": {"mode": ps.Sync(2)}}.items():
        features = declare(tables, name, rank=rank, **options)
        dist.barrier()
        compare(features, loop)
        assert [it.steps for it in features.values()] == [3] * 3


@on_ranks(2)
def test_ranks_may_pass_different_features(rank, tables):
    models = EmbeddingBagCollection(declare(tables, rank=rank)), Reference()
    dist.barrier()
    for side, model in enumerate(models):
        parallel = DistributedDataParallel(model, find_unused_parameters=side == THEIRS)
        optimizer = SGD(model.parameters(), RATE)
        for seed, names in enumerate([(["user"], ["seen"]), (["item"], ["seen"]), [FEATURES] * 2]):
            optimizer.zero_grad()
            total(parallel(batch([seed, rank], side, names[rank]))).backward()
            optimizer.step()
    assert_same_rows(*models)
