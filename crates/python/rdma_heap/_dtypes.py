"""The types of element, and the ways in which users name them."""

import difflib
import functools
import sys
from typing import NamedTuple


class DType(NamedTuple):
    name: str
    itemsize: int
    dlpack_code: int
    format: str
    """For the buffer protocol. A type that it lacks is given as unsigned integers with the same bits."""


DTYPES = {
    dtype.name: dtype
    for dtype in [
        DType("bool", 1, 6, "?"),
        DType("int8", 1, 0, "b"),
        DType("int16", 2, 0, "h"),
        DType("int32", 4, 0, "i"),
        DType("int64", 8, 0, "l"),
        DType("uint8", 1, 1, "B"),
        DType("uint16", 2, 1, "H"),
        DType("uint32", 4, 1, "I"),
        DType("uint64", 8, 1, "L"),
        DType("float16", 2, 2, "e"),
        DType("float32", 4, 2, "f"),
        DType("float64", 8, 2, "d"),
        DType("complex64", 8, 5, "Zf"),
        DType("complex128", 16, 5, "Zd"),
        DType("bfloat16", 2, 4, "H"),
        DType("float8_e4m3fn", 1, 10, "B"),
        DType("float8_e4m3fnuz", 1, 11, "B"),
        DType("float8_e5m2", 1, 12, "B"),
        DType("float8_e5m2fnuz", 1, 13, "B"),
    ]
}

# "float" is left out: it has 32 bits in PyTorch and 64 in NumPy.
ALIASES: dict[object, str] = {
    bool: "bool",
    int: "int64",
    float: "float64",
    complex: "complex128",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
}


@functools.lru_cache(typed=True)
def dtype_of(given: object) -> DType:
    """Understands a name, a type of Python's, and a dtype of NumPy's or PyTorch's."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(given, type) and issubclass(given, numpy.generic):
        given = numpy.dtype(given)
    # A NumPy dtype of the other byte order prints as ">f4", and so is refused.
    name = str(given).strip().lower().removeprefix("torch.")
    name = ALIASES.get(given if isinstance(given, type) else name, name)
    if name in DTYPES:
        return DTYPES[name]
    nearest = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name[:40], DTYPES, 1))
    raise TypeError(f"a block cannot hold {given!r}.{nearest} The types are {', '.join(DTYPES)}.")
