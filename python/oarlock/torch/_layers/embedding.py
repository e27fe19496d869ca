"""The layers themselves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn import functional

from oarlock import ps
from oarlock._layers.lookup import Keys, Lookup, Matrix
from oarlock._layers.rows import LayerBase, Rows, stand_in_shape
from oarlock._layers.state import describe, difference
from oarlock.torch._layers.optimizers import watch_deepspeed
from oarlock.torch._layers.patching import uncompiled
from oarlock.torch._layers.stand_in import TorchRows
from oarlock.torch._layers.step import step

if TYPE_CHECKING:
    from typing_extensions import Self

_KEY_TYPES = (torch.int64, torch.uint64, torch.int32, torch.uint32)
_BAG_MODES = ("sum", "mean", "max")


class Layer(LayerBase, nn.Module):
    """What `Embedding` and `EmbeddingBag` share."""

    _rows: TorchRows
    # Not `weight`: code that reads or ties a weight must fail, and not get zeros.
    stand_in: nn.Parameter

    def __init__(
        self,
        table: ps.SparseTable,
        *,
        padding_idx: int | None = None,
        freeze: bool = False,
        trainers: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._rows = TorchRows(table, padding_idx, trainers)
        watch_deepspeed()
        zeros = torch.zeros(stand_in_shape(table.dim), device=device, dtype=dtype)
        self.stand_in = nn.Parameter(zeros, self._rows.can_learn and not freeze)

    def prefetch(self, keys: Tensor) -> None:
        """Starts the pull for a later forward pass with the same keys.

        Its rows are those of now, so they lack the update of a step that comes between.
        """
        self._rows.prefetch(keys_of(keys), training=self._is_training())

    def step(self, scaler: GradScaler | None = None) -> bool:
        """Pushes the layer's gradient, unless an optimizer has, and forgets it.

        Under loss scaling, pass the `scaler`, after its `step` and before its `update`. An overflow
        in this layer's gradient on any rank then makes all skip the push and return False.
        """
        return step(self, scaler=scaler)

    def reset_parameters(self) -> None:
        """Leaves the rows alone, which start as the table's `init` says."""
        nn.init.zeros_(self.stand_in)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._adopt()

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(describe(self.table))

    def set_extra_state(self, state: Tensor | None) -> None:
        """For loaders such as `from_pretrained`, which don't go through `load_state_dict`."""
        if state is not None and (why := difference(state.numpy(force=True), self.table)):
            raise ValueError(f"the state of {self} can't be loaded: {why}")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        entry_key, stand_in_key = f"{prefix}_extra_state", f"{prefix}stand_in"
        entry = state_dict.get(entry_key)
        if entry is not None and (why := difference(entry.numpy(force=True), self.table)):
            unexpected_keys.append(f"{entry_key} ({why})")
        # The first release saved neither.
        zeros = torch.zeros(self.stand_in.shape, dtype=self.stand_in.dtype, device="cpu")
        is_plain = self._rows.stand_in is self.stand_in and not self.stand_in.is_meta
        whole = {stand_in_key: self.stand_in if is_plain else zeros, **state_dict, entry_key: None}
        super()._load_from_state_dict(
            whole, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._adopt()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Self":
        was_meta = self.stand_in.is_meta
        self._rows.release()
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._adopt()
        if was_meta:
            self.reset_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt()

    def _adopt(self) -> None:
        self._rows.adopt(self._parameters.get("stand_in"))

    def _is_training(self) -> bool:
        return self.training and torch.is_grad_enabled() and self.stand_in.requires_grad

    @uncompiled
    def _pull(self, input: Tensor) -> tuple[Tensor, Tensor, int | None, torch.dtype]:
        """The distinct keys' rows, each key's index among them, the padding's, and the type."""
        rows, stand_in = self._rows, self.stand_in
        if isinstance(input, Tensor) and input.is_meta:
            return stand_in.new_empty(1, rows.table.dim), input, None, stand_in.dtype
        rows.adopt_if_replaced(stand_in)
        lookup = rows.look_up(keys_of(input), training=self._is_training())
        if stand_in.requires_grad and torch.is_grad_enabled():
            matrix = _Pulled.apply(stand_in, rows, lookup)
        else:
            matrix = torch.from_numpy(lookup.matrix())
        # A key's gradients are summed in this type, where a narrower one would lose the small.
        wide = torch.promote_types(stand_in.dtype, torch.float32)
        indices = torch.from_numpy(lookup.indices).to(stand_in.device)
        return matrix.to(stand_in.device, wide), indices, lookup.padding_row, stand_in.dtype


class Embedding(Layer):
    """Like `torch.nn.Embedding`, over a sparse table: any 64-bit number is a key.

    An optimizer that has the layer's `parameters()` pushes its gradient, and the table's own
    optimizer makes the update. The key `padding_idx` gives zeros, and never has a row. With
    `freeze`, the layer only reads. Unless the table is `Sync`, gradients are divided by `trainers`,
    which is the size of the job by default.
    """

    def forward(self, input: Tensor) -> Tensor:
        matrix, indices, _, dtype = self._pull(input)
        if not matrix.is_cpu:
            return functional.embedding(indices, matrix).to(dtype)
        # On a CPU, this has a backward pass twice as fast.
        rows = matrix.index_select(0, indices.flatten())
        return rows.view(*indices.shape, matrix.shape[1]).to(dtype)


class EmbeddingBag(Layer):
    """Like `torch.nn.EmbeddingBag`, over a sparse table. See `Embedding` for the rest."""

    def __init__(
        self,
        table: ps.SparseTable,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
        trainers: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if mode not in _BAG_MODES:
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(
            table,
            padding_idx=padding_idx,
            freeze=freeze,
            trainers=trainers,
            device=device,
            dtype=dtype,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        matrix, indices, padding_row, dtype = self._pull(input)
        bags = pool(self, matrix, indices, padding_row, offsets, per_sample_weights)
        return bags.to(dtype)

    def extra_repr(self) -> str:
        return f"{self._rows}, mode={self.mode!r}"


class _Pulled(torch.autograd.Function):
    """A lookup's matrix as a function of the stand-in, so that autograd and DDP see that used."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, rows: Rows, lookup: Lookup) -> Tensor:
        ctx.stand_in, ctx.rows, ctx.keys = stand_in, rows, lookup.distinct
        return torch.from_numpy(lookup.matrix())

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if accumulates(ctx.next_functions[0][0], ctx.rows):
            gather(ctx.rows, ctx.stand_in, ctx.keys, TorchRows.to_array(gradient))
        return torch.zeros_like(ctx.stand_in), None, None


def accumulates(node: Any, rows: Rows) -> bool:
    """Whether this backward pass goes on to a stand-in's node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `autograd.grad` is asked for the stand-in's gradient.
        raise NotImplementedError(
            f"autograd.grad can't return the gradient of the table {rows.table.name!r}: "
            "leave the layer's parameter out of its inputs, or call backward()"
        ) from None


def gather(rows: Rows, stand_in: Tensor, keys: Keys, gradient: Matrix) -> None:
    if stand_in.requires_grad:
        rows.gather(keys, gradient, for_hooks=bool(getattr(stand_in, "hooks", None)))


def pool(
    bag: Any,
    matrix: Tensor,
    indices: Tensor,
    padding_row: int | None,
    offsets: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    return functional.embedding_bag(
        indices,
        matrix,
        None if offsets is None else offsets.to(matrix.device),
        mode=bag.mode,
        per_sample_weights=None if weights is None else weights.to(matrix),
        include_last_offset=bag.include_last_offset,
        padding_idx=padding_row,
    )


def keys_of(input: Tensor) -> NDArray[Any]:
    if not isinstance(input, Tensor) or input.dtype not in _KEY_TYPES:
        found = input.dtype if isinstance(input, Tensor) else f"a {type(input).__name__}"
        raise TypeError(f"keys must be a tensor of 32-bit or 64-bit integers, not {found}")
    if input.is_nested:
        raise TypeError("keys can't be a nested tensor: pass its values() and offsets()")
    return input.numpy(force=True)
