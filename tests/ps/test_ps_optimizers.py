"""The servers' optimizers against their formulas. tests/torch compares them with PyTorch's."""

import collections

import numpy as np
import pytest
from ps_clients import ones

from oarlock import ps

# Longer than any SIMD register, and a multiple of none.
DIM = 19


def sgd(it, lr, step, w, g, state):
    g = g + it.weight_decay * w
    velocity = state["velocity"] = it.momentum * state.get("velocity", 0) + g
    return w - lr * (g + it.momentum * velocity if it.nesterov else velocity)


def adagrad(it, lr, step, w, g, state):
    g = g + it.weight_decay * w
    state["sum"] = state.get("sum", it.initial_accumulator_value) + g * g
    return w - lr / (1 + (step - 1) * it.lr_decay) * g / (np.sqrt(state["sum"]) + it.eps)


def rowwise_adagrad(it, lr, step, w, g, state):
    state["sum"] = state.get("sum", it.initial_accumulator_value) + np.mean(g * g)
    return w - lr * g / (np.sqrt(state["sum"]) + it.eps)


def adam(it, lr, step, w, g, state, is_dense=False):
    (first, second), g = it.betas, g + it.weight_decay * w
    m = state["m"] = first * state.get("m", 0) + (1 - first) * g
    v = state["v"] = second * state.get("v", 0) + (1 - second) * g * g
    correction = np.sqrt(1 - second**step)
    eps = it.eps * correction if is_dense else it.eps
    return w - lr * correction / (1 - first**step) * m / (np.sqrt(v) + eps)


def ftrl(it, lr, step, w, g, state):
    before = state.get("n", 0)
    n = state["n"] = before + g * g
    z = state["z"] = state.get("z", 0) + g - (np.sqrt(n) - np.sqrt(before)) / lr * w
    return -np.sign(z) * np.maximum(abs(z) - it.l1, 0) / ((it.beta + np.sqrt(n)) / lr + it.l2)


FORMULAS = {
    ps.Sgd: sgd,
    ps.Adagrad: adagrad,
    ps.RowwiseAdagrad: rowwise_adagrad,
    ps.Adam: adam,
    ps.Ftrl: ftrl,
}
FOR_BOTH = [
    ps.Sgd(),
    ps.Sgd(0.1, momentum=0.9, weight_decay=0.05),
    ps.Sgd(0.1, momentum=0.8, nesterov=True),
    ps.Adagrad(),
    ps.Adagrad(0.3, lr_decay=0.2, weight_decay=0.1, initial_accumulator_value=0.5, eps=0.1),
    ps.Adam(),
    ps.Adam(0.1, betas=(0.7, 0.9), eps=0.05, weight_decay=0.1),
    ps.Ftrl(),
    ps.Ftrl(0.5, beta=0.3, l1=0.8, l2=0.4),
]
FOR_SPARSE = [ps.RowwiseAdagrad(), ps.RowwiseAdagrad(0.2, initial_accumulator_value=2, eps=0.1)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("optimizer", FOR_BOTH + FOR_SPARSE, ids=repr)
def test_a_sparse_push_updates_its_own_rows_once(client, name, optimizer):
    random, formula, lr = np.random.default_rng(1), FORMULAS[type(optimizer)], optimizer.lr
    table = client.sparse_table(name, DIM, optimizer=optimizer, init=ps.Normal())
    expected = table.pull(np.arange(20), read_only=True).astype(float)
    states = collections.defaultdict(dict)
    for step in range(1, 13):
        if step == 7:
            table.lr = lr = lr / 4
        # A push of one key reaches one server's rows, but is a step on both.
        keys = random.integers(0, 20, 1 if step % 3 == 0 else 15)
        grads = random.standard_normal((len(keys), DIM), np.float32)
        table.push(keys, grads)
        for key in set(keys.tolist()):
            total = grads[keys == key].sum(axis=0, dtype=float)
            expected[key] = formula(optimizer, lr, step, expected[key], total, states[key])
        assert_close(table.pull(np.arange(20), read_only=True), expected)


@pytest.mark.parametrize("optimizer", FOR_BOTH, ids=repr)
def test_a_dense_push_updates_every_value(client, name, optimizer):
    random, formula, lr = np.random.default_rng(2), FORMULAS[type(optimizer)], optimizer.lr
    expected, state = random.standard_normal((101, DIM), np.float32).astype(float), {}
    table = client.dense_table(name, expected, optimizer=optimizer)
    options = {"is_dense": True} if formula is adam else {}
    for step in range(1, 9):
        if step == 5:
            table.lr = lr = lr / 4
        grad = random.standard_normal(expected.shape, np.float32)
        table.push(grad)
        expected = formula(optimizer, lr, step, expected, grad.astype(float), state, **options)
        assert_close(table.pull(), expected)


def test_a_changed_rate_is_shared_and_outlasts_a_new_declaration(connect, name):
    connect().sparse_table(name, 1, optimizer=ps.Sgd(0.5)).lr = 0.1
    table = connect().sparse_table(name, 1, optimizer=ps.Sgd(0.5))
    assert (table.lr, table.optimizer.lr) == (0.1, 0.5)
    for bad in [-1, float("nan"), float("inf")]:
        with pytest.raises(ValueError, match=r"lr|learning rate"):
            table.lr = bad
    table.lr = 0
    table.push([1], ones(1, 1))
    assert table.pull([1]) == 0


@pytest.mark.parametrize("optimizer", [ps.Adam(), ps.Ftrl(), ps.Sgd(1e30, momentum=0.9)], ids=repr)
def test_a_value_skips_a_step_that_would_overflow_and_trains_on(client, name, optimizer):
    table = client.sparse_table(name, DIM + 4, optimizer=optimizer)
    table.push([0, 1, 2], ones(3, DIM + 4))
    # Row 0 has outliers in blocks of each width. Row 1 misses that step, and row 2 has none.
    is_outlier = np.isin(np.arange(DIM + 4), [3, 17, 22])
    table.push([0, 2], np.stack([np.where(is_outlier, 2e19, 1), np.ones(DIM + 4)]))
    table.push([0, 1, 2], ones(3, DIM + 4))
    rows = table.pull([0, 1, 2])
    assert np.isfinite(rows).all()
    np.testing.assert_array_equal(rows[0], np.where(is_outlier, rows[1], rows[2]))


EXTREME = [
    ps.Sgd(1e30, weight_decay=1e30),
    ps.Sgd(0, momentum=2),
    ps.Adagrad(3e38, weight_decay=1e30),
    ps.RowwiseAdagrad(3e38),
    ps.Adam(1e37, betas=(0, 0), eps=2e-38),
    ps.Ftrl(2e-38, beta=0),
    ps.Ftrl(3e38, beta=0),
]


@pytest.mark.parametrize("optimizer", FOR_BOTH + FOR_SPARSE + EXTREME, ids=repr)
def test_no_finite_gradients_make_a_row_infinite(client, name, optimizer):
    random, keys = np.random.default_rng(3), np.arange(64)
    table = client.sparse_table(name, DIM, optimizer=optimizer, init=ps.Normal())
    sizes = np.array([0, 1e-30, 1, 1e19, 2e19, 1e30, 3.4e38], np.float32)
    for _ in range(20):
        table.push(keys, random.choice([*sizes, *-sizes], (len(keys), DIM)))
    assert np.isfinite(table.pull(keys)).all()


@pytest.mark.parametrize("kind", FORMULAS, ids=lambda kind: kind.__name__)
def test_the_sum_of_a_sync_step_may_overflow(connect, name, kind):
    settings = {"optimizer": kind(), "mode": ps.Sync(2), "init": ps.Normal()}
    tables = [connect(worker=it).sparse_table(name, DIM, **settings) for it in range(2)]
    for work in [table.push([1], 3e38 * ones(1, DIM), wait=False) for table in tables]:
        work.wait()
    assert tables[0].steps == 1
    assert np.isfinite(tables[0].pull([1])).all()


def test_assigning_or_removing_a_row_resets_its_state(client, name):
    table = client.sparse_table(name, 1, optimizer=ps.Sgd(1, momentum=0.5))
    table.push([1, 2, 3], ones(3, 1))
    table.assign([1], [[10]])
    table.remove([2])
    table.push([1, 2, 3], ones(3, 1))
    assert table.pull([1, 2, 3]).ravel().tolist() == [9, -1, -2.5]


def test_assigning_a_dense_table_resets_its_state(client, name):
    table = client.dense_table(name, [0, 0, 0], optimizer=ps.Sgd(1, momentum=0.5))
    table.push(ones(3))
    table.assign([10, 20, 30])
    table.push(ones(3))
    assert table.pull().tolist() == [9, 19, 29]


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"optimizer": ps.Sgd(-1)}, ValueError, "lr"),
        ({"optimizer": ps.Sgd(float("nan"))}, ValueError, "Sgd's lr must be finite"),
        ({"optimizer": ps.Sgd("0.1")}, TypeError, "Sgd's lr must be a number"),
        ({"optimizer": ps.Sgd(nesterov=True)}, ValueError, "momentum"),
        ({"optimizer": ps.Adam(betas=(0.9, 1))}, ValueError, "beta"),
        ({"optimizer": ps.Adam(betas=0.9)}, TypeError, "betas must be a pair"),
        ({"optimizer": ps.Adagrad(eps=-1)}, ValueError, "eps"),
        ({"optimizer": ps.Ftrl(l1=-1)}, ValueError, "l1"),
        ({"optimizer": ps.Adam}, TypeError, r"optimizer must be one of ps.Sgd\(...\)"),
        ({"init": ps.Normal(std=-1)}, ValueError, "std"),
        ({"init": ps.Normal(seed=-1)}, ValueError, "seed can't be negative"),
        ({"init": ps.Uniform(1, 0)}, ValueError, "low"),
        ({"mode": "sync"}, TypeError, "mode must be one of"),
        ({"mode": ps.Sync(0)}, ValueError, "worker"),
        ({"mode": ps.Stale(2, 0)}, ValueError, "steps"),
        ({"dim": 0}, ValueError, "dim"),
        ({"dim": 65537}, ValueError, "65536"),
        ({"dim": 4.0}, TypeError, "dim must be an integer"),
        ({"admit_after": 0}, ValueError, "admit_after"),
        ({"admit_after": 2**63}, ValueError, str(2**63)),
        ({"evict_after": 0}, ValueError, "evict_after"),
    ],
)
def test_a_bad_setting_is_named_and_makes_no_table(client, name, settings, error, words):
    with pytest.raises(error, match=words):
        client.sparse_table(name, **{"dim": 4} | settings)
    assert name not in client.tables()


def test_a_dense_table_has_no_rows_for_rowwise_adagrad(client, name):
    with pytest.raises(ValueError, match="use Adagrad"):
        client.dense_table(name, ones(2, 2), optimizer=ps.RowwiseAdagrad())
