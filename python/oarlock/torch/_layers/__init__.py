"""Embedding layers whose rows live on parameter servers. `oarlock._layers` has their design."""

from oarlock.torch._layers import ddp, optimizers
from oarlock.torch._layers.collection import EmbeddingBagCollection
from oarlock.torch._layers.embedding import Embedding, EmbeddingBag
from oarlock.torch._layers.local import to_local
from oarlock.torch._layers.step import step

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "step", "to_local"]

optimizers.install()
ddp.install()
