"""A shared arena's blocks in other processes. Each block here is the whole arena, so reuse shows as room."""

import multiprocessing
import os
import pickle
import socket
import threading

import numpy
import pytest
from rdma_heap import Arena, _lender, _sharing

WHOLE = 8 << 20
FORK = multiprocessing.get_context("fork")


def is_held(arena):
    try:
        arena.empty(WHOLE, timeout=0.15)
    except MemoryError as error:
        assert "8 MiB of it is held for other processes" in error.__notes__[0]
        return True
    return False


def comes_back(arena):
    return arena.empty(WHOLE, timeout=60).nbytes == WHOLE


def serve(pipe, kept):
    while True:
        function, *arguments = pipe.recv()
        pipe.send(function(kept, *arguments))
        del arguments


class Worker:
    """A process with a list, on which it calls what it is sent."""

    def __init__(self, *inherited):
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=serve, args=(theirs, list(inherited)), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, *call):
        self.pipe.send(call)
        return self.pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()


def fill(block, value):
    numpy.asarray(block)[...] = value
    return block


def total(kept):
    return int(numpy.asarray(kept[0]).sum())


def load(kept, pickled):
    kept.append(pickle.loads(pickled))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_pool_writes_in_place_and_can_return_a_block(shared, method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        blocks = [shared.zeros((100, 10), "int32") for _ in range(50)]
        returned = pool.starmap(fill, zip(blocks, range(50)))
        assert [numpy.asarray(block).sum() for block in blocks] == [n * 1000 for n in range(50)]
        assert [block.address for block in returned] == [block.address for block in blocks]
    del blocks, returned, pool
    assert comes_back(shared)


@pytest.mark.parametrize("ending", [Worker.kill, lambda worker: worker(list.clear)])
def test_a_block_is_held_from_its_pickling_until_the_worker_lets_go_or_dies(shared, ending):
    worker = Worker()
    pickled = pickle.dumps(fill(shared.empty(WHOLE), 1))
    assert len(pickled) < 300 and is_held(shared)
    worker(load, pickled)
    assert is_held(shared) and worker(total) == WHOLE
    ending(worker)
    assert comes_back(shared)
    worker.kill()


def hand_on(kept):
    return pickle.dumps(kept.pop())


def test_a_worker_can_hand_a_block_on_and_die(shared):
    first, second = Worker(), Worker()
    first(list.append, fill(shared.empty(WHOLE), 2))
    pickled = first(hand_on)
    first.kill()
    assert is_held(shared)
    second(load, pickled)
    assert is_held(shared) and second(total) == 2 * WHOLE
    second.kill()
    assert comes_back(shared)


def test_a_pickle_loads_again_while_its_block_lives_and_never_gives_a_reused_one(shared):
    first, second = Worker(), Worker()
    pickled = pickle.dumps(shared.zeros(WHOLE))
    first(load, pickled)
    second(load, pickled)
    first.kill()
    assert is_held(shared)
    second.kill()
    _successor = pickle.loads(pickle.dumps(shared.empty(WHOLE, timeout=60)))
    with pytest.raises(pickle.UnpicklingError, match="has been freed since"):
        pickle.loads(pickled)


def numpy_ones(arena):
    with arena.numpy():
        array = numpy.empty(WHOLE, "uint8")
    return fill(array, 1)


@pytest.mark.parametrize("make", [lambda arena: fill(arena.empty(WHOLE), 1), numpy_ones])
def test_what_a_child_inherits_by_fork_is_held_until_it_ends(shared, make):
    worker = Worker(make(shared))
    assert is_held(shared) and worker(total) == WHOLE
    # This one never had the block, so it must not keep it.
    later = Worker()
    worker.kill()
    assert comes_back(shared)
    later.kill()


def test_an_inherited_block_can_be_sent_back(shared):
    block = shared.empty(16)
    worker = Worker(block)
    assert worker(list.pop).address == block.address
    worker.kill()


def refusal(kept):
    with pytest.raises(RuntimeError) as raised:
        kept[0].empty(1)
    return str(raised.value)


def test_a_child_cannot_allocate_over_its_parent(shared):
    worker = Worker(shared)
    assert "fork" in worker(refusal)
    worker.kill()


def is_mapped(_, address):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if " rw" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("inherit", [True, False])
def test_a_private_arena_can_be_kept_from_children(inherit):
    block = Arena("2M", inherit=inherit).empty(8)
    worker = Worker(block)
    assert worker(is_mapped, block.address) == inherit
    assert worker(list.clear) is None
    worker.kill()


def test_threads_of_a_worker_share_its_connection(shared):
    worker = Worker()
    assert worker(load_on_threads, [pickle.dumps(fill(shared.empty(1), n)) for n in range(200)]) == [*range(200)]
    assert comes_back(shared)
    worker.kill()


def load_on_threads(_, pickles):
    seen = []

    def read(mine):
        seen.extend([bytes(pickle.loads(pickled))[0] for pickled in mine])

    threads = [threading.Thread(target=read, args=(pickles[n::4],)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return sorted(seen)


def test_a_pickle_that_outlives_its_owner_says_so(python):
    pickled = python("""
        import pickle, rdma_heap, sys
        sys.stdout.buffer.write(pickle.dumps(rdma_heap.Arena("2M", shared=True).zeros(8)))
    """)
    with pytest.raises(pickle.UnpicklingError, match="has ended.*numpy.asarray"):
        pickle.loads(pickled)


@pytest.mark.parametrize("request_", [b"hello", _lender.REQUEST.pack(bytes(16), _lender.Verb.CLAIM, 1, 0, 1)])
def test_a_process_without_a_pickle_gets_nothing_and_stops_nobody(shared, request_):
    worker, pickled = Worker(), pickle.dumps(shared.zeros(8))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(_sharing.address().name)
        connection.send(request_)
        assert socket.recv_fds(connection, 100, 1)[:2] == (b"", [])
    worker(load, pickled)
    assert worker(total) == 0
    worker.kill()


def footprint(kept):
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:")


def test_a_worker_that_has_let_go_keeps_no_descriptor_or_mapping(shared):
    worker = Worker()
    before = worker(footprint)
    worker(list.extend, [shared.empty(8) for _ in range(100)])
    assert worker(footprint) == (before[0] + 1, before[1] + 1)
    worker(list.clear)
    assert worker(footprint) == before
    worker.kill()
