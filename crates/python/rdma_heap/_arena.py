"""`Arena`, and the checks of its arguments."""

import contextlib
import importlib
import numbers
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NoReturn, SupportsIndex

from . import _native, _numpy, _sharing
from ._block import Block, Shape, shape_of
from ._dtypes import dtype_of
from ._stats import ArenaStats, Usage

Size = SupportsIndex | float | str


class Range(NamedTuple):
    """Memory for a transport to register. The fields are those of NIXL's descriptors."""

    address: int
    length: int
    device: int
    """The GPU's number, or 0 for the host's memory."""
    meta: str = ""


def _bytes(what: str, given: Size) -> int:
    if isinstance(given, str):
        size = _native.parse_size(given)
    elif isinstance(given, float) and abs(given) < sys.maxsize:
        size = int(given)
    elif isinstance(given, SupportsIndex) and not isinstance(given, bool):
        size = operator.index(given)
    else:
        raise TypeError(f"{what} is a number of bytes or a text such as '64G', not {given!r}")
    if not 0 < size <= sys.maxsize:
        raise ValueError(f"{what} must be above zero and below 2**63 bytes, and is {given!r}")
    return size


def _number(what: str, given: object) -> int:
    # True would be number 1.
    if not isinstance(given, numbers.Integral) or isinstance(given, bool) or not 0 <= int(given) < 1 << 31:
        raise ValueError(f"{what} is a number from 0, as in {what}=0, not {given!r}")
    return int(given)


def _gpu(what: str, given: object) -> int | None:
    """Understands 0, "cuda:0", and PyTorch's devices, which print so."""
    if given is None or str(given) == "cpu":
        return None
    named = re.fullmatch(r"(?:cuda:)?([0-9]{1,9})", str(given).strip())
    if not named:
        raise ValueError(f"{what} names one GPU, as in {what}=0 or {what}='cuda:0', not {given!r}")
    return int(named[1])


class Arena:
    """Memory whose pages and addresses never change, so that a transport registers it once.

    All of it is taken at once, and it goes when the arena and all its blocks have been dropped.

    Args:
        size: Bytes, or a text such as "64G". Units are binary. It is rounded up to whole huge pages.
        shared: Puts it in a file that workers can map, so that its blocks pickle by reference.
        cuda: Pins it for all the GPUs, through the one with this number.
        device: Puts it in the memory of this GPU, such as "cuda:0", and not in the host's.
        block_size: Makes every block this large, rounded up to 4 KiB, and packs them with no other waste.
        name: Names it in errors and statistics.
        pages: "auto", "transparent" or "base", or "2M" or "1G" from the hugetlb pool.
        numa_node: The NUMA node to take its pages from.
        inherit: With False, forked children do not get its memory, and crash if they touch it. `fork` copies a private
            arena at once if it is pinned or registered, and this spares that.
        progress: Whether a long start shows a bar, if standard error is a terminal.
    """

    def __init__(
        self,
        size: Size,
        *,
        shared: bool = False,
        cuda: object = None,
        device: object = None,
        block_size: Size | None = None,
        name: str | None = None,
        pages: Literal["auto", "transparent", "base", "2M", "1G"] | None = None,
        numa_node: int | None = None,
        inherit: bool = True,
        progress: bool = True,
    ) -> None:
        self._gpu = _gpu("device", device)
        if self._gpu is not None and (shared or (cuda, pages, numa_node) != (None, None, None)):
            raise ValueError("shared, cuda, pages and numa_node are for the host's memory, and cannot go with device")
        if shared and not inherit:
            raise ValueError("inherit=False is for a private arena. `fork` never copies a shared one.")
        self._shared = bool(shared)
        self._pool = _native.Pool(
            _bytes("size", size),
            name,
            _sharing.address() if shared else None,
            None if block_size is None else _bytes("block_size", block_size),
            pages,
            None if numa_node is None else _number("numa_node", numa_node),
            _gpu("cuda", cuda),
            self._gpu,
            bool(inherit),
            bool(progress),
        )

    def empty(self, shape: Shape, dtype: object = "uint8", *, timeout: float | None = None) -> Block:
        """A block that holds whatever was there before.

        `dtype` is a name such as "bfloat16", or a dtype of NumPy's or PyTorch's.

        Raises:
            MemoryError: If there is no room. With a `timeout` in seconds, which may be `math.inf`, it first waits that
                long for a block to be dropped.
        """
        return self._block(shape, dtype, False, timeout)

    def zeros(self, shape: Shape, dtype: object = "uint8", *, timeout: float | None = None) -> Block:
        """Like `empty`, and filled with zeros."""
        return self._block(shape, dtype, True, timeout)

    def _block(self, shape: Shape, dtype: object, zeroed: bool, timeout: float | None) -> Block:
        element = dtype_of(dtype)
        lengths, nbytes = shape_of(shape, element)
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds from 0 to math.inf, not {timeout!r}")
        try:
            memory = self._pool.take(nbytes, zeroed, timeout or 0)
        except MemoryError as error:
            self._name_other_holders(error)
            raise
        return Block(memory, lengths, element)

    def _name_other_holders(self, error: MemoryError) -> None:
        if self._shared and (held := _sharing.held_for_others(self._pool)):
            error.add_note(
                f"{_native.format_size(held)} of it is held for other processes: blocks that a worker has, that are in "
                "a pickle which has not been loaded, or that were alive when a running worker was forked."
            )

    def ranges(self) -> list[Range]:
        """All of its memory, for a transport to register. Keep the arena for as long as that is registered."""
        return [Range(address, length, self._gpu or 0) for address, length in self._pool.ranges()]

    @contextlib.contextmanager
    def numpy(self) -> Iterator[None]:
        """Inside `with arena.numpy():`, the arrays that NumPy makes on this thread or task are in the arena.

        They stay valid afterwards. Temporary results count too.
        """
        if self._gpu is not None:
            raise TypeError(f"NumPy cannot use an arena on cuda:{self._gpu}. Make one with cuda={self._gpu} for it.")
        try:
            with _numpy.allocating_from(self._pool):
                yield
        except MemoryError as error:
            error.add_note(f"NumPy was allocating from {self!r}.")
            self._name_other_holders(error)
            raise

    def torch_allocator(self) -> Any:
        """A `CUDAPluggableAllocator` for a `torch.cuda.MemPool`, whose tensors are then in this arena on a GPU.

        The arena then serves that GPU, and lives, until another takes its place.
        """
        self._pool.serve_torch()
        allocator = importlib.import_module("torch").cuda.memory.CUDAPluggableAllocator
        return allocator(_native.__file__, "rdma_heap_python_alloc", "rdma_heap_python_free")

    def stats(self) -> ArenaStats:
        """Its figures now."""
        name, size, in_use, refusals = self._pool.stats()
        return ArenaStats(name, size, Usage(*in_use), refusals)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an arena stays in the process that made it. Make it with shared=True, and send its blocks.")

    def __repr__(self) -> str:
        stats = self.stats()
        in_use, size = _native.format_size(stats.in_use.current), _native.format_size(stats.size)
        return f"<rdma_heap.Arena {stats.name!r}, {in_use} of {size} in use>"
