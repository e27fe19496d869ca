"""The layers in the loops that people write for `nn.Embedding`, in one process."""

import os
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler, swa_utils
from torch.testing import assert_close
from torch_embeddings import Model, assert_alike, batch, own, train
from torch_ranks import on_ranks

import oarlock.torch
from harness import embeddings
from harness.embeddings import DIM, KEYS, RATE, WEIGHTS, assert_holds
from oarlock import ps
from oarlock._layers.rows import PASSES_MAX
from oarlock.torch import Embedding

addresses, tables = embeddings.addresses, embeddings.tables
alone = on_ranks(1, backend=None)


def compare(table, loop):
    """Runs `loop(model, optimizer, keys)` with both layers, where `keys` takes a seed."""
    models = Model(Embedding(table)), Model(own())
    for side, model in enumerate(models):
        loop(model, SGD(model.parameters(), RATE), lambda seed, side=side: batch(seed, 2, 3)[side])
    assert_alike(*models)


@alone
def test_the_optimizers_step_trains_the_rows(_, tables):
    table = tables.filled()
    compare(table, train)
    assert table.steps == 3 and (table.pull(KEYS) != WEIGHTS).any()


@alone
def test_the_tables_own_optimizer_makes_the_update(_, tables):
    model = Model(Embedding(tables.filled(optimizer=ps.Adagrad(0.3))))
    reference = Model(own())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    optimizers = [
        torch.optim.AdamW(reference.dense.parameters(), 0.01, weight_decay=0.5),
        torch.optim.Adagrad(reference.embedding.parameters(), 0.3),
    ]
    train(model, optimizer, lambda seed: batch(seed, 2, 3)[0])
    for seed in range(3):
        reference.zero_grad()
        reference(batch(seed, 2, 3)[1]).backward()
        for it in optimizers:
            it.step()
    assert_alike(model, reference)
    assert not model.embedding.stand_in.any()


@alone
def test_a_discarded_batch_is_gone(_, tables):
    def loop(model, optimizer, keys):
        for zero_grad in optimizer.zero_grad, model.zero_grad:
            for set_to_none in True, False:
                model(keys(0)).mul(torch.nan).backward()
                zero_grad(set_to_none)
                model(keys(1)).backward()
                optimizer.step()

    compare(tables.filled(), loop)


@alone
def test_zeroing_in_place_keeps_no_keys(_, tables):
    layer = Embedding(tables.empty())
    optimizer = SGD(layer.parameters())
    for key in range(5):
        optimizer.zero_grad(set_to_none=False)
        layer(torch.tensor(key)).sum().backward()
        optimizer.step()
    assert layer.stand_in.grad.tolist() == [[1] * DIM]


@alone
def test_clipping_bounds_the_rows(_, tables):
    def loop(model, optimizer, keys):
        model(keys(0)).mul(10_000).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    table = tables.filled()
    compare(table, loop)
    assert 0 < abs(table.pull(KEYS) - WEIGHTS).max() <= RATE


@alone
def test_hooks_that_clip_reach_the_rows(_, tables):
    def of_the_optimizer(model, optimizer, keys):
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01)
        )
        train(model, optimizer, keys)

    def of_each_parameter(model, optimizer, keys):
        handles = [it.register_hook(lambda g: g.clamp(-0.01, 0.01)) for it in model.parameters()]
        train(model, optimizer, keys)
        for handle in handles:
            handle.remove()
        train(model, optimizer, keys)

    for loop in of_the_optimizer, of_each_parameter:
        compare(tables.filled(loop.__name__), loop)


@alone
def test_either_of_two_layers_over_a_table_can_be_used_alone(_, tables):
    table, key = tables.empty(), torch.tensor(7)
    first, second = Embedding(table), Embedding(table)
    optimizer = SGD([*first.parameters(), *second.parameters()])
    (first(key) + second(key)).sum().mul(1000).backward()
    first.zero_grad()
    for _ in range(3):
        second(key).sum().mul(1000).backward()
        assert nn.utils.clip_grad_norm_(second.parameters(), 2) == 2000
        oarlock.torch.step(second, optimizer)
    for layer in first, second:
        (first(key) + second(key)).sum().backward()
        layer.step()
    assert (table.steps, table.pull([7])[0, 0]) == (5, pytest.approx(-7 * RATE))


@alone
def test_the_loops_with_oarlocks_own_step_push_once(_, tables):
    step = oarlock.torch.step
    endings = [
        lambda model, it, scaler: step(model, it, scaler=scaler),
        lambda model, it, scaler: (scaler.step(it), step(model)),
        lambda model, it, scaler: (scaler.step(it), model.embedding.step(scaler)),
        lambda model, it, scaler: (model.embedding.step(scaler), scaler.step(it)),
    ]

    for number, ending in enumerate(endings):

        def loop(model, optimizer, keys, ending=ending):
            scaler = torch.amp.GradScaler("cpu")
            for seed, factor in enumerate([1, torch.inf, 1]):
                optimizer.zero_grad()
                scaler.scale(model(keys(seed)) * factor).backward()
                if isinstance(model.embedding, Embedding):
                    ending(model, optimizer, scaler)
                else:
                    scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 2**15

        table = tables.filled(str(number), mode=ps.Sync(1))
        compare(table, loop)
        assert table.steps == 2


@alone
def test_a_gradient_that_is_still_scaled_is_not_pushed(_, tables):
    model, scaler = Model(Embedding(tables.filled())), torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(0, 3)[0])).backward()
    scaler.step(SGD(model.dense.parameters()))
    with pytest.raises(RuntimeError, match="still scaled"):
        oarlock.torch.step(model)
    assert_holds(model.embedding.table, WEIGHTS)


@alone
def test_a_scheduler_scales_the_tables_rate(_, tables):
    def by_hand(optimizer):
        def step():
            optimizer.param_groups[0]["lr"] /= 2

        return step

    def on_plateau(optimizer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return lambda: scheduler.step(1.0)

    schedules = [
        lambda it: lr_scheduler.LambdaLR(it, lambda step: step / 2).step,
        lambda it: lr_scheduler.OneCycleLR(it, 0.3, 10, cycle_momentum=False).step,
        on_plateau,
        by_hand,
    ]
    for number, schedule in enumerate(schedules):

        def loop(model, optimizer, keys, schedule=schedule):
            train(model, optimizer, keys, 4, after=schedule(optimizer))

        compare(tables.filled(str(number)), loop)


@alone
def test_a_rate_that_is_set_after_the_optimizer_is_made(_, tables):
    def made_with(name, rates, **options):
        def loop(model, _, keys):
            optimizer = SGD([{"params": model.parameters(), **options}])
            for rate in rates:
                optimizer.param_groups[0]["lr"] = rate
                train(model, optimizer, keys, 1)

        compare(tables.filled(name), loop)

    made_with("default", [RATE, RATE / 2])
    made_with("warm-up", [0, RATE / 3, RATE], lr=0)
    made_with("resumed", [RATE / 100], lr=RATE / 100, initial_lr=RATE)


@alone
def test_an_optimizer_that_maximizes_or_clips_in_its_step(_, tables):
    class Clipping(SGD):
        def step(self, closure=None):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            return super().step(closure)

    for name, make in [
        ("maximize", lambda it: SGD(it, RATE, maximize=True)),
        ("clip", lambda it: Clipping(it, RATE)),
    ]:
        table = tables.filled(name)
        compare(
            table, lambda model, _, keys, make=make: train(model, make(model.parameters()), keys)
        )
        assert table.steps == 3


@alone
def test_a_compiled_model_and_a_compiled_step(_, tables):
    def loop(model, optimizer, keys):
        compiled = torch.compile(model, backend="eager")
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(compiled, optimizer, keys, 2)
        with torch.no_grad():
            compiled.eval()(keys(0))

    compare(tables.filled(), loop)


@alone
def test_a_layer_in_no_optimizer_keeps_its_gradient_for_its_own_step(_, tables):
    def zeroed_first(model, optimizer, loss):
        loss.backward()
        optimizer.step()
        model.zero_grad()
        model.embedding.step()

    def clipped_while_scaled(model, optimizer, loss):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1000)
        oarlock.torch.step(model, optimizer, scaler=scaler)

    def updated_by_hand(model, _, loss):
        loss.backward()
        oarlock.torch.step(model)
        for parameter in model.parameters():
            parameter.data -= RATE * parameter.grad

    reference, (keys, chosen) = Model(own()), batch(0, 2, 3)
    train(reference, SGD(reference.parameters(), RATE), lambda _: chosen, 1)
    for step in zeroed_first, clipped_while_scaled, updated_by_hand:
        model = Model(Embedding(tables.filled(step.__name__)))
        step(model, SGD(model.dense.parameters(), RATE), model(keys))
        assert_alike(model, reference)


@alone
def test_a_gradient_does_not_pass_for_one_of_the_parameters_shape(_, tables):
    layer = Embedding(tables.empty())
    for count in range(1, 4):
        layer(torch.arange(count)).sum().backward()
        with pytest.raises(RuntimeError, match="size"):
            layer.stand_in.grad.copy_(layer.stand_in)


@alone
def test_a_forked_child_trains_its_copy_of_a_model(_, tables):
    model = Model(Embedding(tables.filled()))
    optimizer = SGD(model.parameters(), RATE)
    if (child := os.fork()) == 0:
        try:
            train(model, optimizer, lambda seed: batch(seed, 3)[0])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert model.embedding.table.steps == 3


@alone
def test_a_rate_that_the_program_has_set_holds(_, tables):
    layer = Embedding(tables.empty(optimizer=ps.Sgd(2)))
    optimizer = SGD(layer.parameters(), RATE)
    lr_scheduler.LambdaLR(optimizer, lambda _: 0.25)
    for key, rate in [(1, 0.5), (2, 2)]:
        optimizer.zero_grad()
        layer(torch.tensor(key)).sum().backward()
        optimizer.step()
        assert (layer.table.lr, layer.table.pull([key])[0, 0]) == (rate, -rate)
        layer.table.lr = 2


@alone
def test_two_declarations_of_one_table_take_one_step(_, tables):
    for name in "optimizer", "step":
        first = tables.empty(name, optimizer=ps.Adagrad(1.0))
        second = ps.connect(tables.addresses).table(first.name)
        layers = nn.ModuleList([Embedding(first), Embedding(second)])
        optimizer = SGD(layers.parameters()) if name == "optimizer" else None
        sum(layer(torch.tensor(7)).sum() for layer in layers).backward()
        optimizer.step() if optimizer else oarlock.torch.step(layers)
        assert (first.steps, first.pull([7])[0, 0]) == (1, -1)


@alone
def test_a_closure_with_several_evaluations_takes_one_step(_, tables):
    model, (keys, _) = Model(Embedding(tables.filled())), batch(0, 2, 3)
    optimizer, losses = torch.optim.LBFGS(model.parameters(), max_iter=4), []

    def closure():
        optimizer.zero_grad()
        losses.append(model(keys))
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    assert len(losses) > 1 and losses[-1] < losses[0] and model.embedding.table.steps == 1


@alone
def test_a_backward_pass_with_inputs_reaches_only_those(_, tables):
    def loop(model, optimizer, keys):
        model(keys(0)).backward(inputs=list(model.dense.parameters()))
        model(keys(1)).backward(inputs=list(model.embedding.parameters()))
        optimizer.step()

    compare(tables.filled(), loop)
    model = Model(Embedding(tables.filled()))
    with pytest.raises(NotImplementedError, match="leave the layer's parameter out"):
        torch.autograd.grad(model(batch(0, 3)[0]), list(model.parameters()))


@alone
def test_an_average_of_a_model_reads_the_same_table(_, tables):
    model, (keys, _) = Model(Embedding(tables.filled())), batch(0, 2, 3)
    average = swa_utils.AveragedModel(model).requires_grad_(False)
    optimizer = SGD(model.parameters(), RATE)
    train(model, optimizer, lambda _: keys, after=lambda: average.update_parameters(model))
    assert_close(average.module.embedding(keys), model.embedding(keys))
    assert model.embedding.table.steps == 3


@alone
def test_gradients_that_nothing_pushes_raise(_, tables):
    model, (keys, _) = Model(Embedding(tables.empty())), batch(0, 3)
    dense = SGD(model.dense.parameters())
    for after in None, model.zero_grad:
        train(model, dense, lambda _: keys, 2, after=after)
        with pytest.raises(RuntimeError, match=r"was pushed in 3 steps.*freeze the layer"):
            train(model, dense, lambda _: keys, 1)

    with pytest.raises(RuntimeError, match=f"{PASSES_MAX} backward passes"):
        for _ in range(PASSES_MAX + 1):
            model.embedding(keys).sum().backward()
    assert not model.embedding.stand_in.grad.any()

    # Each of these is meant.
    train(model, dense, lambda _: keys, 5, after=model.embedding.step)
    train(Model(Embedding(tables.empty(), freeze=True)), dense, lambda _: keys, 5)
    model = Model(Embedding(tables.empty()))
    seldom = SGD(model.embedding.parameters())
    train(model, dense, lambda _: keys, 5)
    seldom.step()
    assert model.embedding.table.steps == 6


@alone
def test_a_model_that_is_gone_lets_go_of_its_table(_, tables):
    model = Model(Embedding(tables.empty()))
    optimizer, table = SGD(model.parameters()), weakref.ref(model.embedding.table)
    train(model, optimizer, lambda seed: batch(seed, 3)[0])
    del model
    assert table() is None


@alone
def test_a_step_makes_one_call_for_all_its_pushes(_, tables):
    layers = nn.ModuleList(Embedding(tables.empty(str(it))) for it in range(26))
    calls = embeddings.record_steps()
    for step in SGD(layers.parameters()).step, lambda: oarlock.torch.step(layers):
        sum(layer(torch.tensor(1)).sum() for layer in layers).backward()
        step()
    assert calls == [26, 26]
    assert {layer.table.steps for layer in layers} == {2}
