"""`Block`, which is what an arena gives out."""

import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self, SupportsIndex

from . import _native, _sharing
from ._dtypes import DTYPES, DType

Shape = SupportsIndex | Iterable[SupportsIndex]

# The limit of the buffer protocol, and of NumPy.
MOST_DIMENSIONS = 64
DLPACK_CPU, DLPACK_CUDA = 1, 2


def shape_of(given: Any, dtype: DType) -> tuple[tuple[int, ...], int]:
    """Checks a shape, and gives it with its size in bytes."""
    try:
        shape = tuple(map(operator.index, given if hasattr(given, "__iter__") else (given,)))
    except TypeError:
        raise TypeError(f"a shape is a whole number or a tuple of them, not {given!r}") from None
    if len(shape) > MOST_DIMENSIONS:
        raise ValueError(f"a block has at most {MOST_DIMENSIONS} dimensions, not {len(shape)}")
    if shape and min(shape) < 0:
        raise ValueError(f"the shape {shape} has a negative length")
    nbytes = math.prod(shape) * dtype.itemsize
    if (nbytes or math.prod(filter(None, shape)) * dtype.itemsize) > sys.maxsize:
        raise MemoryError(f"a block of {shape} {dtype.name} is larger than any machine's memory")
    return shape, nbytes


class Block(_native.Tensor):
    """An array in an arena, from `Arena.empty` or `Arena.zeros`.

    Use it through `numpy.asarray`, `torch.from_dlpack`, `pyarrow.py_buffer` or `memoryview`, none of which copies.
    It goes back to its arena when it and all such views have been dropped.

    A block of a shared arena pickles by reference, for a process on this machine to load while this one lives.
    """

    __slots__ = ("__weakref__", "_dtype")
    _dtype: DType

    def __new__(cls, memory: _native.Memory, shape: tuple[int, ...], dtype: DType) -> Self:
        block = super().__new__(cls, memory, shape, dtype.itemsize, dtype.dlpack_code, dtype.format)
        block._dtype = dtype
        if memory.offset is not None:
            _sharing.enrol(block)
        return block

    @property
    def dtype(self) -> str:
        """The name of its type, such as "bfloat16"."""
        return self._dtype.name

    @property
    def address(self) -> int:
        """Where it begins in this process, which is a multiple of 64. An address does not keep the block alive."""
        return self._memory.address

    def record_stream(self, stream: object) -> None:
        """Says that the GPU uses this block only on this stream, and on any others that are recorded.

        Once dropped, it is reused as soon as those streams have done the work that they had then. With none recorded,
        it waits for all the work of every GPU. `stream` is one of PyTorch's or CuPy's, or a `CUstream` as a number.
        A default stream stands for that of every GPU.
        """
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        else:
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 1 << 64:
            raise TypeError(f"{stream!r} is not a CUDA stream. Pass one such as torch.cuda.current_stream().")
        self._memory.record_stream(handle, stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._memory.gpu
        return (DLPACK_CPU, 0) if gpu is None else (DLPACK_CUDA, gpu)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # We never leave work on a stream, so the consumer's has nothing to wait for.
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a block is exported only in place. Take it as it is, and then copy or move that.")
        return self._capsule(max_version is not None and max_version[0] >= 1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        # Without this, NumPy would hide the error for a block on a GPU, and make an array of one object.
        numpy = importlib.import_module("numpy")
        return (numpy.array if copy else numpy.asarray)(memoryview(self), dtype)

    def __reduce__(self) -> tuple[Callable[..., "Block"], tuple[object, ...]]:
        if self._memory.offset is None:
            raise TypeError(
                "only a block of a shared arena can be pickled. Use Arena(..., shared=True), "
                "or pickle numpy.asarray(block) to send a copy."
            )
        return load, (_sharing.lend(self._memory), self.shape, self.dtype)

    def __copy__(self) -> NoReturn:
        # The default goes through `__reduce__`, and would give the same memory again.
        raise TypeError("a block cannot copy itself. Take another from the arena, and copy the data into that.")

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__copy__()

    def __repr__(self) -> str:
        place = "" if self._memory.gpu is None else f" on cuda:{self._memory.gpu}"
        return f"<rdma_heap.Block {self.shape} {self.dtype} at {self.address:#x}{place}>"


def load(ticket: _sharing.Ticket, shape: tuple[int, ...], dtype: str) -> Block:
    return Block(_sharing.claim(ticket), shape, DTYPES[dtype])
