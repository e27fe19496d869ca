"""PyTorch's backend calls, each as a call on a communicator.

PyTorch chose the methods' names. It wraps a single tensor in a list, and passes an empty list
for what only the root has. A blocking call runs on the caller's thread and returns no Work, as
NCCL's does: waiting on even a finished one takes longer than a small all-reduce.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

import oarlock
from oarlock.torch._background import Background
from oarlock.torch._sparse import all_reduce_sparse
from oarlock.torch._work import Transfer, Work

# Each call has its own class of options, and PyTorch's stubs leave out some of their fields.
Options = Any


class _OpNames(dict[int, str]):
    def __missing__(self, key: int) -> str:
        raise ValueError("oarlock has no PREMUL_SUM: scale the tensor first, or use AVG")


# Keyed by hash, which is the op's number: a lookup by its `op` takes 2 microseconds longer.
_OP_NAMES = _OpNames(
    (hash(dist.ReduceOp(op)), name)
    for op, name in [
        (dist.ReduceOp.SUM, "sum"),
        (dist.ReduceOp.AVG, "avg"),
        (dist.ReduceOp.PRODUCT, "prod"),
        (dist.ReduceOp.MIN, "min"),
        (dist.ReduceOp.MAX, "max"),
        (dist.ReduceOp.BAND, "and"),
        (dist.ReduceOp.BOR, "or"),
        (dist.ReduceOp.BXOR, "xor"),
    ]
)


class Backend(c10d.Backend):
    """One process group's CPU backend."""

    # Before PyTorch 2.16, reading one of these that is inherited recurses without end.
    supports_splitting = True
    supports_coalescing = False
    supports_shrinking = False
    supports_reconfigure = False
    supports_window = False
    supports_abort_hooks = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, comm: oarlock.Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm = comm
        self._background = Background()
        # This also runs at exit, for a script that never destroys its groups.
        self._close = weakref.finalize(self, _close, comm, self._background)

    def getBackendName(self) -> str:
        return "oarlock"

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options("oarlock")

    def _get_sequence_number_for_group(self) -> int:
        """PyTorch's debug mode compares this between ranks. The core already compares its own."""
        return 0

    def set_timeout(self, timeout: timedelta) -> None:
        self.comm.timeout = timeout.total_seconds()

    def subgroup(self, ranks: Sequence[int], timeout: float | None) -> "Backend":
        comm = self.comm._subgroup(ranks, "torch")
        if timeout is not None:
            comm.timeout = timeout
        return Backend(comm)

    def split(self, store: c10d.Store, ranks: list[int], opts: Options) -> "Backend | None":
        if self.comm.rank not in ranks:
            return None
        return self.subgroup(ranks, opts._timeout.total_seconds())

    def shutdown(self) -> None:
        # Other ranks may still need this one's share of a collective that it never waited for.
        self._background.finish_collectives()
        self._close()

    def abort(self) -> None:
        self.comm.abort()
        self._close()

    def allreduce(self, tensors: list[Tensor], opts: Options) -> Work | None:
        [tensor] = tensors
        if opts.asyncOp or tensor.is_sparse:
            return self.allreduce_coalesced(tensors, opts)
        # The commonest call of all, so it goes through no helper.
        return self.comm.all_reduce(tensor, _OP_NAMES[hash(opts.reduceOp)])

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options) -> Work | None:
        op, wait = _op(opts), not opts.asyncOp
        calls = []
        for tensor in tensors:
            if tensor.is_sparse:
                all_reduce_sparse(self.comm, tensor, op)
            else:
                calls.append(self.comm.all_reduce(tensor, op, wait=wait))
        return self._work(calls, tensors, opts)

    allreduce_sparse = allreduce_coalesced

    def reduce(self, tensors: list[Tensor], opts: Options) -> Work | None:
        [tensor] = tensors
        call = self.comm.reduce(tensor, opts.rootRank, _op(opts), wait=not opts.asyncOp)
        return self._work([call], tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: Options) -> Work | None:
        [tensor] = tensors
        call = self.comm.broadcast(tensor, opts.rootRank, wait=not opts.asyncOp)
        return self._work([call], tensors, opts)

    def allgather(self, outs: list[list[Tensor]], xs: list[Tensor], opts: Options) -> Work | None:
        calls = [
            self.comm.all_gather(x, parts, wait=not opts.asyncOp)
            for parts, x in zip(outs, xs, strict=True)
        ]
        return self._work(calls, [part for parts in outs for part in parts], opts)

    def allgather_coalesced(
        self, outs: list[list[Tensor]], xs: list[Tensor], opts: Options
    ) -> Work | None:
        """Here `outs` has a list for each rank, where `allgather` has one for each input."""
        return self.allgather([list(parts) for parts in zip(*outs, strict=True)], xs, opts)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Options) -> Work | None:
        return self._work([self.comm.all_gather(x, out, wait=not opts.asyncOp)], [out], opts)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Options
    ) -> Work | None:
        calls = [
            self.comm.all_gather(x, out, wait=not opts.asyncOp)
            for out, x in zip(outs, xs, strict=True)
        ]
        return self._work(calls, outs, opts)

    def reduce_scatter(
        self, outs: list[Tensor], xs: Sequence[Tensor | list[Tensor]], opts: Options
    ) -> Work | None:
        calls = [
            self.comm.reduce_scatter(parts, out, _op(opts), wait=not opts.asyncOp)
            for out, parts in zip(outs, xs, strict=True)
        ]
        return self._work(calls, outs, opts)

    reduce_scatter_single_coalesced = reduce_scatter

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Options) -> Work | None:
        return self.reduce_scatter([out], [x], opts)

    def gather(self, outs: list[list[Tensor]], xs: list[Tensor], opts: Options) -> Work | None:
        [x] = xs
        parts = outs[0] if outs else []
        call = self.comm.gather(x, parts or None, opts.rootRank, wait=not opts.asyncOp)
        return self._work([call], parts, opts)

    def gather_single(self, out: Tensor, x: Tensor, opts: Options) -> Work | None:
        whole = out if self.comm.rank == opts.rootRank else None
        call = self.comm.gather(x, whole, opts.rootRank, wait=not opts.asyncOp)
        return self._work([call], [out], opts)

    def scatter(self, outs: list[Tensor], xs: list[list[Tensor]], opts: Options) -> Work | None:
        [out] = outs
        parts = xs[0] if xs else []
        call = self.comm.scatter(parts or None, out, opts.rootRank, wait=not opts.asyncOp)
        return self._work([call], outs, opts)

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], opts: Options) -> Work | None:
        return self._work([self.comm.all_to_all(xs, outs, wait=not opts.asyncOp)], outs, opts)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int], opts: Options
    ) -> Work | None:
        call = self.comm.all_to_all(
            x,
            out,
            send_counts=self._counts(x, x_rows),
            recv_counts=self._counts(out, out_rows),
            wait=not opts.asyncOp,
        )
        return self._work([call], [out], opts)

    def barrier(self, opts: Options) -> Work | None:
        if opts.asyncOp:
            return self._work([self.comm.barrier(wait=False)], [], opts)
        self.monitored_barrier(opts)
        return None

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that it timed out on."""
        with self._timeout(opts.timeout):
            self.comm.barrier()

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        [tensor] = tensors
        return Transfer([self.comm.send(tensor, dst, tag, wait=False)], tensors, self._background)

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        [tensor] = tensors
        return Transfer([self.comm.recv(tensor, src, tag, wait=False)], tensors, self._background)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _work(
        self, calls: Sequence[oarlock.Work | None], outputs: list[Tensor], opts: Options
    ) -> Work | None:
        if not opts.asyncOp:
            return None
        started = [call for call in calls if call is not None]
        if started:
            self._background.remember(started[-1])
        return Work(started, outputs, self._background)

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int] | None:
        """PyTorch splits the first dimension, where oarlock counts elements."""
        if rows:
            row_length = math.prod(tensor.shape[1:])
            return [count * row_length for count in rows]
        if tensor.dim() > 0 and len(tensor) % self.comm.size:
            raise ValueError(f"{len(tensor)} rows do not split evenly among {self.comm.size} ranks")
        return None

    @contextlib.contextmanager
    def _timeout(self, timeout: timedelta) -> Iterator[None]:
        usual = self.comm.timeout
        if timeout > timedelta(0):  # An unset one is negative.
            self.set_timeout(timeout)
        try:
            yield
        finally:
            self.comm.timeout = usual


def _op(opts: Options) -> str:
    return _OP_NAMES[hash(opts.reduceOp)]


def _close(comm: oarlock.Communicator, background: Background) -> None:
    comm.close()
    background.stop()
