"""The layers in the plain loop, on several ranks."""

import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_embeddings import Model, assert_alike, batch, own, train
from torch_ranks import assert_equal, on_ranks, run_ranks

import oarlock.torch
from harness import embeddings
from harness.embeddings import DIM, RATE, WEIGHTS, assert_holds
from oarlock import ps
from oarlock.torch import Embedding

addresses, tables = embeddings.addresses, embeddings.tables


def compare(rank, table, loop, kind=Model):
    """Runs `loop(model, keys)` with both layers, where `keys` takes a seed."""
    dist.barrier()
    models = kind(Embedding(table)), kind(own())
    for side, model in enumerate(models):
        loop(model, lambda seed, side=side: batch([seed, rank], 2, 3)[side])
    assert_alike(*models)


def train_clipped(parallel, model, keys, steps=3):
    optimizer = SGD(model.parameters(), RATE)
    for seed in range(steps):
        optimizer.zero_grad()
        parallel(keys(seed)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@on_ranks(2)
def test_a_table_with_no_mode_takes_the_jobs_steps(rank, tables):
    table = tables.filled(rank=rank, optimizer=ps.Adam(RATE))
    model, reference = DistributedDataParallel(Model(Embedding(table))), Model(own(sparse=True))
    train(model, SGD(model.parameters(), RATE), lambda seed: batch(seed, 2, 3)[0][rank], 10)
    rows = torch.optim.SparseAdam(reference.embedding.parameters(), RATE)
    dense = SGD(reference.dense.parameters(), RATE)
    train(
        reference,
        dense,
        lambda seed: batch(seed, 2, 3)[1],
        10,
        after=lambda: (rows.step(), rows.zero_grad()),
    )
    assert table.steps == 10
    assert_alike(model.module, reference)


@pytest.mark.parametrize("backend", ["oarlock", "gloo"])
def test_join_matches_pytorchs_layer(tables, backend):
    def body(rank):
        for by_all in True, False:

            def loop(model, keys, by_all=by_all):
                parallel = DistributedDataParallel(model)
                with parallel.join(divide_by_initial_world_size=by_all):
                    train_clipped(parallel, model, keys, steps=[1, 4, 3][rank])

            table = tables.filled(str(by_all), rank=rank)
            compare(rank, table, loop)
            assert table.steps == 4

    run_ranks(3, body, backend=backend)


@on_ranks(2)
def test_a_trainer_of_a_sync_table_may_close_its_client_and_join(rank, tables):
    layer = Embedding(tables.empty(rank=rank, mode=ps.Sync(2)))
    parallel, optimizer = DistributedDataParallel(layer), SGD(layer.parameters())
    with parallel.join():
        for key in range(1 + rank):
            parallel(torch.tensor(key)).sum().backward()
            oarlock.torch.step(layer, optimizer)
        if rank == 0:
            tables.client.close()
    if rank == 1:
        assert layer.table.pull([0, 1])[:, 0] == pytest.approx([-RATE, -RATE / 2])


@on_ranks(2)
def test_nan_on_one_rank_raises_on_all(rank, tables):
    model = Model(Embedding(tables.filled(rank=rank)))
    parallel, optimizer = DistributedDataParallel(model), SGD(model.parameters(), RATE)
    before = model.dense.weight.clone()
    for step in optimizer.step, lambda: oarlock.torch.step(model, optimizer):
        optimizer.zero_grad()
        parallel(batch(rank, 3)[0]).mul([1, torch.nan][rank]).backward()
        with pytest.raises(ValueError, match="hold NaN"):
            step()
    assert_equal(model.dense.weight, before)
    assert_holds(model.embedding.table, WEIGHTS)


@on_ranks(2)
def test_a_push_that_fails_on_one_rank_raises_on_all(rank, tables):
    model = Model(Embedding(tables.filled(rank=rank, mode=ps.Async())))
    parallel, optimizer = DistributedDataParallel(model), SGD(model.parameters(), RATE)
    before = model.dense.weight.clone()
    parallel(batch(rank, 3)[0]).backward()
    if rank == 0:
        tables.client.close()
    with pytest.raises(oarlock.Aborted, match=["closed", "rank 0 .* could not push"][rank]):
        optimizer.step()
    assert_equal(model.dense.weight, before)


@on_ranks(2)
def test_a_step_that_failed_on_one_rank_is_repeated_with_each_share_once(rank, tables):
    keys, start_steps = torch.arange(6), oarlock._layers.step.start_steps

    def refuse(_):
        raise oarlock.Error("the server is full")

    for by_program in False, True:
        table = tables.empty(f"repeated-{by_program}", rank=rank, mode=ps.Async())
        layer = Embedding(table)
        parallel, optimizer = DistributedDataParallel(layer), SGD(layer.parameters(), RATE)
        step = layer.step if by_program else optimizer.step
        parallel(keys).sum().backward()
        oarlock._layers.step.start_steps = refuse if rank == 0 else start_steps
        with pytest.raises(oarlock.Error):
            step()
        oarlock._layers.step.start_steps = start_steps
        step()
        assert torch.allclose(torch.from_numpy(table.pull(keys)), torch.tensor(-RATE))


@on_ranks(2)
def test_ddps_options_and_other_wrappings(rank, tables):
    class Hidden(Model):
        def forward(self, keys):
            return types.SimpleNamespace(loss=super().forward(keys))

    class Checkpointed(Model):
        def forward(self, keys):
            one = torch.ones((), requires_grad=True)
            rows = checkpoint(lambda it: it * self.embedding(keys), one, use_reentrant=True)
            return self.dense(rows).square().mean()

    class Sometimes(Model):
        def forward(self, keys):
            return super().forward(keys) if rank else self.dense(torch.ones(DIM)).sum()

    class View(Model):
        def forward(self, keys):
            return super().forward(keys).unsqueeze(0).squeeze(0)

    def changed_in_place(model, keys):
        parallel = DistributedDataParallel(model)
        train_clipped(lambda it: parallel(it).add_(3), model, keys)

    def as_lightning_by_hand(model, keys):
        parallel = DistributedDataParallel(model)

        def forward(it):
            with parallel.no_sync():
                loss = parallel(it)
            parallel.reducer.prepare_for_backward([])
            return loss

        train_clipped(forward, model, keys)

    def wrapped(**options):
        def loop(model, keys):
            parallel = DistributedDataParallel(model, **options)
            train_clipped(lambda it: getattr(out := parallel(it), "loss", out), model, keys)

        return loop

    for number, (kind, loop) in enumerate(
        [
            (Model, wrapped(static_graph=True)),
            (Model, wrapped(gradient_as_bucket_view=True)),
            (Hidden, wrapped()),
            (View, changed_in_place),
            (Model, as_lightning_by_hand),
            (Checkpointed, wrapped()),
            (Sometimes, wrapped(find_unused_parameters=True)),
        ]
    ):
        compare(rank, tables.filled(str(number), rank=rank), loop, kind)


@on_ranks(2)
def test_a_layer_beside_ddp_in_one_optimizer_is_averaged_too(rank, tables):
    def loop(model, keys):
        if isinstance(model.embedding, nn.Embedding):
            return train_clipped(DistributedDataParallel(model), model, keys)
        dense = DistributedDataParallel(model.dense)

        def forward(it):
            return dense(model.embedding(it) * model.embedding(it.flip(-1))).square().mean()

        train_clipped(forward, model, keys)

    compare(rank, tables.filled(rank=rank), loop)


@on_ranks(2)
def test_a_table_of_each_ranks_own_is_not_averaged(rank, tables):
    class Both(nn.ModuleList):
        def forward(self, keys):
            return sum(layer(keys).sum() for layer in self)

    its_own = Embedding(tables.empty("az"[rank], rank=rank), trainers=1)
    shared = Embedding(tables.empty("m"))
    model = Both([its_own, shared] if rank else [shared, its_own])
    parallel, optimizer = DistributedDataParallel(model), SGD(model.parameters())
    parallel(torch.tensor(rank)).backward()
    optimizer.step()
    assert len(its_own.table) == 1 and its_own.table.pull([rank])[0, 0] == pytest.approx(-RATE)
    assert shared.table.steps == 1
    assert shared.table.pull([0, 1])[:, 0] == pytest.approx([-RATE / 2] * 2)


@on_ranks(2)
def test_a_mode_that_one_rank_sets_holds_for_all(rank, tables):
    class Sometimes(Model):
        def forward(self, keys):
            return self.dense(torch.ones(DIM)).sum() if rank else self.embedding(keys).sum()

    for mode in ps.Async(), ps.Sync(2):
        table = tables.empty(type(mode).__name__, rank=rank)
        model = Sometimes(Embedding(table))
        parallel = DistributedDataParallel(model, find_unused_parameters=True)
        if rank == 0:
            table.mode = mode
        train(parallel, SGD(model.parameters()), lambda _: torch.arange(4), 1)
        assert table.pull(range(4))[:, 0] == pytest.approx([-RATE / 2] * 4)


@on_ranks(2, backend="gloo")
def test_a_hook_that_makes_several_collectives_is_not_mixed_up_with_the_rows(rank, tables):
    model = Model(Embedding(tables.filled(rank=rank)))
    parallel = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(parallel, SGD(model.parameters(), 0.01), lambda seed: batch([seed, rank], 3)[0], 30)
    assert model.embedding.table.steps == 30


@on_ranks(2)
def test_an_optimizer_around_another_pushes_once(rank, tables):
    def loop(model, keys):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), SGD, lr=RATE)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        train(DistributedDataParallel(model), optimizer, keys, after=scheduler.step)

    table = tables.filled(rank=rank, mode=ps.Sync(2))
    compare(rank, table, loop)
    assert table.steps == 3


@on_ranks(2)
def test_gradients_that_are_averaged_by_hand(rank, tables):
    def loop(model, keys):
        optimizer = SGD(model.parameters(), RATE)
        for seed in range(3):
            optimizer.zero_grad()
            model(keys(seed)).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad.data, op=dist.ReduceOp.SUM)
                parameter.grad.data /= 2
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    compare(rank, tables.filled(rank=rank), loop)

    layer = Embedding(tables.empty(rank=rank))
    optimizer = SGD(layer.parameters())
    layer(torch.tensor(rank)).sum().backward()
    with pytest.raises(oarlock.Mismatch):
        dist.all_reduce(
            torch.cat([it.grad.flatten() for it in optimizer.param_groups[0]["params"]])
        )


@on_ranks(2, backend=None)
def test_a_scaler_that_skips_alone_keeps_no_one_waiting(rank, tables):
    layer = Embedding(tables.empty(rank=rank, mode=ps.Sync(2)))
    optimizer, scaler = SGD(layer.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(layer(torch.tensor(1)).sum() * [1, torch.inf][rank]).backward()
    scaler.step(optimizer)
    assert_close(layer.table.pull([1])[0, 0].item(), -RATE / 2)
    tables.client.close()
