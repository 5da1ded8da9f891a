"""Blocks, their views, and the arguments that users type."""

import copy
import ctypes
import gc
import hashlib
import math
import pickle
import random
import threading

import numpy
import pytest
import rdma_heap
from rdma_heap import Arena

MIB = 1 << 20
NUMPY_TYPES = [*"?bhilBHILefdFD"]


class Legacy:
    """What a consumer from before DLPack 1 sees."""

    def __init__(self, block):
        self.block = block

    def __dlpack__(self, stream=None):
        return self.block.__dlpack__()

    def __dlpack_device__(self):
        return self.block.__dlpack_device__()


VIEWS = [numpy.asarray, numpy.from_dlpack, lambda block: numpy.from_dlpack(Legacy(block))]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 7), (2, 0, 3)])
def test_views_have_the_blocks_shape_type_and_memory(arena, view, shape):
    for dtype in map(numpy.dtype, NUMPY_TYPES):
        block = arena.zeros(shape, dtype)
        array = view(block)
        assert (array.shape, array.dtype, array.nbytes) == (block.shape, dtype, block.nbytes)
        assert (block.shape, block.dtype, block.address % 64) == (shape, dtype.name, 0)
        if array.size:
            assert array.ctypes.data == block.address and array.flags.c_contiguous
            wanted = numpy.arange(array.size).reshape(shape).astype(dtype)
            numpy.asarray(block)[...] = wanted
            assert numpy.array_equal(array, wanted)


@pytest.mark.parametrize("name, code, bits", [("bfloat16", 4, 16), ("float8_e4m3fn", 10, 8), ("float8_e5m2", 12, 8)])
def test_a_type_that_numpy_lacks_is_itself_in_dlpack_and_raw_bits_in_a_buffer(arena, name, code, bits):
    block = arena.empty(4, name)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = block.__dlpack__()
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    assert ctypes.string_at(tensor + 20, 4) == bytes([code, bits, 1, 0])
    assert numpy.asarray(block).dtype == f"uint{bits}"


@pytest.mark.parametrize("view", [*VIEWS, memoryview, lambda block: block.__dlpack__(max_version=(1, 0))])
def test_a_view_keeps_its_block_and_no_longer(arena, view):
    held = view(arena.empty(8 * MIB))
    with pytest.raises(MemoryError):
        arena.empty(1)
    del held
    assert arena.empty(8 * MIB).nbytes == 8 * MIB


def test_a_block_keeps_its_arena_and_no_longer():
    gc.collect()
    array = numpy.asarray(Arena("4M", name="dropped").zeros(MIB))
    gc.collect()
    array += 3
    assert array.sum() == 3 * MIB and "dropped" in str(rdma_heap.stats())
    del array
    assert "dropped" not in str(rdma_heap.stats())


def test_a_consumer_of_plain_bytes_gets_them_all(arena, tmp_path):
    block = arena.zeros((3, 5), "float32")
    (tmp_path / "file").write_bytes(bytes(range(60)))
    with open(tmp_path / "file", "rb", buffering=0) as file:
        assert file.readinto(block) == 60
    assert hashlib.sha1(block).digest() == hashlib.sha1(bytes(range(60))).digest()


@pytest.mark.parametrize("is_shared", [False, True])
def test_blocks_never_overlap_or_leave_the_ranges_and_zeros_never_shows_old_data(is_shared):
    arena, choose, live = Arena("16M", shared=is_shared), random.Random(1), []
    ranges = arena.ranges()
    assert ranges == [(ranges[0].address, 16 * MIB, 0, "")]
    for step in range(1000):
        array = numpy.asarray(arena.zeros(int(2 ** choose.uniform(0, 19))))
        assert 0 <= array.ctypes.data - ranges[0].address <= 16 * MIB - array.nbytes
        assert not array.any()
        array[:] = mark = step % 255 + 1
        live.append((array, mark))
        if len(live) > 12:
            old, mark = live.pop(choose.randrange(len(live)))
            assert (old == mark).all()
    assert arena.ranges() == ranges


def test_threads_share_an_arena_that_is_too_small_for_them_all(arena):
    right = []

    def work(mark):
        for _ in range(50):
            array = numpy.from_dlpack(arena.zeros(2 * MIB, timeout=math.inf))
            array += mark
            right.append(array.min() == array.max() == mark)
            del array

    threads = [threading.Thread(target=work, args=(mark,)) for mark in range(1, 7)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert right == [True] * 300 and arena.stats().in_use.current == 0


def test_equal_blocks_are_packed():
    arena = Arena("64M", block_size="516K")
    blocks = [arena.empty((129, 2048), "bfloat16") for _ in range(64 * 1024 // 516)]
    assert len({block.address for block in blocks}) == 127
    with pytest.raises(MemoryError):
        arena.empty(1)


def test_statistics_follow_the_blocks():
    arena = Arena("8M", name="counted")
    block = arena.empty(2 * MIB)
    assert (arena.stats().name, arena.stats().size, arena.stats().in_use.current) == ("counted", 8 * MIB, 2 * MIB)
    assert rdma_heap.stats().in_use.current >= 2 * MIB and rdma_heap.stats().committed.current >= 8 * MIB
    assert repr(arena) == "<rdma_heap.Arena 'counted', 2 MiB of 8 MiB in use>"
    del block
    assert arena.stats().in_use.current == 0 and arena.stats().in_use.peak >= 2 * MIB


@pytest.mark.parametrize("size", ["4M", " 4 MiB\n", "4mb", "4096k", 4 * MIB, numpy.int64(4 * MIB), 4e6, 2 * MIB + 1])
def test_a_size_may_be_typed_in_any_usual_way(size):
    assert Arena(size).stats().size == 4 * MIB


def test_a_shape_and_a_type_may_be_typed_in_any_usual_way(arena):
    for dtype in ["float16", " Float16", "torch.float16", "half", "fp16", numpy.float16, numpy.dtype("f2")]:
        for shape in [6, numpy.int32(6), [6], numpy.array([6])]:
            block = arena.empty(shape, dtype)
            assert (block.shape, block.dtype) == ((6,), "float16")
    assert [arena.empty(1, kind).dtype for kind in (bool, int, float)] == ["bool", "int64", "float64"]


@pytest.mark.parametrize(
    "mistake, error, words",
    [
        (lambda _: Arena("lots"), ValueError, "is not a size"),
        (lambda _: Arena(0), ValueError, "above zero"),
        (lambda _: Arena(-1), ValueError, "above zero"),
        (lambda _: Arena(1 << 70), ValueError, "below"),
        (lambda _: Arena(None), TypeError, "number of bytes"),
        (lambda _: Arena(math.nan), TypeError, "number of bytes"),
        (lambda _: Arena("100T"), MemoryError, "100 TiB"),
        (lambda _: Arena((1 << 63) - 1), MemoryError, "TiB"),
        (lambda _: Arena("2M", cuda=True), ValueError, "cuda=0"),
        (lambda _: Arena("2M", device="cuda"), ValueError, "cuda:0"),
        (lambda _: Arena("2M", device=0, shared=True), ValueError, "cannot go with device"),
        (lambda _: Arena("2M", pages="huge"), ValueError, "transparent"),
        (lambda _: Arena("2M", numa_node=-1), ValueError, "numa_node=0"),
        (lambda _: Arena("2M", block_size="4M"), ValueError, "block size.*2 MiB"),
        (lambda arena: arena.empty((2, -1)), ValueError, "negative"),
        (lambda arena: arena.empty(2.0), TypeError, "whole number"),
        (lambda arena: arena.empty("4K"), TypeError, "whole number"),
        (lambda arena: arena.empty([1] * 65), ValueError, "64 dimensions"),
        (lambda arena: arena.empty((1 << 40, 1 << 40)), MemoryError, "larger than"),
        (lambda arena: arena.empty((0, 1 << 70)), MemoryError, "larger than"),
        (lambda arena: arena.empty((1 << 63) - 1), MemoryError, "."),
        (lambda arena: arena.empty(1, "flaot32"), TypeError, "Did you mean 'float32'"),
        (lambda arena: arena.empty(1, "float"), TypeError, "float32, float64"),
        (lambda arena: arena.empty(1, numpy.dtype(">f4")), TypeError, "cannot hold"),
        (lambda arena: arena.empty(1, timeout=-1), ValueError, "seconds"),
        (lambda arena: arena.empty(1, timeout=math.nan), ValueError, "seconds"),
        (lambda arena: arena.empty(1).record_stream("default"), TypeError, "not a CUDA stream"),
        (lambda arena: arena.empty(1).__dlpack__(dl_device=(2, 0)), BufferError, "in place"),
        (lambda arena: pickle.dumps(arena.empty(1)), TypeError, "shared=True"),
        (lambda arena: copy.deepcopy(arena.empty(1)), TypeError, "cannot copy"),
        (pickle.dumps, TypeError, "send its blocks"),
    ],
)
def test_a_mistake_is_named_and_costs_no_memory(arena, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(arena)
    gc.collect()
    assert arena.stats().in_use.current == 0


def test_the_interpreter_exits_quietly_with_everything_alive(python):
    python("""
        import numpy, pickle, rdma_heap
        arena = rdma_heap.Arena("4M", shared=True)
        block = arena.empty(9)
        kept = [numpy.from_dlpack(block), block.__dlpack__(), pickle.dumps(block)]
        with arena.numpy():
            kept += [numpy.ones(9), kept]
    """)
