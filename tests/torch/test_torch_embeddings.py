"""The embedding layers, against PyTorch's own layers and optimizers in one process."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_embeddings import Model, batch, own
from torch_ranks import on_ranks

import oarlock.torch
from harness import embeddings
from harness.embeddings import COUNT, DIM, KEYS, RATE, WEIGHTS, assert_holds, record_pulls
from oarlock import ps
from oarlock.torch import Embedding, EmbeddingBag

addresses, tables = embeddings.addresses, embeddings.tables
alone = on_ranks(1, backend=None)


def after_sgd(reference):
    return (reference.weight - RATE * reference.weight.grad).detach()


@alone
def test_training_with_accumulation_matches_pytorchs_optimizers(_, tables):
    for name, on_server, kind in [
        ("sgd", ps.Sgd(lr=RATE), torch.optim.SGD),
        ("adagrad", ps.Adagrad(lr=RATE), torch.optim.Adagrad),
        ("adam", ps.Adam(lr=RATE), torch.optim.SparseAdam),
    ]:
        model = Model(Embedding(tables.filled(name, optimizer=on_server)))
        reference = Model(own(sparse=True))
        optimizer = kind(reference.embedding.parameters(), RATE)
        for step in range(4):
            for part in range(2):
                keys, chosen = batch(2 * step + part, 2, 3)
                model(keys).backward()
                reference(chosen).backward()
            model.embedding.step()
            optimizer.step()
            optimizer.zero_grad()
        assert_holds(model.embedding.table, reference.embedding.weight.detach())
        assert model.embedding.table.steps == 4


@alone
def test_bags_match_pytorchs(_, tables):
    table = tables.filled()
    (keys, chosen), starts = batch(0, 24), [0, 0, 1, 9, 24]
    keys[0], chosen[0] = KEYS[0], 0  # So the second bag holds only padding.
    forms = ["matrix", "offsets", "last offset", "weights", "no keys"]
    for mode, form, padded in itertools.product(["sum", "mean", "max"], forms, [False, True]):
        if form == "weights" and mode != "sum":
            continue
        table.assign(KEYS, WEIGHTS)
        options = {"mode": mode, "include_last_offset": form == "last offset"}
        layer = EmbeddingBag(table, padding_idx=-1 if padded else None, **options)
        reference = own(nn.EmbeddingBag, padding_idx=0 if padded else None, **options)
        results = []
        for bag, input in [(layer, keys), (reference, chosen)]:
            weights = torch.linspace(-1, 2, 24, requires_grad=True)
            output = bag(
                *{
                    "matrix": [input.view(6, 4)],
                    "weights": [input, torch.tensor(starts), weights],
                    "no keys": [input[:0], torch.tensor([0, 0])],
                }.get(form, [input, torch.tensor(starts)])
            )
            output.square().sum().backward()
            results.append((output, weights.grad))
        assert_close(*results, msg=f"{mode}, {form}, {padded=}")
        layer.step()
        assert_holds(table, after_sgd(reference))


@alone
def test_padding_is_zero_and_gets_no_row(_, tables):
    table = tables.empty(init=ps.Uniform(1, 2))
    for padding_idx, key in [(-1, -1), (2**64 - 1, -1), (2**63, -(2**63)), (0, 0)]:
        layer = Embedding(table, padding_idx=padding_idx)
        output = layer(torch.tensor([[key, 5], [5, key]]))
        assert output.ne(0).all(2).tolist() == output.ne(0).any(2).tolist() == [[0, 1], [1, 0]]
        (output.sum() + layer(torch.tensor(key)).sum()).backward()
        layer.step()
        assert len(table) == 1


@alone
def test_only_training_makes_rows(_, tables):
    table, keys = tables.empty(init=ps.Normal()), torch.tensor([3, 4, 3])
    layer = Embedding(table)
    for no_gradients in [torch.no_grad, torch.inference_mode]:
        with no_gradients():
            layer.prefetch(keys)
            initial = layer(keys)
    for frozen in [Embedding(table, freeze=True), Embedding(table).requires_grad_(False)]:
        assert not frozen(keys).requires_grad
        frozen.step()
    assert layer.eval()(keys).requires_grad
    assert (len(table), table.steps) == (0, 0)
    assert_close(layer.train()(keys), initial)
    assert len(table) == 2

    constant = Embedding(tables.filled("constant", optimizer=None))
    assert not constant(keys).requires_grad
    constant.step()


@alone
def test_every_backward_pass_counts_once_and_nothing_else_does(_, tables):
    def twice(model, keys):
        loss = model(keys)
        loss.backward(retain_graph=True)
        loss.backward()

    def checkpointed(reentrant):
        def run(model, keys):
            one = torch.ones((), requires_grad=True)
            checkpoint(lambda it: it * model(keys), one, use_reentrant=reentrant).backward()

        return run

    def penalised(model, keys):
        loss = model(keys)
        [slope] = torch.autograd.grad(loss, model.dense.weight, create_graph=True)
        (loss + slope.square().sum()).backward()

    def after_dropping(model, keys):
        model(keys[:2]).backward()
        model.embedding.zero_grad()
        model(keys[1:])
        model(keys).backward()

    def compiled(model, keys):
        torch.compile(model.embedding, backend="eager")(keys).square().sum().backward()

    table, (keys, chosen) = tables.filled(), batch(0, 8)
    for run in [twice, *map(checkpointed, [True, False]), penalised, after_dropping, compiled]:
        table.assign(KEYS, WEIGHTS)
        model, reference = Model(Embedding(table)), Model(own())
        run(model, keys)
        run(reference, chosen)
        model.embedding.step()
        model.embedding.step()
        assert_holds(table, after_sgd(reference.embedding))


@alone
def test_layers_that_share_a_table_take_one_step(_, tables):
    table, (keys, chosen) = tables.filled(), batch(0, 2, 3)
    layers, reference = nn.ModuleList([Embedding(table), EmbeddingBag(table)]), own()
    sum(layer(keys).square().sum() for layer in layers).backward()
    (reference(chosen).square().sum() + reference(chosen).mean(1).square().sum()).backward()
    assert oarlock.torch.step(layers)
    assert table.steps == 1
    assert_holds(table, after_sgd(reference))


@alone
def test_each_key_is_pulled_once_and_a_prefetch_lasts_one_step(_, tables):
    layer = Embedding(tables.empty())
    pulls = record_pulls(layer.table)
    first, second = torch.tensor([7, 7, 8]), torch.tensor([7, 9, 10])
    layer.prefetch(first)
    layer.prefetch(second)
    layer(first.clone()).sum().backward()
    layer.step()
    assert layer(second)[0, 0] == 0
    assert pulls == [2, 3]
    assert_close(layer(second)[0, 0], torch.tensor(-2 * RATE))

    layer.prefetch(first)
    first[2] = 7
    assert layer(first).ne(0).all() and pulls[3:] == [2, 1]
    layer.step()
    layer.step()
    layer(torch.tensor([7, 7, 8]))
    assert pulls[5:] == [2]


@alone
def test_the_output_follows_the_models_type_and_device(_, tables):
    table, (keys, chosen) = tables.filled(), batch(0, 2, 3)
    for kind, own_kind in [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)]:
        with torch.autocast("cpu"):
            assert_close(kind(table)(keys), own(own_kind)(chosen))
        for dtype in [torch.float64, torch.bfloat16]:
            model = nn.Sequential(kind(table)).to(dtype)
            assert_close(model(keys), own(own_kind).double()(chosen).to(dtype))
            assert not [*model.buffers()]
    assert Embedding(table).to("meta")(keys).is_meta
    assert Embedding(table)(keys[:0]).shape == (0, 3, DIM)
    for same in [keys[0].view(torch.uint64), keys.T[:, 0]]:
        assert_close(Embedding(table)(same), own()(chosen[0]))
    assert_close(Embedding(table)(torch.tensor([-1, 0]).int()), torch.tensor(WEIGHTS[:2]))

    layer = Embedding(tables.empty("sums")).bfloat16()
    layer(torch.full([1001], 5)).sum().backward()  # No bfloat16 is 1001.
    layer.step()
    assert_close(layer.table.pull([5])[0, 0].item(), -1001 * RATE, rtol=1e-6, atol=0)


@alone
def test_without_a_group_the_launcher_or_the_caller_counts_the_trainers(_, tables):
    table = tables.empty()
    os.environ["WORLD_SIZE"] = "4"
    for key, layer in [(4, Embedding(table)), (5, Embedding(table, trainers=5))]:
        layer(torch.tensor(key)).sum().backward()
        layer.step()
        assert table.pull([key])[0, 0] == pytest.approx(-RATE / key)


@alone
def test_bad_arguments_are_explained(_, tables):
    table = tables.empty()
    layer, scaler = Embedding(table), torch.amp.GradScaler("cpu")
    model = Model(layer)
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(model(torch.tensor([1]))).backward()
    scaler.step(optimizer)
    for error, words, call in [
        (TypeError, "needs a sparse table", lambda: Embedding(COUNT)),
        (ValueError, "must fit 64 bits", lambda: Embedding(table, padding_idx=2**64)),
        (ValueError, "at least 1", lambda: Embedding(table, trainers=0)),
        (ValueError, "not 'min'", lambda: EmbeddingBag(table, mode="min")),
        (TypeError, "not torch.float32", lambda: layer(torch.ones(2))),
        (TypeError, "not a list", lambda: layer([1])),
        (TypeError, "the model first", lambda: oarlock.torch.step(optimizer)),
        (ValueError, "none of oarlock's", lambda: oarlock.torch.step(model.dense)),
        (TypeError, "by name", lambda: oarlock.torch.step(model, optimizer, scaler)),
        (RuntimeError, "in place of", lambda: oarlock.torch.step(model, optimizer, scaler=scaler)),
    ]:
        with pytest.raises(error, match=words):
            call()

    layers = nn.Sequential(Embedding(tables.empty("sound")), layer)
    layer(torch.tensor(1)).mul(torch.nan).sum().backward()
    with pytest.raises(ValueError, match=f"{table.name}' hold NaN"):
        oarlock.torch.step(layers)
    oarlock.torch.step(layers)
    assert [it.table.steps for it in layers] == [0, 1]


@on_ranks(2)
def test_ddp_matches_one_process_in_every_mode(rank, tables):
    for name, mode in [("sync", ps.Sync(2)), ("async", ps.Async()), ("stale", ps.Stale(2, 1))]:
        table = tables.filled(name, rank=rank, mode=mode)
        model, reference = DistributedDataParallel(Model(Embedding(table))), Model(own())
        optimizer, own_optimizer = (
            torch.optim.SGD(it.parameters(), RATE) for it in (model, reference)
        )
        for step in range(3):
            dist.barrier()  # Outside Sync, a pull could miss the other's push.
            keys, chosen = batch(step, 2, 2, 3)
            with model.no_sync():
                model(keys[0, rank]).backward()
            model(keys[1, rank]).backward()
            (reference(chosen[0]) + reference(chosen[1])).backward()
            assert oarlock.torch.step(model, optimizer)
            own_optimizer.step()
            model.zero_grad()
            reference.zero_grad()
        dist.barrier()
        assert_holds(table, reference.embedding.weight.detach())
        assert_close(model.module.dense.weight, reference.dense.weight)


@on_ranks(2)
def test_a_trainer_with_no_gradients_still_counts(rank, tables):
    layer = Embedding(tables.empty(rank=rank, mode=ps.Sync(2)))
    if rank == 0:
        layer(torch.tensor(1)).sum().backward()
    layer.step()
    assert layer.table.pull([1])[0, 0] == pytest.approx(-RATE / 2)
    dist.barrier()


def overflow_in(module):
    """Makes the gradient of a module's output infinite, until the result is removed."""

    def poison(_module, _input, output):
        output.register_hook(lambda gradient: gradient * torch.inf)

    return module.register_forward_hook(poison)


@on_ranks(2)
def test_an_overflow_anywhere_skips_the_step_everywhere(rank, tables):
    table = tables.filled(rank=rank, mode=ps.Sync(2), optimizer=ps.Adam(lr=RATE))
    model, reference = DistributedDataParallel(Model(Embedding(table))), Model(own(sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    own_optimizers = [
        torch.optim.SGD(reference.dense.parameters(), RATE),
        torch.optim.SparseAdam(reference.embedding.parameters(), RATE),
    ]
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    scales = []
    for step, fault in enumerate([None, "rows", "dense", None, None, None]):
        keys, chosen = batch(step, 2, 3)
        hook = overflow_in(model.module.embedding) if (fault, rank) == ("rows", 1) else None
        scaler.scale(model(keys[rank])).backward()
        if hook:
            hook.remove()
        if fault == "dense":
            model.module.dense.bias.grad.fill_(torch.inf)
        if step % 2:
            scaler.unscale_(optimizer)  # As before clipping.
        assert oarlock.torch.step(model, optimizer, scaler=scaler) == (fault is None)
        scaler.update()
        scales.append(scaler.get_scale())
        model.zero_grad()
        if fault is None:
            reference(chosen).backward()
            for own_optimizer in own_optimizers:
                own_optimizer.step()
            reference.zero_grad()
    assert (scales, table.steps) == ([1024, 512, 256, 256, 512, 512], 4)
    assert_holds(table, reference.embedding.weight.detach())
    assert_close(model.module.dense.weight, reference.dense.weight)
    dist.barrier()


@on_ranks(2, backend=None)
def test_without_a_group_an_overflow_keeps_no_one_waiting(rank, tables):
    layer = Embedding(tables.empty(rank=rank, mode=ps.Sync(2)))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(layer(torch.tensor(1)).sum() * [1, torch.inf][rank]).backward()
    assert oarlock.torch.step(layer, scaler=scaler) == (rank == 0)
    scaler.update()
    assert scaler.get_scale() == [1024, 512][rank]
    assert layer.table.pull([1])[0, 0] == pytest.approx(-RATE / 2)
    tables.client.close()


@alone
def test_a_layers_own_step_takes_the_scaler(_, tables):
    layer = Embedding(tables.empty())
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for factor in [torch.inf, 1]:
        scaler.scale(layer(torch.tensor(1)).sum() * factor).backward()
        assert layer.step(scaler) == (factor == 1)
        scaler.update()
    assert (scaler.get_scale(), layer.table.steps) == (512, 1)
    assert layer.table.pull([1])[0, 0] == pytest.approx(-RATE)
    with pytest.raises(TypeError, match="GradScaler, not a float"):
        layer.step(512.0)


@alone
def test_the_scaler_works_under_another_default_type(_, tables):
    torch.set_default_dtype(torch.float64)
    layer, scaler = Embedding(tables.empty()), torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(layer(torch.tensor(1)).sum() * torch.inf).backward()
    assert not layer.step(scaler)
    scaler.update()
    assert scaler.get_scale() == 512


@pytest.fixture
def impatient_and_late(tables):
    """One `Sync` table, as each of its two workers has it."""
    late = tables.empty(rank=1, mode=ps.Sync(2))
    with tables.client, ps.connect(tables.addresses, worker=0, timeout=2) as client:
        yield client.table(late.name), late


def test_a_fused_step_that_timed_out_is_repeated_at_the_same_scale(impatient_and_late):
    own, other = impatient_and_late
    layer, dense = Embedding(own), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([dense, *layer.parameters()], RATE, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(layer(torch.tensor([1])).sum() + dense).backward()
    with pytest.raises(oarlock.Timeout, match="worker 1"):
        scaler.step(optimizer)
    late = other.push([], [], wait=False)
    scaler.step(optimizer)
    late.wait()
    assert [dense.item(), other.pull([1])[0, 0]] == pytest.approx([-RATE, -RATE / 2])


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_step_that_timed_out_keeps_its_gradient_for_a_repeat(impatient_and_late, is_repeated):
    own, other = impatient_and_late
    layer = Embedding(own)
    layer(torch.tensor([1])).sum().backward()
    with pytest.raises(oarlock.Timeout, match="worker 1"):
        layer.step()
    if not is_repeated:
        layer(torch.tensor([2])).sum().backward()
    late = other.push([], [], wait=False)
    layer.step()
    late.wait()
    assert (other.pull([1, 2])[:, 0] != 0).tolist() == [is_repeated, not is_repeated]
