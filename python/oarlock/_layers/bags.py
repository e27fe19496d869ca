"""Pulling the rows of many tables' features at once, and pooling them in the extension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from oarlock import _native
from oarlock._layers.calls import TablePull, start_pulls
from oarlock._layers.lookup import Keys, Matrix
from oarlock._layers.rows import Rows


class Use(NamedTuple):
    """A table in a forward pass."""

    layer: Rows
    training: bool
    # Each one's name, keys and offsets.
    features: list[tuple[str, NDArray[Any], NDArray[Any]]]


def prefetch(uses: Sequence[Use], mode: str) -> None:
    distinct = _bags(uses, mode).distinct_keys()
    for use, pull in zip(uses, _start(list(zip(uses, distinct, strict=True))), strict=True):
        use.layer.lookups().keep(pull)


def look_up(uses: Sequence[Use], mode: str) -> tuple[_native.Bags, list[Matrix]]:
    """The bags, and the rows of each table's distinct keys."""
    bags, prefetched, missing = _bags(uses, mode), [], []
    for use, keys in zip(uses, bags.distinct_keys(), strict=True):
        use.layer.count_pass()
        prefetched.append(use.layer.lookups().take(TablePull, keys))
        if prefetched[-1] is None:
            missing.append((use, keys))
    started = iter(_start(missing))
    return bags, [(it or next(started)).matrix() for it in prefetched]


def _bags(uses: Sequence[Use], mode: str) -> _native.Bags:
    return _native.Bags([(it.layer.table.dim, it.features) for it in uses], mode)


def _start(wanted: Sequence[tuple[Use, Keys]]) -> list[TablePull]:
    return start_pulls(
        [(it.layer.own_table(), keys, it.training and it.layer.can_learn) for it, keys in wanted]
    )
