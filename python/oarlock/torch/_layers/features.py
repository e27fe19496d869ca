"""The input of a collection, in either form, as keys and offsets for each feature."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OFFSET_TYPES = (torch.int64, torch.int32)
# The methods of TorchRec's `KeyedJaggedTensor` that are called.
_JAGGED = ("keys", "values", "offsets", "stride_per_key", "weights_or_none")


class Feature(NamedTuple):
    """The arguments of an `EmbeddingBag`, with one dimension each."""

    keys: Tensor
    offsets: Tensor
    weights: Tensor | None


def features_of(input: Any, names: Collection[str], mode: str) -> dict[str, Feature]:
    """Those of `names` that the input has, in the order of `names`."""
    if isinstance(input, Mapping):
        if unknown := [it for it in input if it not in names]:
            raise ValueError(f"the collection has no feature {unknown[0]!r}, only {list(names)}")
        features = {it: _of_tuple(it, input[it]) for it in names if it in input}
    elif all(hasattr(input, it) for it in _JAGGED):
        # One such tensor often feeds several collections, so it may have other features too.
        found = _of_jagged(input)
        features = {it: found[it] for it in names if it in found}
        if found and not features:
            raise ValueError(f"the input has the features {list(found)}, and none of {list(names)}")
    else:
        raise TypeError(
            "the input must be a dict of features' names to (keys, offsets), or a "
            f"KeyedJaggedTensor, not a {type(input).__name__}"
        )
    if mode != "sum" and (weighted := [n for n, it in features.items() if it.weights is not None]):
        raise ValueError(
            f"the feature {weighted[0]!r} has weights, which need the mode 'sum', not {mode!r}"
        )
    return features


def with_repeats(input: Any, pooled: dict[str, Tensor]) -> dict[str, Tensor]:
    """A `KeyedJaggedTensor` may hold each distinct bag once, and say which samples have it."""
    if isinstance(input, Mapping) or not hasattr(input, "inverse_indices_or_none"):
        return pooled
    if (inverse := input.inverse_indices_or_none()) is None:
        return pooled
    indices = dict(zip(*inverse, strict=True))
    return {name: it.index_select(0, indices[name].to(it.device)) for name, it in pooled.items()}


def _of_tuple(name: str, parts: Any) -> Feature:
    if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
        raise TypeError(f"the feature {name!r} must be (keys, offsets) or (keys, offsets, weights)")
    keys, offsets, weights = (*parts, None)[:3]
    if not isinstance(keys, Tensor) or keys.is_nested:
        raise TypeError(f"the keys of the feature {name!r} must be a plain tensor of integers")
    if weights is not None:
        if not isinstance(weights, Tensor) or not weights.is_floating_point():
            raise TypeError(f"the weights of the feature {name!r} must be a tensor of floats")
        if weights.shape != keys.shape:
            raise ValueError(
                f"the weights of the feature {name!r} have the shape {list(weights.shape)}, but "
                f"must have that of its keys, {list(keys.shape)}"
            )
    if keys.ndim != (2 if offsets is None else 1):
        raise ValueError(
            f"the keys of the feature {name!r} have the shape {list(keys.shape)}: pass one "
            "dimension with offsets, or a row for each bag with None"
        )
    if offsets is None:
        offsets = torch.arange(keys.shape[0], device=keys.device) * keys.shape[1]
        return Feature(keys.flatten(), offsets, None if weights is None else weights.flatten())
    if not isinstance(offsets, Tensor) or offsets.dtype not in _OFFSET_TYPES or offsets.ndim != 1:
        raise TypeError(
            f"the offsets of the feature {name!r} must be a tensor of int64 or int32, with one "
            "dimension"
        )
    return Feature(keys, offsets, weights)


def _of_jagged(input: Any) -> dict[str, Feature]:
    """Its offsets run through all features, and end with the end of the last bag."""
    names, bags, weights = input.keys(), input.stride_per_key(), input.weights_or_none()
    if not names:
        return {}
    # One copy from a device, and not one for each feature.
    keys, offsets = input.values().cpu(), input.offsets().cpu()
    firsts = [0, *itertools.accumulate(bags)]
    if offsets.shape != (firsts[-1] + 1,):
        raise ValueError(
            f"the KeyedJaggedTensor has {firsts[-1]} bags, so it needs {firsts[-1] + 1} offsets, "
            f"not {offsets.numel()}"
        )
    bounds = offsets.numpy()[firsts].tolist()
    counts = [end - start for start, end in itertools.pairwise([0, *bounds, len(keys)])]
    if min(counts) < 0:
        raise ValueError(
            f"the offsets of the KeyedJaggedTensor must rise from 0 to at most its {len(keys)} "
            f"values, but its features begin and end at {bounds}"
        )
    if weights is not None and weights.shape != keys.shape:
        raise ValueError(
            f"the KeyedJaggedTensor has {len(keys)} values, but weights of {list(weights.shape)}"
        )
    own_keys = keys.split_with_sizes(counts)[1:]
    own_offsets = offsets[:-1].split_with_sizes(bags)
    own_weights = [None] * len(names) if weights is None else weights.split_with_sizes(counts)[1:]
    return {
        name: Feature(own_keys[it], own_offsets[it] - bounds[it], own_weights[it])
        for it, name in enumerate(names)
    }
