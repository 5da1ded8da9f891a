"""Times an array from an arena beside `numpy.empty` with a registration. Run nothing else meanwhile.

A registration here is an io_uring fixed buffer: a real long-term pin, without the command that a NIC would add.
"""

import ctypes
import os
import statistics
import struct
import time
from collections.abc import Callable

import numpy
import rdma_heap

IO_URING_SETUP, IO_URING_REGISTER = 425, 427
REGISTER_BUFFERS2, REGISTER_BUFFERS_UPDATE, SPARSE = 15, 16, 1
SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20, "64 MiB": 64 << 20}
ROUNDS, SECONDS = 9, 0.02


class Ring:
    """An io_uring with two slots for buffers."""

    def __init__(self) -> None:
        self.syscall = ctypes.CDLL(None, use_errno=True).syscall
        self.fd = self.call(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
        self.call(IO_URING_REGISTER, self.fd, REGISTER_BUFFERS2, struct.pack("II24x", 2, SPARSE), 32)
        self.iovec = (ctypes.c_size_t * 2)()
        self.updates = [struct.pack("IIQQII", slot, 0, ctypes.addressof(self.iovec), 0, 1, 0) for slot in (0, 1)]

    def call(self, *arguments: object) -> int:
        result: int = self.syscall(*arguments)
        if result < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"io_uring: {os.strerror(code)}. It must be enabled, with `ulimit -l` above 256 MiB.")
        return result

    def pin(self, slot: int, address: int, length: int) -> None:
        self.iovec[0], self.iovec[1] = address, length
        self.call(IO_URING_REGISTER, self.fd, REGISTER_BUFFERS_UPDATE, self.updates[slot], 32)


def microseconds(work: Callable[[], object]) -> float:
    """The time for one call, of this thread's CPU, so that a busy machine changes it less."""
    calls, start = 0, time.thread_time()
    while (spent := time.thread_time() - start) < SECONDS:
        for _ in range(1 + calls):
            work()
        calls += 1 + calls
    return spent / calls * 1e6


def row(ring: Ring, arena: rdma_heap.Arena, size: int, is_filled: bool) -> list[float]:
    """Each way gets an array that is ready to send, and drops it."""

    def plain() -> None:
        array = numpy.empty(size, "uint8")
        if is_filled:
            array.fill(1)

    def registered() -> None:
        array = numpy.empty(size, "uint8")
        if is_filled:
            array.fill(1)
        ring.pin(1, array.ctypes.data, size)
        ring.pin(1, 0, 0)

    def block() -> None:
        array = numpy.asarray(arena.empty(size))
        if is_filled:
            array.fill(1)

    def hooked() -> float:
        with arena.numpy():
            return microseconds(plain)

    rounds = [(microseconds(block), hooked(), microseconds(registered), microseconds(plain)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def main() -> None:
    ring, arena = Ring(), rdma_heap.Arena("128M")
    (whole,) = arena.ranges()
    ring.pin(0, whole.address, whole.length)
    print(f"Microseconds, the median of {ROUNDS} rounds, with NumPy {numpy.__version__}.\n")
    print("| Array | `arena.empty` | `with arena.numpy()` | `numpy.empty`, registered | `numpy.empty` alone |")
    print("|---|---|---|---|---|")
    for is_filled in False, True:
        for name, size in SIZES.items():
            block, hooked, registered, plain = row(ring, arena, size, is_filled)
            ours = " | ".join(f"{taken:.1f} ({taken / registered:.2g})" for taken in (block, hooked))
            print(f"| {name}{', filled' * is_filled} | {ours} | {registered:.1f} | {plain:.1f} |")


if __name__ == "__main__":
    main()
