"""One layer's use of a table."""

import abc
import collections
import dataclasses
import enum
import itertools
import operator
import os
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from oarlock import ps
from oarlock._layers.gradient import Gradient, Part, total
from oarlock._layers.lookup import Keys, Lookup, Lookups, Matrix

if TYPE_CHECKING:
    from typing_extensions import Self

# Takes a gradient, and may return another.
Hook = Callable[[Any], Any]

# How many optimizers' steps may pass over a layer that nothing has ever stepped.
MISSED_STEPS_MAX = 2
# How many backward passes may add up with no step in sight.
PASSES_MAX = 1000

_orders = itertools.count()
_by_table: collections.defaultdict[Hashable, weakref.WeakSet[Any]]
_by_table = collections.defaultdict(weakref.WeakSet)

# Those with a gradient that no step has taken or passed over yet.
awaiting_step: weakref.WeakSet["Rows"] = weakref.WeakSet()


def note_unscaling() -> None:
    """A scaler unscales an optimizer's gradients, which leaves those of layers in none scaled."""
    for layer in awaiting_step:
        if not layer.optimizers:
            layer.state = State.STILL_SCALED
        elif layer.state is State.STILL_SCALED:
            layer.state = State.OPEN


def stand_in_shape(dim: int) -> list[int]:
    """One that does not fit the gradient's, so that code which takes them for equal fails."""
    return [2, dim + 1]


class State(enum.Enum):
    """What has last happened to a layer's gradient."""

    # Nothing yet.
    OPEN = enum.auto()
    # An optimizer that lacks the stand-in has stepped. It lasts until a drop or a step.
    PASSED_OVER = enum.auto()
    # A scaler has unscaled such an optimizer. It lasts as long.
    STILL_SCALED = enum.auto()
    # A loop may call both kinds of step. These three keep the second from pushing again.
    PUSHED_BY_OPTIMIZER = enum.auto()
    SKIPPED_BY_OPTIMIZER = enum.auto()
    STEPPED_BY_PROGRAM = enum.auto()


@dataclasses.dataclass(frozen=True)
class Ranks(abc.ABC):
    """The ranks of a group that hold one gradient, and so take its step together."""

    group: Any
    rank: int
    group_size: int
    # Those that have not run out of data. Averaging fills it in.
    active: tuple[int, ...] = ()

    @property
    def index(self) -> int:
        return self.active.index(self.rank)

    @property
    def count(self) -> int:
        return len(self.active)

    @abc.abstractmethod
    def all_gather(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """The whole group's values, as many from each rank, as the rows of a matrix."""

    def gather(self, number: int) -> list[int]:
        """Each active rank's number."""
        return self.all_gather(np.array([number], np.int64)).ravel().tolist()


class Rows(abc.ABC):
    """A layer's pulls, its gradient, and what has happened to that since the last step."""

    def __init__(
        self, table: ps.SparseTable, padding_idx: int | None, trainers: int | None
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
        self.table, self.padding_idx, self.trainers = table, padding_idx, trainers
        self.table_key = table._key
        self.order = (table.name, next(_orders))
        optimizer = table.optimizer
        self.can_learn, self.declared_lr = optimizer is not None, optimizer.lr if optimizer else 0.0
        self._lookups = Lookups(table, padding_idx)
        self.gradient = Gradient(table.dim, self.to_array)
        self._for_hooks: list[Part] = []
        # Those that hold the stand-in, oldest first.
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        # None while the gradient is this rank's own.
        self.ranks: Ranks | None = None
        # The table's mode as those ranks know it. None if all have left it out.
        self.agreed_mode: ps.Async | ps.Sync | ps.Stale | None = None
        self.state = State.OPEN
        # The optimizer that is in its step, and so must not see the gradient.
        self.hidden_from: object = None
        # After a step that failed and may be repeated: whether this rank's share was applied.
        self.was_sent: bool | None = None
        self._pid = os.getpid()
        self._has_trained = self._has_gathered = False
        self._passes = self._missed_steps = 0
        self._same_table = _by_table[self.table_key]
        self._same_table.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no gradient, as a parameter's has none."""
        return type(self), (self.table, self.padding_idx, self.trainers)

    def __str__(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, dim={self.table.dim}{padding}"

    @property
    @abc.abstractmethod
    def is_frozen(self) -> bool: ...

    @staticmethod
    @abc.abstractmethod
    def to_array(tensor: Any) -> Matrix: ...

    @property
    def is_stepped(self) -> bool:
        return self.state not in (State.OPEN, State.PASSED_OVER, State.STILL_SCALED)

    @property
    def learns(self) -> bool:
        return self.can_learn and not self.is_frozen

    def own_table(self) -> ps.SparseTable:
        """The table, through a client of this process."""
        self._reconnect_if_forked()
        return self.table

    def lookups(self) -> Lookups:
        self._reconnect_if_forked()
        return self._lookups

    def prefetch(self, keys: NDArray[Any], *, training: bool) -> None:
        self.lookups().prefetch(keys, read_only=not (training and self.can_learn))

    def look_up(self, keys: NDArray[Any], *, training: bool) -> Lookup:
        """It makes rows only in `training`, which a frozen layer never is."""
        self.count_pass()
        return self.lookups().get(keys, read_only=not (training and self.can_learn))

    def count_pass(self) -> None:
        """A forward pass begins. Raises if too many have added up with no step."""
        self._passes += self._has_gathered
        self._has_gathered = False
        if self._passes >= PASSES_MAX and (not self.optimizers or self._missed_steps >= PASSES_MAX):
            self._refuse(f"{self._passes} backward passes")

    def is_apart(self, job_size: int) -> bool:
        """Whether the gradient is kept from what acts on all of a model's, for `step` alone.

        That is so if no optimizer holds it, and it differs from the dense gradients: in its scale,
        between the ranks, or by having outlasted their step.
        """
        if self.optimizers:
            return False
        is_behind = self.state in (State.PASSED_OVER, State.STILL_SCALED)
        return is_behind or (job_size > 1 and not self.ranks)

    def padded_gradient(self, rank: int, job_size: int) -> Matrix:
        """Ranks' own gradients have other keys, so they must not pass for alike in an all-reduce.

        Rank 0's has an odd number of rows, and the others' have even ones.
        """
        is_own = job_size > 1 and self.ranks is None
        return self.gradient.padded(int(rank == 0) if is_own else None)

    def gather(self, distinct: Keys, gradient: Matrix, *, for_hooks: bool = False) -> None:
        """Keeps the gradient of a lookup's matrix, without the padding's row."""
        if for_hooks:
            self._for_hooks.append((distinct, gradient[: len(distinct)]))
        else:
            self.add(distinct, gradient[: len(distinct)], None)

    def run_hooks(self, hooks: Iterable[Hook], to_tensor: Callable[[Matrix], Any]) -> None:
        """Gives the stand-in's hooks the gradient of a whole pass, and keeps what they return."""
        parts, self._for_hooks = self._for_hooks, []
        keys, rows = total(parts, self.table.dim)
        if len(keys):
            tensor = to_tensor(rows)
            for hook in hooks:
                tensor = tensor if (result := hook(tensor)) is None else result
            self.add(keys, self.to_array(tensor).copy(), None)

    def add(self, keys: Keys, rows: Matrix, ranks: Ranks | None) -> None:
        if not self.can_learn:
            return
        holder = next((it for it in self.tied() if it.gradient), self)
        # Its step raised, or evaluates a closure again.
        if holder.hidden_from is not None or holder.was_sent is not None:
            holder.drop()
        holder.gradient.add(keys, rows)
        holder.ranks, holder._has_gathered = ranks, True
        if holder.is_stepped:
            holder.state = State.OPEN
        awaiting_step.add(holder)

    def drop_for(self, value: Any, stand_in: Any) -> None:
        """For a `grad` that is set to what can't hold the rows: None, or the stand-in's zeros."""
        if value is not None and (value.shape != stand_in.shape or self.to_array(value).any()):
            raise ValueError(
                f"the gradient of the table {self.table.name!r} has a row for each key in use, so "
                f"it can't be set to a tensor of the shape {list(value.shape)}: change it in place"
            )
        self.drop()

    def tied(self) -> list["Self"]:
        """One optimizer's layers over one table have one gradient, which one of them holds."""
        if len(self._same_table) == 1 or not self.learns:
            return [self]
        optimizers = set(self.optimizers)
        others = [it for it in self._same_table if it.learns and optimizers & set(it.optimizers)]
        return sorted({self, *others}, key=lambda it: it.order)

    def zero_grad(self) -> None:
        for layer in self.tied():
            layer.drop()

    def drop(self) -> None:
        self.gradient.clear()
        self._for_hooks, self.hidden_from, self.was_sent, self._passes = [], None, None, 0
        if not self.is_stepped:
            self.state = State.OPEN
        awaiting_step.discard(self)

    def note_step(self, state: State) -> None:
        self.state, self.was_sent = state, None
        self._has_trained |= bool(self.gradient)
        self._passes = self._missed_steps = 0
        self._lookups.end_step()
        awaiting_step.discard(self)

    def note_failed_step(self, *, was_sent: bool) -> None:
        """The gradient stays for a repeat, until another backward pass."""
        self.state, self.was_sent = State.OPEN, was_sent

    def end_program_step(self) -> None:
        if self.was_sent is None:
            self.drop()

    def note_missed_step(self) -> None:
        awaiting_step.discard(self)
        self._missed_steps += 1
        if self.state is State.OPEN:
            self.state = State.PASSED_OVER
        if self._missed_steps > MISSED_STEPS_MAX and not (self.optimizers or self._has_trained):
            self._refuse(f"{self._missed_steps} steps of optimizers that don't hold its layer")

    def _reconnect_if_forked(self) -> None:
        """A child can't use its parent's client, and a trainer class may fork the whole model."""
        if self._pid != os.getpid():
            self.table, self._pid = pickle.loads(pickle.dumps(self.table)), os.getpid()
            self._lookups = Lookups(self.table, self.padding_idx)

    def _refuse(self, span: str) -> None:
        self.drop()
        self._missed_steps = 0
        raise RuntimeError(
            f"no gradient of the table {self.table.name!r} was pushed in {span}. To train it, step "
            "an optimizer that has the layer's parameters(). Under FSDP or DeepSpeed, or with no "
            "such optimizer, call layer.step() in each step. To only read it, freeze the layer"
        )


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
        self._rows.zero_grad()

    def extra_repr(self) -> str:
        return str(self._rows)
