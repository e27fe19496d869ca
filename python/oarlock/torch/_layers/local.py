"""Copies of the layers that hold their rows, and need no server."""

import copy
import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oarlock._layers.local import initial_rows, require_plain, signed, sorted_rows
from oarlock.torch._layers.collection import EmbeddingBagCollection
from oarlock.torch._layers.embedding import Embedding, EmbeddingBag, Layer, pool
from oarlock.torch._layers.features import features_of, with_repeats


def to_local(model: nn.Module) -> nn.Module:
    """Returns a copy of `model`, without a DDP around it, whose layers hold their tables' rows.

    It gives the same outputs with no server, also for keys that have no row, and can be pickled or
    exported. Its rows are ordinary parameters.
    """
    if isinstance(model, DistributedDataParallel):
        model = model.module
    copies: dict[int, Any] = {}
    tables: dict[Hashable, tuple[Tensor, nn.Parameter]] = {}
    for layer in model.modules():
        if not isinstance(layer, Layer):
            continue
        is_bag = isinstance(layer, EmbeddingBag)
        _require_plain(layer, EmbeddingBag if is_bag else Embedding)
        if (key := layer._rows.table_key) not in tables:
            keys, rows = map(torch.from_numpy, sorted_rows(layer.table))
            weight = nn.Parameter(rows.to(layer.stand_in), layer.stand_in.requires_grad)
            tables[key] = keys.to(weight.device), weight
        kind = LocalEmbeddingBag if is_bag else LocalEmbedding
        copies[id(layer)] = kind(layer, *tables[key]).train(layer.training)
    for it in model.modules():
        if isinstance(it, EmbeddingBagCollection):
            _require_plain(it, EmbeddingBagCollection)
            copies[id(it)] = LocalEmbeddingBagCollection(it, copy.deepcopy(it._layers, copies))
    return copy.deepcopy(model, copies)


def _require_plain(layer: nn.Module, kind: type[nn.Module]) -> None:
    require_plain(layer, kind, [*layer._forward_hooks, *layer._forward_pre_hooks])


class LocalEmbedding(nn.Module):
    """`weight` has the rows of `keys`, which are sorted."""

    keys: Tensor

    def __init__(self, layer: Any, keys: Tensor, weight: nn.Parameter) -> None:
        super().__init__()
        self.register_buffer("keys", keys)
        self.weight, self.init, self.embedding_dim = weight, layer.table.init, layer.embedding_dim
        self.padding_idx: int | None = layer.padding_idx

    def forward(self, input: Tensor) -> Tensor:
        keys = input.to(self.keys).contiguous()
        places = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        is_found = (self.keys[places] == keys).unsqueeze(-1)
        rows = torch.where(is_found, nn.functional.embedding(places, self.weight), self._new(keys))
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((keys == signed(self.padding_idx)).unsqueeze(-1), 0)

    def prefetch(self, keys: Tensor) -> None:
        """There is nothing to fetch."""

    def extra_repr(self) -> str:
        return f"{len(self.keys)}, {self.embedding_dim}"

    def _new(self, keys: Tensor) -> Tensor:
        if self.init is None:
            return self.weight.new_zeros(())
        columns = torch.arange(self.embedding_dim, device=keys.device)
        rows: Tensor = initial_rows(self.init, keys.unsqueeze(-1), columns, lambda it: it.float())
        return rows.to(self.weight.dtype)


class LocalEmbeddingBag(LocalEmbedding):
    def __init__(self, layer: Any, keys: Tensor, weight: nn.Parameter) -> None:
        super().__init__(layer, keys, weight)
        self.mode, self.include_last_offset = layer.mode, layer.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        keys = input.to(self.keys)
        rows = super().forward(keys.flatten())
        matrix = rows.to(torch.promote_types(rows.dtype, torch.float32))
        indices = torch.arange(keys.numel(), device=keys.device).view(keys.shape)
        pooled = functools.partial(pool, self, indices=indices, padding_row=None, offsets=offsets)
        if self.padding_idx is None or self.mode == "sum":
            return pooled(matrix, weights=per_sample_weights).to(rows.dtype)
        # PyTorch's own padding would fix the batch's size in an exported model.
        is_real = (keys != signed(self.padding_idx)).reshape(-1, 1)
        share = pooled(is_real.to(matrix.dtype), weights=per_sample_weights)
        filler = 0 if self.mode == "mean" else -torch.inf
        bags = pooled(matrix.masked_fill(~is_real, filler), weights=None)
        return (bags.masked_fill(share == 0, 0) / share.masked_fill(share == 0, 1)).to(rows.dtype)


class LocalEmbeddingBagCollection(nn.Module):
    def __init__(self, collection: EmbeddingBagCollection, layers: nn.ModuleList) -> None:
        super().__init__()
        self.mode, self.training = collection.mode, collection.training
        self._layers, self._indices = layers, dict(collection._indices)

    def layer(self, feature: str) -> nn.Module:
        return self._layers[self._indices[feature]]

    def forward(self, input: Any) -> dict[str, Tensor]:
        features = features_of(input, self._indices, self.mode)
        return with_repeats(input, {name: self.layer(name)(*it) for name, it in features.items()})

    def prefetch(self, input: Any) -> None:
        """There is nothing to fetch."""
