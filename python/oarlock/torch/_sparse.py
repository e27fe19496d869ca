"""The all-reduce of sparse tensors, which DDP needs for the gradients of a sparse embedding."""

import math

import torch

import oarlock


def all_reduce_sparse(comm: oarlock.Communicator, tensor: torch.Tensor, op: str) -> None:
    """Gathers all ranks' entries and adds them up, in place. It always blocks."""
    if op != "sum":
        raise ValueError(f"a sparse all_reduce can only sum, and the reduce op is {op}")
    mine = tensor.detach().coalesce()
    index_width, row_shape = mine.sparse_dim(), mine.values().shape[1:]

    layout = [mine._nnz(), hash((index_width, *mine.shape))]
    layouts = torch.empty(comm.size, len(layout), dtype=torch.int64)
    comm.all_gather(torch.tensor(layout), layouts)
    entries, shapes = layouts.T.tolist()
    if len(set(shapes)) > 1:
        raise ValueError(f"ranks differ on a sparse tensor's shape: here it is {list(mine.shape)}")

    indices = torch.empty(sum(entries), index_width, dtype=torch.int64)
    values = torch.empty(sum(entries), *row_shape, dtype=mine.dtype)
    comm.all_gather(mine.indices().T, indices, counts=[n * index_width for n in entries])
    comm.all_gather(mine.values(), values, counts=[n * math.prod(row_shape) for n in entries])
    total = torch.sparse_coo_tensor(indices.T, values, mine.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
