"""One step of some layers' tables. The pushes through each client are one call."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

import oarlock
from oarlock import _native, ps
from oarlock._layers.calls import start_steps
from oarlock._layers.gradient import Part, total
from oarlock._layers.lookup import Matrix
from oarlock._layers.rows import Ranks, Rows, State, awaiting_step

R = TypeVar("R", bound=Rows)

# What a rank tells the others of its pushes: 0, or 1 plus the first of these that its error is.
_FAILURES: tuple[type[Exception], ...] = (
    oarlock.PeerLost,
    oarlock.Timeout,
    oarlock.Mismatch,
    oarlock.Aborted,
    oarlock.LinkFailed,
    oarlock.Error,
    ValueError,
    Exception,
)


@dataclasses.dataclass
class Entry:
    """A layer in a step."""

    layer: Rows
    # What a scheduler has made of its param group's rate.
    lr_factor: float = 1.0
    # What its gradient is still scaled by. It is negative if the optimizer maximizes.
    loss_scale: float = 1.0


@dataclasses.dataclass
class _Push:
    first: Entry
    # None if no layer has a gradient.
    gradient: Part | None

    @property
    def table(self) -> ps.SparseTable:
        return self.first.layer.table

    @property
    def ranks(self) -> Ranks | None:
        return self.first.layer.ranks

    @property
    def mode(self) -> ps.Async | ps.Sync | ps.Stale | None:
        return self.first.layer.agreed_mode if self.ranks else self.table._last_mode


class Step:
    def __init__(self, entries: Iterable[Entry], job_size: int, by_program: bool = False) -> None:
        self._by_program, self._job_size = by_program, job_size
        self._layers: list[Rows] = []
        by_table: dict[object, list[Entry]] = {}
        for entry in entries:
            layer = entry.layer
            if layer.is_stepped and (layer.state is State.STEPPED_BY_PROGRAM) != by_program:
                layer.state = State.OPEN
                continue
            self._layers.append(layer)
            if layer.learns or layer.gradient:
                by_table.setdefault((layer.table_key, layer.ranks), []).append(entry)
        # Ranks may hold their layers in different orders, but must push to `Sync` tables in one.
        self._pushes = sorted(map(_merge, by_table.values()), key=lambda it: it.first.layer.order)
        having = [(it.table, it.gradient[1]) for it in self._pushes if it.gradient]
        finite = _native.are_finite([rows for _, rows in having])
        self._overflowed = [it.name for (it, _), ok in zip(having, finite, strict=True) if not ok]
        self.is_finite = not self._overflowed
        # Whether all ranks are known to have these gradients.
        self.is_agreed = all(it.ranks for it in self._pushes)

    def push(self) -> None:
        # That table would refuse its push too, but only after others had taken theirs.
        if self._overflowed:
            raise ValueError(
                f"the gradients for table {self._overflowed[0]!r} hold NaN or infinity, so nothing "
                "was stepped: check the loss, or if it is scaled, step through the scaler"
            )
        try:
            failure, sent = self._send(self._share, skipped=False)
        except BaseException:
            # An interrupted push goes on, so the tables must not get it twice.
            for layer in self._layers:
                layer.drop()
            raise
        if failure:
            for layer in self._layers:
                layer.note_failed_step(was_sent=layer in sent)
            raise failure

    def skip(self, trainers_that_skip: int = 1) -> None:
        """Pushes no gradients."""
        failure, _ = self._send(lambda push: _placeholder(push, trainers_that_skip), skipped=True)
        if failure:
            raise failure

    def _send(
        self, share: Callable[[_Push], Part | None], *, skipped: bool
    ) -> tuple[Exception | None, set[Rows]]:
        """Any rank's failure, and the layers of which this rank's share has been applied."""
        by_optimizer = State.SKIPPED_BY_OPTIMIZER if skipped else State.PUSHED_BY_OPTIMIZER
        sent = {it for it in self._layers if it.was_sent}
        for layer in self._layers:
            layer.note_step(State.STEPPED_BY_PROGRAM if self._by_program else by_optimizer)
        failure, started = None, []
        try:
            due = (it for it in self._pushes if it.first.layer not in sent)
            shares = [(it, part) for it in due if (part := share(it))]
            steps = [(it.table, *part, it.first.lr_factor) for it, part in shares]
            for indices, work in start_steps(steps):
                started.append(([shares[it][0].first.layer for it in indices], work))
        except Exception as error:
            failure = error
        for layers, work in started:
            try:
                work.wait()
                sent.update(layers)
            except Exception as error:
                failure = failure or error
        # This also keeps each rank's next pull behind the others' pushes.
        for ranks in dict.fromkeys(it.ranks for it in self._pushes if it.gradient and not skipped):
            failure = _any_failure(ranks, failure) if ranks else failure
        return failure, sent

    def _share(self, push: _Push) -> Part | None:
        """What this rank pushes, so that the table gets the mean of all trainers' gradients."""
        if push.gradient is None:
            return _placeholder(push, 1)
        (keys, rows), ranks, mode = push.gradient, push.ranks, push.mode
        trainers = push.first.layer.trainers
        if ranks and mode is None:
            # One rank pushes all of it, and the tables are spread over the ranks.
            if zlib.crc32(push.table.name.encode()) % ranks.count != ranks.index:
                return None
            return keys, _scaled(rows, ranks.group_size / (trainers or ranks.group_size))
        if isinstance(mode, ps.Sync):  # The servers divide by the number of pushes.
            factor = float(ranks.count if ranks else 1)
        else:
            trainers = trainers or (mode.workers if isinstance(mode, ps.Stale) else self._job_size)
            factor = (ranks.group_size if ranks else 1) / trainers
        if ranks:
            start, end = (len(keys) * (ranks.index + it) // ranks.count for it in (0, 1))
            keys, rows = keys[start:end], rows[start:end]
        return keys, _scaled(rows, factor)


def note_missed_step(held: Iterable[Rows]) -> None:
    """An optimizer steps. Raises if it keeps passing over a layer that nothing else steps."""
    for layer in sorted(set(awaiting_step).difference(held), key=lambda it: it.order):
        layer.note_missed_step()


def require_layers(layers: list[R], model: object) -> list[R]:
    """With those that are tied to them, one of which may hold their gradient."""
    if not layers:
        raise ValueError(
            f"this {type(model).__name__} holds none of oarlock's embedding layers: "
            "pass the model that has them"
        )
    return list(dict.fromkeys(it for layer in layers for it in layer.tied()))


def refuse_scaled(layers: Iterable[Rows]) -> None:
    if any(it.state is State.STILL_SCALED for it in layers):
        raise RuntimeError(
            "a scaler has stepped an optimizer that lacks this layer's parameters(), so its "
            "gradient is still scaled: give them to that optimizer, or pass the scaler to this step"
        )


def lr_factor(layer: Rows, lr: float, base_lr: float) -> float:
    """A base of 0 gives no ratio, so the table then takes the optimizer's rate itself."""
    base_lr = base_lr or layer.declared_lr
    return lr / base_lr if base_lr else 1.0


def base_after_change(base_lr: float, lr: float) -> float:
    """For a rate that is set by hand. A higher one may replace a default, so it is the new base."""
    return max(base_lr, lr) if base_lr else 0.0


def _merge(entries: list[Entry]) -> _Push:
    parts = []
    having = [it for it in entries if it.layer.gradient]
    for entry in having:
        keys, rows = entry.layer.gradient.value()
        parts.append((keys, _scaled(rows, 1 / entry.loss_scale)))
    first = (having or entries)[0]
    return _Push(first, total(parts, first.layer.table.dim) if parts else None)


def _scaled(rows: Matrix, factor: float) -> Matrix:
    if factor == 1:
        return rows
    with np.errstate(over="ignore"):
        return rows * np.float32(factor)


def _placeholder(push: _Push, trainers_that_know: int) -> Part | None:
    """An empty push, if the table has workers that don't know of the skip, and would wait."""
    mode, knowing = push.mode, max(push.ranks.group_size if push.ranks else 1, trainers_that_know)
    if not isinstance(mode, ps.Sync | ps.Stale) or mode.workers <= knowing:
        return None
    return np.empty(0, np.uint64), np.empty((0, push.table.dim), np.float32)


def _any_failure(ranks: Ranks, own: Exception | None) -> Exception | None:
    """This rank's error, or else one of the same class as another rank's."""
    codes = (code for code, kind in enumerate(_FAILURES, 1) if isinstance(own, kind))
    for index, code in enumerate(ranks.gather(next(codes, 0))):
        if code and not own:
            return _FAILURES[code - 1](
                f"rank {index} of those that train this model could not push the tables' "
                "gradients, so no rank has stepped its optimizer. Its own error has the cause"
            )
    return own
