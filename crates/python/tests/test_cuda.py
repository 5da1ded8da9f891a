"""Pinned arenas and arenas on a GPU, against the stand-in for the driver, which runs a copy as late as it may."""

import ctypes
import gc
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy
import pytest
from rdma_heap import Arena

WHOLE = 4 << 20
PINNED_BYTES, DEVICE_BYTES = 4, 9


class Driver:
    def __init__(self, library):
        self.library = ctypes.CDLL(library)
        self("cuInit", 0)
        self.use(0)

    def __call__(self, name, *arguments):
        assert getattr(self.library, name)(*map(ctypes.c_size_t, arguments)) == 0, name

    def make(self, name, *arguments):
        made = ctypes.c_size_t()
        self(name, ctypes.addressof(made), *arguments)
        return made.value

    def use(self, gpu):
        self("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", gpu))

    def figure(self, number):
        gc.collect()
        return (ctypes.c_size_t * (number + 1)).in_dll(self.library, "stand_in")[number]

    def pinned(self):
        return self.figure(PINNED_BYTES)

    def upload(self, block, stream):
        """As `tensor.to("cuda", non_blocking=True)` does."""
        on_gpu = self.make("cuMemAlloc_v2", block.nbytes)
        self("cuMemcpyHtoDAsync_v2", on_gpu, block.address, block.nbytes, stream)
        return on_gpu

    def values_at(self, on_gpu, stream):
        array = numpy.empty(WHOLE, "uint8")
        self("cuMemcpyDtoHAsync_v2", array.ctypes.data, on_gpu, WHOLE, stream)
        self("cuStreamSynchronize", stream)
        return {array.min(), array.max()}


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    library = tmp_path_factory.mktemp("cuda") / "libcuda.so.1"
    source = Path(__file__).parents[3] / "tests/devices/src/stand_in.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    return Driver(library)


def filled(arena, value):
    block = arena.empty(WHOLE)
    numpy.asarray(block)[:] = value
    return block


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_arena_that_asks_is_pinned_and_only_while_it_lives(cuda, is_shared):
    _earlier = Arena("2M")
    pinned = Arena("6M", cuda="cuda:1", shared=is_shared)
    _later = Arena("2M")
    assert cuda.pinned() == 6 << 20
    second = Arena("4M", cuda=0)
    block = pinned.empty(1)
    del pinned
    assert cuda.pinned() == 10 << 20
    del block
    assert cuda.pinned() == 4 << 20
    del second
    assert cuda.pinned() == 0


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_block_is_not_reused_under_a_copy_that_we_were_never_told_of(cuda, gpu):
    arena = Arena(WHOLE, cuda=0)
    cuda.use(gpu)
    stream = cuda.make("cuStreamCreate", 1)
    on_gpu = cuda.upload(filled(arena, 1), stream)
    _next = filled(arena, 2)
    assert cuda.values_at(on_gpu, stream) == {1}
    cuda.use(0)


def test_nor_is_an_array_of_numpys(cuda):
    arena, stream = Arena(WHOLE, cuda=0), cuda.make("cuStreamCreate", 1)
    with arena.numpy():
        array = numpy.empty(WHOLE, "uint8")
    array[:] = 1
    on_gpu = cuda.upload(types.SimpleNamespace(address=array.ctypes.data, nbytes=WHOLE), stream)
    del array
    with arena.numpy():
        _next = numpy.zeros(WHOLE, "uint8")
    assert cuda.values_at(on_gpu, stream) == {1}


def test_an_arena_outlasts_a_copy_from_its_last_block(cuda):
    stream = cuda.make("cuStreamCreate", 1)
    on_gpu = cuda.upload(filled(Arena(WHOLE, cuda=0), 3), stream)
    assert cuda.values_at(on_gpu, stream) == {3}


@pytest.mark.parametrize("place", [{"cuda": 0}, {"device": "cuda:0"}])
def test_a_block_waits_for_each_recorded_stream_and_for_no_other(cuda, place):
    arena, streams = Arena(WHOLE, **place), [cuda.make("cuStreamCreate", 1) for _ in range(3)]
    block, other = arena.empty(WHOLE), Arena(WHOLE, cuda=0).empty(WHOLE)
    for stream in streams:
        cuda.upload(other, stream)
    block.record_stream(streams[0])
    block.record_stream(types.SimpleNamespace(cuda_stream=streams[1]))
    del block
    for stream in streams[:2]:
        with pytest.raises(MemoryError):
            arena.empty(WHOLE, timeout=0.1)
        cuda("cuStreamSynchronize", stream)
    assert arena.empty(WHOLE, timeout=60).nbytes == WHOLE


@pytest.mark.parametrize("default_stream", [0, 1, 2])
def test_a_block_is_not_reused_under_a_copy_in_another_gpus_default_stream(cuda, default_stream):
    arena = Arena(WHOLE, cuda=0)
    cuda.use(1)
    block = filled(arena, 1)
    cuda.upload(block, default_stream)
    block.record_stream(default_stream)
    del block
    with pytest.raises(MemoryError):
        arena.empty(WHOLE, timeout=0.1)
    cuda("cuStreamSynchronize", default_stream)
    assert arena.empty(WHOLE, timeout=60).nbytes == WHOLE
    cuda.use(0)


@pytest.mark.parametrize("place", [{"cuda": 0}, {"device": "cuda:0"}])
def test_a_block_whose_stream_is_idle_does_not_make_the_arena_look_full(cuda, place):
    arena, stream = Arena(WHOLE, **place), cuda.make("cuStreamCreate", 1)
    for _ in range(100):
        arena.empty(WHOLE).record_stream(stream)


@pytest.mark.parametrize(("place", "figure"), [({"cuda": 0}, PINNED_BYTES), ({"device": "cuda:0"}, DEVICE_BYTES)])
def test_an_arena_is_not_lost_when_its_last_block_waits_for_a_stream(cuda, place, figure):
    other, stream = Arena(WHOLE, cuda=0).empty(WHOLE), cuda.make("cuStreamCreate", 1)
    on_gpu = cuda.make("cuMemAlloc_v2", WHOLE)
    before = cuda.figure(figure)
    block = Arena(WHOLE, **place).empty(WHOLE)
    cuda("cuMemcpyHtoDAsync_v2", on_gpu, other.address, WHOLE, stream)
    block.record_stream(stream)
    del block
    assert cuda.figure(figure) == before


def test_a_forked_child_does_not_set_blocks_aside_for_a_gpu_that_it_cannot_use(cuda):
    arena = Arena(WHOLE, cuda=0)
    if not (child := os.fork()):
        try:
            os._exit(filled(arena, 1).address != filled(arena, 2).address)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_block_on_a_gpu_is_exported_as_that_and_never_touched(cuda):
    arena, stream = Arena(WHOLE, device="cuda:0"), cuda.make("cuStreamCreate", 1)
    block, ones = arena.empty((WHOLE // 2,), "bfloat16"), filled(Arena(WHOLE, cuda=0), 1)
    assert arena.ranges() == [(block.address, WHOLE, 0, "")] and block.__dlpack_device__() == (2, 0)
    for view in memoryview, numpy.asarray:
        with pytest.raises(BufferError, match="cuda:0.*from_dlpack"):
            view(block)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = block.__dlpack__(stream=1)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    assert list((ctypes.c_size_t * 2).from_address(tensor)) == [block.address, 2]

    # The write is still queued when the block is dropped, and must not land on the zeros.
    cuda("cuMemcpyHtoDAsync_v2", block.address, ones.address, WHOLE, stream)
    del block, capsule
    zeros = arena.zeros(WHOLE)
    assert cuda.values_at(zeros.address, stream) == {0}
    assert Arena(WHOLE, device=1).ranges()[0].device == 1


@pytest.fixture
def torch(monkeypatch):
    def load(path, *names):
        return [getattr(ctypes.CDLL(path), name) for name in names]

    memory = types.SimpleNamespace(CUDAPluggableAllocator=load)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=types.SimpleNamespace(memory=memory)))


def test_pytorchs_allocator_is_given_symbols_that_serve_from_the_arena(cuda, torch):
    arena = Arena(WHOLE, device=0)
    alloc, free = arena.torch_allocator()
    alloc.restype = ctypes.c_void_p
    address = alloc(ctypes.c_size_t(WHOLE), 0, None)
    assert address == arena.ranges()[0].address and arena.stats().in_use.current == WHOLE
    free(ctypes.c_void_p(address), ctypes.c_size_t(WHOLE), 0, None)
    assert arena.empty(WHOLE, timeout=60).address == address


def test_pytorch_is_not_refused_the_room_of_blocks_that_were_dropped(cuda, torch):
    arena = Arena(WHOLE, device=0)
    alloc, _ = arena.torch_allocator()
    alloc.restype = ctypes.c_void_p
    address = arena.empty(WHOLE).address
    assert alloc(ctypes.c_size_t(WHOLE), 0, None) == address


def test_a_gpu_that_is_not_there_is_named(cuda):
    with pytest.raises(RuntimeError, match="there is no cuda:7"):
        Arena("2M", cuda=7)
