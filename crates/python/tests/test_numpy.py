"""An arena as NumPy's allocator."""

import gc
import io
import multiprocessing
import threading

import numpy
import pytest
from rdma_heap import Arena


def is_in(arena, array):
    (whole,) = arena.ranges()
    return 0 <= array.ctypes.data - whole.address < whole.length


def test_results_land_in_the_innermost_arena_and_only_inside(arena, shared):
    samples = [numpy.full(1000, n) for n in range(4)]
    with arena.numpy():
        with shared.numpy():
            inner = numpy.ones(5)
        batch = numpy.stack(samples)
    assert is_in(shared, inner) and is_in(arena, batch) and batch.sum() == 6000
    assert not is_in(arena, batch + 1)
    del batch
    assert arena.stats().in_use.current == 0


def test_another_thread_is_left_alone(arena):
    made = []
    with arena.numpy():
        thread = threading.Thread(target=lambda: made.append(numpy.ones(5)))
        thread.start()
        thread.join()
    assert not is_in(arena, made[0])


def test_zeros_never_show_old_data(arena):
    with arena.numpy():
        for size in 1, 1000, 1 << 20, 1 << 22:
            numpy.full(size, 255, "uint8")
            assert not numpy.zeros(size, "uint8").any()


def test_arrays_that_grow_keep_their_data(arena):
    with arena.numpy():
        grown = numpy.fromiter(iter(range(50_000)), "int32")
        # This one reallocates without the GIL.
        parsed = numpy.fromstring(" ".join(map(str, range(20_000))), "int32", sep=" ")
        loaded = numpy.loadtxt(io.StringIO("1 2\n" * 5000))
    grown.resize(100_000, refcheck=False)
    assert all(is_in(arena, array) for array in (grown, parsed, loaded))
    assert (grown[:50_000] == numpy.arange(50_000)).all() and (parsed == numpy.arange(20_000)).all()
    with pytest.raises(MemoryError):
        grown.resize(1 << 24, refcheck=False)
    assert loaded.sum() == 15_000 and grown[49_999] == 49_999


def test_an_array_outlives_its_arenas_object():
    with Arena("2M").numpy():
        array = numpy.arange(1000)
    gc.collect()
    array.resize(2000, refcheck=False)
    assert array.sum() == 499_500


def test_a_full_arena_is_named_and_the_handler_is_put_back():
    arena = Arena("2M", name="small")
    with pytest.raises(MemoryError, match="'small', 0 bytes of 2 MiB in use"), arena.numpy():
        numpy.empty(1 << 20)
    assert not is_in(arena, numpy.empty(1))


def test_a_worker_that_is_forked_inside_can_use_numpy(shared):
    with shared.numpy(), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(numpy.ones, (100,)).sum() == 100
