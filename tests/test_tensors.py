"""The kinds of tensor that a call takes, and their layouts."""

import array
import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from harness.reference import OPS, dtype_named


class Exported:
    """Speaks DLPack and nothing else."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class ExportedLongAgo(Exported):
    def __dlpack__(self):
        return self.tensor.__dlpack__()


PROTOCOLS = {
    "numpy": lambda x: x,
    "buffer": memoryview,
    "dlpack": Exported,
    "unversioned dlpack": ExportedLongAgo,
}
VIEWS = [
    lambda x: x[1, 2, 3, ...],
    lambda x: x[:, 0:0],
    lambda x: x[1:3],
    lambda x: x[:, 1],
    lambda x: x[..., 2],
    lambda x: x[::2, 1:, ::3],
    lambda x: x[::-1],
    lambda x: x[::-1, ::-1, ::-1],
    lambda x: x[:, None, :, 1:4],
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2),
    # Interleaved, though no two elements meet.
    lambda x: as_strided(x, (3, 2), (2 * x.itemsize, 3 * x.itemsize)),
]


@pytest.fixture
def pair(launch):
    """Reading a tensor is the same on every transport."""
    return launch(2)


def block(rank, dtype):
    return (np.arange(120).reshape(4, 5, 6) % 50 + rank).astype(dtype)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("wait", [True, False])
def test_any_layout_is_taken_in_logical_order(pair, protocol, wait):
    def layouts(comm):
        for dtype in ("uint8", "float16", "int32", "float64", "complex128"):
            for view in VIEWS:
                x = block(comm.rank, dtype)
                expected = x.copy()
                view(expected)[...] = view(block(0, dtype)) + view(block(1, dtype))
                # Only rank 0 is strided, so packing in any other order would show.
                mine = view(x) if comm.rank == 0 else view(x).copy()
                work = comm.all_reduce(PROTOCOLS[protocol](mine), wait=wait)
                wait or work.wait()
                assert np.array_equal(mine, view(expected))
                assert comm.rank == 1 or np.array_equal(x, expected)

    pair.run(layouts)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_reads_every_type_alike(pair, protocol):
    def mixed(comm):
        for name in sorted(OPS.keys() - {"bfloat16"}):
            x = block(comm.rank, name)
            comm.all_reduce(PROTOCOLS[protocol](x) if comm.rank == 0 else x)
            assert np.array_equal(x, block(0, name) + block(1, name))

    pair.run(mixed)


def test_the_standard_library_s_buffers(pair):
    def buffers(comm):
        mapped = mmap.mmap(-1, 2)
        mapped.write(bytes([1, 2]))
        for x in bytearray([1, 2]), array.array("d", [1, 2]), (ctypes.c_int * 2)(1, 2), mapped:
            comm.all_reduce(x)
            assert [x[0], x[1]] == [2, 4]
        out = bytearray(4)
        comm.all_gather([b"ab", b"cd"][comm.rank], out)
        assert out == b"abcd"

    pair.run(buffers)


def test_a_buffer_is_pinned_while_its_call_runs(pair):
    def resize(comm):
        x = bytearray(3)
        work = comm.recv(x, wait=False)
        with pytest.raises(BufferError):
            x.extend(bytes(1000))
        comm.send(b"abc", 1 - comm.rank)
        work.wait()
        assert x == b"abc"

    pair.run(resize)


def test_unaligned_and_repeating_tensors(pair):
    def odd(comm):
        out = np.zeros(8 * 5000 + 1, np.uint8)[1:].view(np.float64)
        comm.all_reduce(np.broadcast_to(comm.rank + 1.0, 5000), out=out)
        assert (out == 3).all()

    pair.run(odd)


@pytest.mark.parametrize(
    "dtype", ["U3", "S5", ">f4", "datetime64[s]", "i1,f8", "longdouble", "float8_e4m3fn"]
)
def test_any_type_can_be_moved(pair, dtype):
    def move(comm):
        size = dtype_named(dtype).itemsize
        raw = np.frombuffer(np.random.default_rng(1).bytes(2 * 7 * size), np.uint8)
        out = np.zeros(2 * 7 * 2 * size, np.uint8)
        comm.all_gather(raw.view(dtype).reshape(2, 7)[comm.rank], out.view(dtype)[::2])
        assert out.reshape(14, 2, size)[:, 0].tobytes() == raw.tobytes()
        assert not out.reshape(14, 2, size)[:, 1].any()

    pair.run(move)


def test_strided_tensors_may_overlap_each_other(pair):
    def transpose(comm):
        x = np.arange(9).reshape(3, 3)
        comm.all_reduce(x.T, out=x)
        assert np.array_equal(x, 2 * np.arange(9).reshape(3, 3).T)

    pair.run(transpose)


def test_a_list_may_mix_kinds_and_layouts(pair):
    def gather(comm):
        matrix, plain = np.zeros((2, 2), np.uint8), bytearray(2)
        comm.all_gather(np.uint8([1, 2]) + 2 * comm.rank, (matrix[:, 1], plain))
        assert (matrix.tolist(), list(plain)) == ([[0, 1], [0, 2]], [3, 4])

    pair.run(gather)


def test_calls_leak_no_references(solo):
    def leak(comm):
        def calls():
            for protocol in PROTOCOLS.values():
                for x in np.ones(10), np.ones(20)[::2]:
                    comm.all_reduce(protocol(x))
                    comm.all_gather(protocol(x), [protocol(x)], wait=False).wait()

        calls()
        tracemalloc.start()
        for _ in range(1000):
            calls()
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return grown

    assert solo.run(leak) < 20_000


def test_torch_tensors(spawn):
    """One job for all, as importing torch is slow. Rank 1 answers with NumPy arrays."""

    def cases(comm):
        if comm.rank == 0:
            import torch

        def total(make, values, name="float32"):
            values = np.array(values).astype(dtype_named(name))
            x = make() if comm.rank == 0 else values.copy()
            comm.all_reduce(x)
            assert x.tolist() == (values + values).tolist()

        for name in OPS:
            total(lambda n=name: torch.tensor([0, 1, 3]).to(getattr(torch, n)), [0, 1, 3], name)
        total(lambda: torch.nn.Parameter(torch.ones(2)), [1, 1])
        total(lambda: torch.tensor(4.0), 4)
        total(lambda: torch.empty(0), [])
        total(lambda: torch.arange(6.0)[2:], [2, 3, 4, 5])
        total(lambda: torch.arange(6.0).reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]])
        total(lambda: torch.tensor([1 + 2j, 3j]).conj(), [1 - 2j, -3j], "complex64")
        total(lambda: torch.tensor([1 + 2j, 3j]).conj().imag, [-2, -3])
        total(lambda: torch.tensor([1 + 2j]).conj().imag, [-2])
        total(lambda: torch._neg_view(torch.tensor([1 + 2j]).conj()), [-1 + 2j], "complex64")

    def refusals(comm):
        import torch

        ones, freed = torch.ones(3), torch.ones(4)[1:]
        freed.untyped_storage().resize_(0)
        for x in ones.expand(2, 3), ones.to_sparse(), ones.to("meta"), freed:
            with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
                comm.all_reduce(x)

    job = spawn(2).join()
    job[0].run(refusals)
    job.run(cases)
