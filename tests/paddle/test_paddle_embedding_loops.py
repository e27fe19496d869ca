"""The embedding layer in the loops that scripts already have, on one rank."""

import copy
import functools
import warnings
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)
from paddle.optimizer import SGD, Adam, AdamW, Momentum, lr
from paddle_embeddings import Model, alone, assert_as_local, batch, grad_scaler, own, sgd, train
from paddle_ranks import assert_close

import oarlock.paddle
from harness import embeddings
from harness.embeddings import DIM, KEYS, RATE, WEIGHTS, assert_holds
from oarlock import ps
from oarlock._layers.rows import PASSES_MAX
from oarlock.paddle import Embedding

addresses, tables = embeddings.addresses, embeddings.tables


def keys_of(seed):
    return batch(seed, 2, 3)[0]


@alone
def test_the_optimizers_step_trains_the_rows(_, tables):
    model = assert_as_local(tables.filled(), lambda model, keys: train(model, sgd(model), keys))
    assert model.embedding.table.steps == 3
    assert not model.embedding.stand_in.any()


@alone
def test_paddles_model_fits_the_rows(_, tables):
    def fit(network, keys_of):
        model = paddle.Model(network)
        model.prepare(sgd(network, grad_clip=nn.ClipGradByGlobalNorm(0.5)), lambda it, _: it)
        data = paddle.io.TensorDataset([paddle.concat([*map(keys_of, range(4))]), paddle.ones([8])])
        model.fit(data, batch_size=2, shuffle=False, verbose=0, accumulate_grad_batches=2)

    assert_as_local(tables.filled(), fit)


@alone
def test_every_optimizer_pushes_the_clipped_gradient_without_decay(_, tables):
    class ByHand(paddle.optimizer.Optimizer):
        @paddle.no_grad()
        def step(self):
            for parameter in self._parameter_list:
                if parameter.grad is not None:
                    parameter.subtract_(RATE * parameter.grad)

    class Derived(Adam):
        def step(self):
            super().step()

    def look_ahead(rate, **options):
        return paddle.incubate.LookAhead(Adam(rate, **options), k=2)

    names = ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSProp"]
    kinds = [SGD, Adam, AdamW, Momentum, Derived, look_ahead]
    kinds += [getattr(paddle.optimizer, it) for it in names]
    kinds += [functools.partial(it, use_multi_tensor=True) for it in (Adam, Momentum)]
    kinds += [functools.partial(it, multi_precision=True) for it in (SGD, AdamW)]
    table, (keys, chosen), clip = tables.filled(), batch(0, 2, 3), nn.ClipGradByGlobalNorm(0.1)
    for kind in kinds:
        table.assign(KEYS, WEIGHTS)
        model, reference = Model(Embedding(table)), Model(own())
        model.embedding.stand_in.set_value(paddle.ones(model.embedding.stand_in.shape))
        options = {"weight_decay": 0.5, "grad_clip": clip}
        ours, theirs = (
            kind(RATE, parameters=it.parameters(), **options) for it in (model, reference)
        )
        model(keys).backward()
        reference(chosen).backward()
        ours.step()
        theirs.step()
        # This clip works in place.
        assert_holds(table, WEIGHTS - RATE * reference.embedding.weight.grad.numpy())
        assert_close(model.dense.weight, reference.dense.weight)
        assert not [it for it in ours.state_dict() if "stand_in" in it]

    def by_hand(model, keys_of):
        train(model, ByHand(RATE, model.parameters()), keys_of)

    assert_as_local(tables.filled("by-hand"), by_hand)


@alone
def test_fleets_mixed_precision_optimizer_pushes_and_clears(_, tables):
    layer, keys = Embedding(table := tables.filled()), paddle.to_tensor(KEYS)
    model, optimizer = MixPrecisionLayer(layer), MixPrecisionOptimizer(sgd(layer))
    train(lambda it: model(it).sum(), optimizer, lambda _: keys, 3)
    assert_holds(table, WEIGHTS - 3 * RATE)


@alone
def test_a_gradient_that_a_wrapper_has_unscaled_is_not_unscaled_again(_, tables):
    layer, scaler = Embedding(table := tables.filled()), grad_scaler()
    optimizer = MixPrecisionOptimizer(sgd(layer))
    scaler.scale(layer(paddle.to_tensor(KEYS)).sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="through a wrapper"):
        layer.step(scaler)
    assert_holds(table, WEIGHTS)


@alone
def test_a_hook_on_each_parameter_clips_the_rows(_, tables):
    def loop(model, keys_of):
        handles = [it.register_hook(lambda g: g.clip(-0.01, 0.01)) for it in model.parameters()]
        train(model, sgd(model), keys_of)
        assert all(it.remove() for it in handles)
        train(model, sgd(model), keys_of)

    assert_as_local(tables.filled(), loop)


@alone
def test_an_average_of_the_weights_pushes_nothing(_, tables):
    def loop(model, keys_of):
        average = paddle.incubate.ModelAverage(0.5, model.parameters(), 1, 2)
        train(model, sgd(model), keys_of, after=average.step)
        with average.apply():
            model(keys_of(0))

    assert_as_local(tables.filled(), loop)


@alone
def test_minimize_steps_only_the_parameters_that_it_is_given(_, tables):
    def loop(model, keys_of):
        optimizer = sgd(model, grad_clip=nn.ClipGradByGlobalNorm(0.1))
        for seed, part in enumerate([model.dense, model.embedding, model]):
            (loss := model(keys_of(seed))).backward()
            optimizer.minimize(loss, parameters=part.parameters())
            optimizer.clear_grad()

    assert assert_as_local(tables.filled(), loop).embedding.table.steps == 2


@alone
def test_a_closure_with_several_evaluations_takes_one_step(_, tables):
    def closure():
        optimizer.clear_grad()
        losses.append(model(keys))
        losses[-1].backward()
        return losses[-1]

    (keys, chosen), reference = batch(0, 2, 3), Model(own())
    train(reference, sgd(reference), lambda _: chosen, 1)
    warnings.simplefilter("ignore")
    for name, kind in ("new", paddle.optimizer.LBFGS), ("old", paddle.incubate.optimizer.LBFGS):
        model, losses = Model(Embedding(table := tables.filled(name))), []
        optimizer = kind(0.5, max_iter=3, parameters=model.parameters())
        optimizer.step(closure)
        model.embedding.step()
        assert (len(losses), table.steps) == (3, 1)
        assert losses[2] < losses[1]
        assert_holds(table, reference.embedding.weight.numpy())


@alone
def test_a_discarded_batch_is_gone(_, tables):
    def loop(model, keys_of):
        optimizer = sgd(model)
        for clear in optimizer.clear_grad, model.clear_gradients, model.zero_grad:
            for flag in True, False:
                (model(keys_of(9)) * np.nan).backward()
                clear(flag)
                train(model, optimizer, keys_of, 1)

    assert_as_local(tables.filled(), loop)


@alone
def test_clipping_bounds_the_rows(_, tables):
    def loop(dtype, model, keys_of):
        model.to(dtype=dtype)
        (model(keys_of(0)) * 10_000).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        sgd(model).step()

    for dtype in "float32", "float64":
        assert_as_local(table := tables.filled(dtype), functools.partial(loop, dtype))
        assert np.linalg.norm(table.pull(KEYS) - WEIGHTS) <= RATE


@alone
def test_the_loops_with_oarlocks_own_step_push_once(_, tables):
    def loop(ending, model, keys_of):
        optimizer, scaler = sgd(model), grad_scaler()
        for seed in range(3):
            scaler.scale(model(keys_of(seed))).backward()
            is_ours = isinstance(model.embedding, Embedding)
            ending(model, optimizer, scaler) if is_ours else scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()

    def unscaled_first(model, optimizer, scaler):
        scaler.unscale_(optimizer)
        model.embedding.step(scaler)
        scaler.step(optimizer)

    step = oarlock.paddle.step
    for number, ending in enumerate(
        [
            lambda model, optimizer, scaler: step(model, optimizer, scaler=scaler),
            lambda model, optimizer, scaler: (scaler.step(optimizer), step(model)),
            lambda model, optimizer, scaler: (scaler.step(optimizer), model.embedding.step(scaler)),
            unscaled_first,
        ]
    ):
        assert_as_local(table := tables.filled(str(number)), functools.partial(loop, ending))
        assert table.steps == 3


@alone
def test_a_gradient_that_is_still_scaled_is_not_pushed(_, tables):
    model, scaler = Model(Embedding(tables.filled())), grad_scaler()
    scaler.scale(model(keys_of(0))).backward()
    scaler.step(sgd(model.dense))
    with pytest.raises(RuntimeError, match="still scaled"):
        oarlock.paddle.step(model)
    assert_holds(model.embedding.table, WEIGHTS)


@alone
def test_a_scheduler_scales_the_tables_rate(_, tables):
    def scheduled(make, model, keys_of):
        scheduler = make()
        train(model, sgd(model, scheduler), keys_of, 5, after=scheduler.step)

    def set_by_hand(model, keys_of):
        optimizer = sgd(model)
        optimizer.set_lr(RATE / 2)
        train(model, optimizer, keys_of)
        optimizer.set_lr_scheduler(lr.StepDecay(RATE / 4, 1))
        model.parameters()[0].optimize_attr["learning_rate"] = 3.0
        train(model, optimizer, keys_of)

    for number, make in enumerate(
        [
            lambda: lr.LinearWarmup(RATE, 2, 0, RATE),
            lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(RATE, 4), 2, 0, RATE),
            lambda: lr.OneCycleLR(RATE, 8),
            lambda: lr.CyclicLR(RATE, 2 * RATE, 2),
            lambda: lr.LinearLR(RATE, 3),
            lambda: lr.NoamDecay(4, 2, RATE),
        ]
    ):
        assert_as_local(tables.filled(str(number)), functools.partial(scheduled, make))
    # Its `base_lr` is 0.1 whatever its values are.
    piecewise = functools.partial(scheduled, lambda: lr.PiecewiseDecay([2], [0.04, 0.01]))
    assert_as_local(tables.filled("piecewise", optimizer=ps.Sgd(0.04)), piecewise)
    assert_as_local(tables.filled("by-hand"), set_by_hand)


@alone
def test_two_declarations_of_one_table_take_one_step(_, tables):
    layers = nn.LayerList(Embedding(tables.empty(optimizer=ps.Adagrad(1.0))) for _ in range(2))
    key = paddle.to_tensor([7])
    (layers[0](key) + layers[1](key)).sum().backward()
    sgd(layers).step()
    np.testing.assert_allclose(layers[0].table.pull([7]), -1, 1e-5)


@alone
def test_tables_of_other_names_start_with_other_rows(_, tables):
    users, items = (Embedding(tables.empty(it, init=ps.Normal())) for it in ("users", "items"))
    assert (users(paddle.to_tensor(7)) != items(paddle.to_tensor(7))).all()


@alone
def test_a_frozen_layer_makes_no_rows_and_takes_no_step(_, tables):
    model = Model(Embedding(table := tables.empty(init=ps.Normal())))
    optimizer = sgd(model)
    model.embedding.parameters()[0].stop_gradient = True
    train(model, optimizer, keys_of)
    assert (len(table), table.steps) == (0, 0)
    model.requires_grad_()
    train(model, optimizer, keys_of, 1)
    assert table.steps == 1
    train(model, optimizer, keys_of, 1, before=lambda: model.requires_grad_(False))
    assert table.steps == 1


@alone
def test_what_can_not_be_done_to_the_gradient_is_explained(_, tables):
    model = Model(Embedding(tables.filled()))
    with pytest.raises(NotImplementedError, match="can't return the gradient of the table"):
        paddle.grad(model(keys_of(0)), model.parameters(), allow_unused=True)
    model(keys_of(0)).backward()
    with pytest.raises(ValueError, match="change it in place"):
        model.embedding.stand_in.grad = paddle.ones([1, DIM])


@alone
def test_gradients_that_nothing_pushes_raise(_, tables):
    model = Model(Embedding(tables.empty()))
    dense = sgd(model.dense)
    for after in None, model.clear_gradients:
        train(model, dense, keys_of, 2, after=after)
        with pytest.raises(RuntimeError, match=r"was pushed in 3 steps.*freeze the layer"):
            train(model, dense, keys_of, 1)
    keys = keys_of(0)
    with pytest.raises(RuntimeError, match=f"{PASSES_MAX} backward passes"):
        for _ in range(PASSES_MAX + 1):
            model.embedding(keys).sum().backward()

    # Each of these is meant.
    train(model, dense, keys_of, 5, after=model.embedding.step)
    train(Model(Embedding(tables.empty(), freeze=True)), dense, keys_of, 5)


@alone
def test_a_copy_has_its_own_gradient_over_the_same_table(_, tables):
    def loop(model, keys_of):
        duplicate, optimizer = copy.deepcopy((model, sgd(model)))
        model(keys_of(9)).backward()
        assert duplicate.parameters()[0].grad is None
        train(duplicate, optimizer, keys_of)
        if not isinstance(model.embedding, Embedding):
            model.embedding = duplicate.embedding

    assert_as_local(tables.filled(), loop)


@alone
def test_a_model_that_is_gone_lets_go_of_its_table(_, tables):
    model = Model(Embedding(tables.empty()))
    optimizer, table = sgd(model), weakref.ref(model.embedding.table)
    train(model, optimizer, keys_of)
    del model
    assert table() is None


@alone
def test_a_step_makes_one_call_for_the_pushes_of_all_groups(_, tables):
    layers = nn.LayerList(Embedding(tables.empty(str(it))) for it in range(26))
    groups = [{"params": it.parameters()} for it in layers]
    optimizer = SGD(RATE, groups, grad_clip=nn.ClipGradByNorm(1))
    calls = embeddings.record_steps()
    for step in optimizer.step, lambda: oarlock.paddle.step(layers):
        sum(layer(paddle.to_tensor([1])).sum() for layer in layers).backward()
        step()
    assert calls == [26, 26]
    assert {layer.table.steps for layer in layers} == {2}
