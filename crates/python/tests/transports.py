"""In the guest: NIXL or Mooncake reads 1,000 fresh arrays from another process, and registers nothing to do it.

transports.py nixl|mooncake
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy
import rdma_heap

ARRAYS, BATCH = 1000, 25


class Nixl:
    def __init__(self, name, arena):
        import nixl

        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=True))
        self.agent.register_memory(arena.ranges(), "DRAM")
        self.card = self.agent.get_agent_metadata()

    def meet(self, card):
        self.peer = self.agent.add_remote_agent(card)

    def read(self, ours, theirs, lengths):
        local, remote = (
            self.agent.get_xfer_descs([(address, length, 0) for address, length in zip(side, lengths)], "DRAM")
            for side in (ours, theirs)
        )
        transfer = self.agent.initialize_xfer("READ", local, remote, self.peer)
        state = self.agent.transfer(transfer)
        while state == "PROC":
            time.sleep(0.002)
            state = self.agent.check_xfer_state(transfer)
        assert state == "DONE"
        self.agent.release_xfer_handle(transfer)


class Mooncake:
    def __init__(self, name, arena):
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "rxe0") == 0
        for part in arena.ranges():
            assert self.engine.register_memory(part.address, part.length) == 0
        self.card = f"127.0.0.1:{self.engine.get_rpc_port()}"

    def meet(self, card):
        self.peer = card

    def read(self, ours, theirs, lengths):
        assert self.engine.batch_transfer_sync_read(self.peer, ours, theirs, lengths) == 0


def registrations():
    return int(Path("/sys/kernel/tracing/kprobe_profile").read_text().split()[1])


def packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


def contents(number):
    """From 8 to 40 KiB, and unlike any other."""
    return numpy.arange(2048 + number * 7919 % 8192, dtype="int32") + (number << 16)


def offer(kind, pipe):
    arena = rdma_heap.Arena("16M")
    transport = kind("offers", arena)
    pipe.send(transport.card)
    while numbers := pipe.recv():
        with arena.numpy():
            arrays = [contents(number) for number in numbers]
        pipe.send([array.ctypes.data for array in arrays])


def main(name):
    kind, at_first = {"nixl": Nixl, "mooncake": Mooncake}[name], registrations()
    context = multiprocessing.get_context("fork")
    pipe, theirs = context.Pipe()
    other = context.Process(target=offer, args=(kind, theirs), daemon=True)
    other.start()
    theirs.close()
    arena = rdma_heap.Arena("16M", shared=True)
    transport = kind("reads", arena)
    transport.meet(pipe.recv())

    def fetch(numbers):
        pipe.send(numbers)
        wanted = [contents(number) for number in numbers]
        blocks = [arena.zeros(array.shape, array.dtype) for array in wanted]
        transport.read([block.address for block in blocks], pipe.recv(), [block.nbytes for block in blocks])
        return sum(numpy.array_equal(block, array) for block, array in zip(blocks, wanted))

    # The first transfer makes the connection.
    assert fetch([ARRAYS]) == 1
    started, packets_before = registrations(), packets()
    right = sum(fetch(range(first, first + BATCH)) for first in range(0, ARRAYS, BATCH))
    later, carried = registrations() - started, packets() - packets_before
    print(
        f"{name}: {right} arrays right in {carried} packets; {started - at_first} registrations to start, {later} after"
    )
    pipe.send(None)
    other.join()
    # With too few packets, the data went some other way.
    assert (right, later) == (ARRAYS, 0) and started > at_first and carried > 2 * ARRAYS


if __name__ == "__main__":
    main(sys.argv[1])
    if sys.argv[1] == "nixl":
        # Its wheel has a libnl too. With the system's preloaded for Soft-RoCE, that library's destructor crashes.
        sys.stdout.flush()
        os._exit(0)
