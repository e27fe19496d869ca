"""The part of the embedding layers that needs no framework: pulling, gathering and pushing.

A *lookup* is one forward pass's keys, reduced to the distinct ones. The framework gets their rows
as a small matrix, indexes that with its own operators, and hands back the matrix's gradient.
"""

import collections
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import ps

Keys = NDArray[np.uint64]
Matrix = NDArray[np.float32]
Push = tuple[ps.SparseTable, Keys, Matrix]

# Prefetches that no forward pass takes must not pile up.
PREFETCHES_MAX = 64


class Lookup:
    """Starts the pull of some keys. In the matrix, padding is one more row, after the others."""

    def __init__(
        self, table: ps.SparseTable, keys: Keys, padding_key: int | None, read_only: bool
    ) -> None:
        self.keys = keys
        self.padding_row: int | None = None
        self.outlived_a_step = False
        if padding_key is not None and (is_padding := keys == padding_key).any():
            self.distinct, places = np.unique(keys[~is_padding], return_inverse=True)
            self.padding_row = len(self.distinct)
            self.indices = np.full(keys.shape, self.padding_row, np.int64)
            self.indices[~is_padding] = places
        else:
            self.distinct, places = np.unique(keys.ravel(), return_inverse=True)
            self.indices = places.reshape(keys.shape)
        self._pull = table.pull(self.distinct, read_only=read_only, wait=False)

    def matrix(self) -> Matrix:
        rows: Matrix = self._pull.wait()
        return rows if self.padding_row is None else np.pad(rows, [(0, 1), (0, 0)])


class Rows:
    """One layer's use of a table: the pulls under way, and the gradients not yet pushed."""

    def __init__(
        self, table: ps.SparseTable, padding_idx: int | None, trainers: int | None, freeze: bool
    ) -> None:
        if not isinstance(table, ps.SparseTable):
            raise TypeError(
                f"the layer needs a sparse table, not a {type(table).__name__}: "
                "make one with oarlock.ps.connect().sparse_table(name, dim, ...)"
            )
        if padding_idx is not None:
            padding_idx = operator.index(padding_idx)
            if not -(2**63) <= padding_idx < 2**64:
                raise ValueError(f"padding_idx is a key, so it must fit 64 bits: not {padding_idx}")
        if trainers is not None and operator.index(trainers) < 1:
            raise ValueError(f"trainers must be at least 1, not {trainers}")
        self.table = table
        self.padding_idx = padding_idx
        self.trainers = trainers
        self.freeze = freeze
        self._can_learn = table.optimizer is not None
        self._prefetched: collections.deque[Lookup] = collections.deque(maxlen=PREFETCHES_MAX)
        self._gathered: list[tuple[Keys, Matrix]] = []

    def __str__(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, dim={self.table.dim}{padding}"

    @property
    def learns(self) -> bool:
        return self._can_learn and not self.freeze

    def prefetch(self, keys: NDArray[Any], *, training: bool) -> None:
        self._prefetched.append(self._start(_as_keys(keys), training))

    def look_up(self, keys: NDArray[Any], *, training: bool) -> Lookup:
        keys = _as_keys(keys)
        for lookup in self._prefetched:
            if np.array_equal(lookup.keys, keys):
                self._prefetched.remove(lookup)
                return lookup
        return self._start(keys, training)

    def gather(self, distinct: Keys, gradient: Matrix) -> None:
        """Keeps the gradient of a lookup's matrix, without the padding's row."""
        self._gathered.append((distinct, gradient[: len(distinct)]))

    def drop(self) -> None:
        self._gathered = []

    def end_step(self) -> list[tuple[Keys, Matrix]]:
        """Gives up the gradients, and the prefetches that would now miss a second step."""
        for lookup in list(self._prefetched):
            if lookup.outlived_a_step:
                self._prefetched.remove(lookup)
            lookup.outlived_a_step = True
        gathered, self._gathered = self._gathered, []
        return gathered

    def _start(self, keys: Keys, training: bool) -> Lookup:
        padding_key = None if self.padding_idx is None else self.padding_idx % 2**64
        return Lookup(self.table, keys, padding_key, read_only=not (training and self.learns))


class LayerBase:
    """The members that are the same in both frameworks."""

    _rows: Rows

    @property
    def table(self) -> ps.SparseTable:
        return self._rows.table

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    @property
    def padding_idx(self) -> int | None:
        return self._rows.padding_idx

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients gathered since the last step."""
        self._rows.drop()

    def extra_repr(self) -> str:
        return str(self._rows)


class Step:
    """Takes the layers' gradients, and makes one push of them for each table."""

    def __init__(self, layers: Iterable[Rows], job_size: int, loss_scale: float = 1.0) -> None:
        parts: dict[int, tuple[ps.SparseTable, list[Keys], list[Matrix]]] = {}
        for layer in layers:
            gathered, table = layer.end_step(), layer.table
            if not layer.learns:
                continue
            _, keys, gradients = parts.setdefault(id(table), (table, [], []))
            if not gathered:
                continue
            factor = np.float32(1 / (loss_scale * _divisor(layer, job_size)))
            for distinct, gradient in gathered:
                keys.append(distinct)
                with np.errstate(over="ignore"):
                    gradients.append(gradient if factor == 1 else gradient * factor)
        # The servers sum the gradients of a key that several lookups had.
        self._pushes = [
            (table, np.concatenate(keys), np.concatenate(gradients)) if keys else _nothing(table)
            for table, keys, gradients in parts.values()
        ]
        self._overflowed = [
            table.name for table, _, it in self._pushes if not np.isfinite(it).all()
        ]

    def is_finite(self) -> bool:
        return not self._overflowed

    def push(self) -> None:
        # That table would refuse its push too, but only after others had taken theirs.
        if self._overflowed:
            raise ValueError(
                f"the gradients for table {self._overflowed[0]!r} hold NaN or infinity, so nothing "
                "was pushed: check the loss, or if it is scaled call step(model, scaler=scaler)"
            )
        _push_all(self._pushes)

    def skip(self, trainers_that_skip: int) -> None:
        """Pushes no gradients. Workers that don't know to skip would wait, so they get a push."""
        _push_all(
            _nothing(table)
            for table, _, _ in self._pushes
            if not isinstance(mode := table.mode, ps.Async) and mode.workers > trainers_that_skip
        )


def require_layers(layers: list[Rows], model: object) -> list[Rows]:
    if not layers:
        raise ValueError(
            f"this {type(model).__name__} holds none of oarlock's embedding layers: "
            "pass the model that has them, or call the optimizer's own step()"
        )
    return layers


def _as_keys(keys: NDArray[Any]) -> Keys:
    """A copy, as the caller may reuse its tensor. Negative numbers wrap around, as in a pull."""
    return keys.astype(np.uint64)


def _push_all(pushes: Iterable[Push]) -> None:
    started = [table.push(keys, gradients, wait=False) for table, keys, gradients in pushes]
    for work in started:
        work.wait()


def _nothing(table: ps.SparseTable) -> Push:
    """Sync and Stale tables count on a push in every step."""
    return table, np.empty(0, np.uint64), np.empty((0, table.dim), np.float32)


def _divisor(layer: Rows, job_size: int) -> int:
    """Makes the trainers' pushes add up to their mean, which a Sync table takes by itself."""
    mode = layer.table.mode  # Not cached: any client may change it, and no push would tell.
    if isinstance(mode, ps.Sync):
        return 1
    return layer.trainers or (mode.workers if isinstance(mode, ps.Stale) else job_size)
