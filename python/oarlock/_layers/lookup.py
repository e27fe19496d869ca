"""Pulling the rows of a forward pass.

A *lookup* is one pass's keys, reduced to the distinct ones. The framework gets their rows as a
small matrix, indexes that with its own operators, and hands back the matrix's gradient.
"""

import abc
import collections
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock import _native, ps

Keys = NDArray[np.uint64]
Matrix = NDArray[np.float32]

# Prefetches that no forward pass takes must not pile up.
PREFETCHES_MAX = 64


class Pull(abc.ABC):
    """The rows for a forward pass with these keys, which may still be on their way."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.outlived_a_step = False

    @abc.abstractmethod
    def matrix(self) -> Matrix: ...


P = TypeVar("P", bound=Pull)


class Lookup(Pull):
    """Starts the pull of some keys. In the matrix, padding is one more row, after the others."""

    def __init__(
        self, table: ps.SparseTable, keys: Keys, padding_key: int | None, read_only: bool
    ) -> None:
        super().__init__(keys)
        self.padding_row: int | None = None
        if padding_key is not None and (is_padding := keys == padding_key).any():
            self.distinct, places = _native.distinct_keys(keys[~is_padding])
            self.padding_row = len(self.distinct)
            self.indices = np.full(keys.shape, self.padding_row, np.int64)
            self.indices[~is_padding] = places
        else:
            self.distinct, places = _native.distinct_keys(keys.ravel())
            self.indices = places.reshape(keys.shape)
        self._pull = table.pull(self.distinct, read_only=read_only, wait=False)

    def matrix(self) -> Matrix:
        rows: Matrix = self._pull.wait()
        return rows if self.padding_row is None else np.pad(rows, [(0, 1), (0, 0)])


class Lookups:
    """Makes one layer's lookups, and keeps those that were started ahead."""

    def __init__(self, table: ps.SparseTable, padding_idx: int | None) -> None:
        self._table = table
        self._padding_key = None if padding_idx is None else padding_idx % 2**64
        self._prefetched: collections.deque[Pull] = collections.deque(maxlen=PREFETCHES_MAX)

    def prefetch(self, keys: NDArray[Any], *, read_only: bool) -> None:
        self.keep(Lookup(self._table, _as_keys(keys), self._padding_key, read_only))

    def get(self, keys: NDArray[Any], *, read_only: bool) -> Lookup:
        keys = _as_keys(keys)
        return self.take(Lookup, keys) or Lookup(self._table, keys, self._padding_key, read_only)

    def keep(self, pull: Pull) -> None:
        self._prefetched.append(pull)

    def take(self, kind: type[P], keys: Keys) -> P | None:
        for pull in self._prefetched:
            if isinstance(pull, kind) and np.array_equal(pull.keys, keys):
                self._prefetched.remove(pull)
                return pull
        return None

    def end_step(self) -> None:
        """Drops the prefetches that would now miss a second step."""
        for lookup in list(self._prefetched):
            if lookup.outlived_a_step:
                self._prefetched.remove(lookup)
            lookup.outlived_a_step = True


def _as_keys(keys: NDArray[Any]) -> Keys:
    """A copy, as the caller may reuse its tensor. Negative numbers wrap around, as in a pull."""
    return keys.astype(np.uint64, order="C")
