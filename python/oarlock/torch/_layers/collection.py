"""Bags of many features, with one pull and one node of autograd for all."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd.function import once_differentiable

from oarlock import _native, ps
from oarlock._layers import bags
from oarlock._layers.lookup import Matrix
from oarlock.torch._layers.embedding import EmbeddingBag, accumulates, gather, keys_of
from oarlock.torch._layers.features import Feature, features_of, with_repeats
from oarlock.torch._layers.patching import uncompiled
from oarlock.torch._layers.stand_in import TorchRows
from oarlock.torch._layers.step import step


class EmbeddingBagCollection(nn.Module):
    """Like an `EmbeddingBag` for each feature, but with one pull from each server for all.

    `tables` is a dict of features' names to sparse tables. Features may share a table. It takes
    `{name: (keys, offsets)}`, with weights as a third item if there are any, or TorchRec's
    `KeyedJaggedTensor`. It gives `{name: tensor}`, in the order of `tables`. See `Embedding` for
    the other options.
    """

    def __init__(
        self,
        tables: Mapping[str, ps.SparseTable],
        mode: str = "sum",
        *,
        freeze: bool = False,
        trainers: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_tables(tables)
        self.mode = mode
        distinct: dict[Hashable, ps.SparseTable] = {}
        # By name, so that a `state_dict` does not depend on the order of the features.
        for table in sorted(tables.values(), key=lambda it: it.name):
            distinct.setdefault(table._key, table)
        # These have each table's parameter and gradient. Their own `forward` is not called.
        self._layers = nn.ModuleList(
            EmbeddingBag(
                it, mode=mode, freeze=freeze, trainers=trainers, device=device, dtype=dtype
            )
            for it in distinct.values()
        )
        indices = {key: index for index, key in enumerate(distinct)}
        self._indices = {name: indices[table._key] for name, table in tables.items()}

    def layer(self, feature: str) -> EmbeddingBag:
        """The layer over that feature's table, which can be frozen or put in a param group."""
        return cast(EmbeddingBag, self._layers[self._indices[feature]])

    def forward(self, input: Any) -> dict[str, Tensor]:
        pooled: dict[str, Tensor] = self._pool(input)
        return pooled

    def prefetch(self, input: Any) -> None:
        """Starts the pull for a later forward pass with the same keys.

        Its rows are those of now, so they lack the update of a step that comes between.
        """
        uses = self._uses(features_of(input, self._indices, self.mode))
        bags.prefetch(list(uses.values()), self.mode)

    def step(self, scaler: GradScaler | None = None) -> bool:
        """Pushes the tables' gradients, unless an optimizer has, and forgets them.

        See `Embedding.step` for the `scaler`.
        """
        return step(self, scaler=scaler)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for layer in self._layers:
            layer.zero_grad()

    def extra_repr(self) -> str:
        return f"features={list(self._indices)}"

    @uncompiled
    def _pool(self, input: Any) -> dict[str, Tensor]:
        features = features_of(input, self._indices, self.mode)
        if not features or any(it.keys.is_meta for it in features.values()):
            return {name: self.layer(name)(*it) for name, it in features.items()}
        layers = cast(list[EmbeddingBag], list(self._layers))
        stand_ins = [it.stand_in for it in layers]
        for layer, stand_in in zip(layers, stand_ins, strict=True):
            layer._rows.adopt_if_replaced(stand_in)
        uses = self._uses(features)
        names = [name for use in uses.values() for name, _, _ in use.features]
        lookup = _Lookup(
            *bags.look_up(list(uses.values()), self.mode),
            layers=[it._rows for it in layers],
            tables=list(uses),
            owners=[self._indices[it] for it in names],
        )
        outputs = _Pooled.apply(lookup, *stand_ins, *(features[it].weights for it in names))
        by_name = dict(zip(names, outputs, strict=True))
        pooled = {it: by_name[it].to(stand_ins[self._indices[it]]) for it in features}
        return with_repeats(input, pooled)

    def _uses(self, features: dict[str, Feature]) -> dict[int, bags.Use]:
        """By the index of their layer."""
        layers = cast(list[EmbeddingBag], list(self._layers))
        uses: dict[int, bags.Use] = {}
        for name, (keys, offsets, _) in features.items():
            if (index := self._indices[name]) not in uses:
                uses[index] = bags.Use(layers[index]._rows, layers[index]._is_training(), [])
            uses[index].features.append((name, keys_of(keys), offsets.numpy(force=True)))
        return uses


@dataclasses.dataclass
class _Lookup:
    bags: _native.Bags
    matrices: list[Matrix]
    # All of the collection's, also those that the pass does not use.
    layers: list[TorchRows]
    # The index among those of each of the bags' tables, and of each feature's.
    tables: list[int]
    owners: list[int]


class _Pooled(torch.autograd.Function):
    """Each feature's pooled rows, as a function of all stand-ins and then each feature's weights.

    Every stand-in gets its zeros, so DDP finds none unused if a pass lacks some features.
    """

    @staticmethod
    def forward(ctx: Any, lookup: _Lookup, *inputs: Any) -> tuple[Tensor, ...]:
        stand_ins, weights = inputs[: len(lookup.layers)], inputs[len(lookup.layers) :]
        ctx.stand_ins = stand_ins
        # Unlike an attribute, a saved tensor is freed by the backward pass.
        ctx.lookup = dataclasses.replace(lookup, matrices=[])
        ctx.save_for_backward(*weights, *map(torch.from_numpy, lookup.matrices))
        ctx.set_materialize_grads(False)
        pooled = tuple(map(torch.from_numpy, lookup.bags.pool(lookup.matrices, _arrays(weights))))
        constant = [
            output
            for output, owner, own in zip(pooled, lookup.owners, weights, strict=True)
            if not (stand_ins[owner].requires_grad or (own is not None and own.requires_grad))
        ]
        ctx.mark_non_differentiable(*constant)
        return pooled

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        lookup, stand_ins, saved = ctx.lookup, ctx.stand_ins, ctx.saved_tensors
        weights, matrices = saved[: len(gradients)], _arrays(saved[len(gradients) :])
        nodes = (node for node, _ in ctx.next_functions)
        learn = [
            (node := next(nodes)) is not None and accumulates(node, it) for it in lookup.layers
        ]
        pooled = [None if it is None else _strided(it) for it in gradients]

        for_rows = [it if learn[at] else None for it, at in zip(pooled, lookup.owners, strict=True)]
        parts = lookup.bags.gradients(matrices, _arrays(weights), for_rows)
        for index, part in zip(lookup.tables, parts, strict=True):
            if part is not None:
                gather(lookup.layers[index], stand_ins[index], *part)
        results = [
            torch.zeros_like(it) if learns else None
            for it, learns in zip(stand_ins, learn, strict=True)
        ]

        needs = ctx.needs_input_grad[1 + len(stand_ins) :]
        for_weights = [it if need else None for it, need in zip(pooled, needs, strict=True)]
        products = lookup.bags.weights_gradients(matrices, for_weights)
        for product, own in zip(products, weights, strict=True):
            results.append(None if product is None else torch.from_numpy(product).to(own))
        return None, *results


def _arrays(tensors: tuple[Tensor | None, ...]) -> list[Matrix | None]:
    return [None if it is None else TorchRows.to_array(it) for it in tensors]


def _strided(gradient: Tensor) -> tuple[Matrix, int]:
    """Its values and the stride of its rows. A slice, as from `cat` or `stack`, is not copied."""
    (count, dim), (stride, step) = gradient.shape, gradient.stride()
    if count and step == 1 and stride > dim and gradient.is_cpu and gradient.dtype is torch.float32:
        return gradient.as_strided([(count - 1) * stride + dim], [1]).numpy(force=True), stride
    return TorchRows.to_array(gradient), dim


def _check_tables(tables: Mapping[str, ps.SparseTable]) -> None:
    if not isinstance(tables, Mapping):
        raise TypeError(
            f"tables must be a dict of features' names to tables, not a {type(tables).__name__}"
        )
    if not tables:
        raise ValueError("tables is empty: a collection needs at least one feature")
    for name, table in tables.items():
        if not isinstance(name, str):
            raise TypeError(f"a feature's name must be a string, not {name!r}")
        if not isinstance(table, ps.SparseTable):
            raise TypeError(
                f"the feature {name!r} needs a sparse table, not a {type(table).__name__}: "
                "make one with oarlock.ps.connect().sparse_table(name, dim, ...)"
            )
