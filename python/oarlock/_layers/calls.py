"""Pulls and pushes of many tables, as one call for each client."""

import collections
from collections.abc import Iterator, Sequence

from oarlock import Work, _native, ps
from oarlock._layers.lookup import Keys, Matrix, Pull


class TablePull(Pull):
    """One table's share of a pull of many."""

    def __init__(self, call: "_SharedPull", keys: Keys, start: int, dim: int) -> None:
        super().__init__(keys)
        self._call, self._start, self._dim = call, start, dim

    def matrix(self) -> Matrix:
        end = self._start + len(self.keys) * self._dim
        return self._call.wait()[self._start : end].reshape(-1, self._dim)


class _SharedPull:
    def __init__(self, work: "Work[Matrix]") -> None:
        self._work = work
        self._values: Matrix | None = None

    def wait(self) -> Matrix:
        if self._values is None:
            self._values = self._work.wait()
        return self._values


def start_pulls(pulls: Sequence[tuple[ps.SparseTable, Keys, bool]]) -> list[TablePull]:
    """Each is a table, its keys, and whether missing rows are made."""
    started = {}
    for indices in _calls([it[0] for it in pulls]):
        own = [pulls[it] for it in indices]
        call = _SharedPull(_native.start_pulls([(it._core, keys, flag) for it, keys, flag in own]))
        start = 0
        for index, (table, keys, _) in zip(indices, own, strict=True):
            started[index] = TablePull(call, keys, start, table.dim)
            start += len(keys) * table.dim
    return [started[it] for it in range(len(pulls))]


def start_steps(
    steps: Sequence[tuple[ps.SparseTable, Keys, Matrix, float]],
) -> "Iterator[tuple[list[int], Work[None]]]":
    """Each is a table, its keys, their gradients, and the factor of its declared rate.

    Each call comes with the indices of its steps.
    """
    for indices in _calls([it[0] for it in steps]):
        own = [(steps[it][0]._core, *steps[it][1:]) for it in indices]
        yield indices, _native.start_steps(own)


def _calls(tables: Sequence[ps.SparseTable]) -> list[list[int]]:
    """The indices of each call's tables. A table that repeats goes into a further call."""
    calls = collections.defaultdict(list)
    seen: dict[object, int] = {}
    for index, table in enumerate(tables):
        seen[table._key] = count = seen.get(table._key, 0) + 1
        calls[id(table._client), count].append(index)
    return list(calls.values())
