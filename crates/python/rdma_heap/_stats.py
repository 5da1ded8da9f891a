"""The memory view. Sizes are in bytes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from . import _native


class Usage(NamedTuple):
    """A number of bytes now, and the most that it has been."""

    current: int
    peak: int


@dataclass(frozen=True)
class ArenaStats:
    """An arena at one moment."""

    name: str
    size: int
    in_use: Usage
    """In blocks, each rounded up to its size class. Those that wait for a worker or a GPU count too."""
    refusals: int
    """The allocations that failed or timed out."""


@dataclass(frozen=True)
class Stats:
    """All of this process's arenas at one moment. It prints as a table.

    The table has only our own registrations, and not a transport's. Its column `refused` counts each time that an
    allocation found the arena full, even one that then waited and succeeded.
    """

    in_use: Usage
    committed: Usage
    """Mapped, whether in use or not."""
    huge: Usage | None
    """On huge pages by the kernel's count, where it can be asked."""
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return self._table


def stats() -> Stats:
    """Where the memory is. It asks the kernel about huge pages, so in a loop use `Arena.stats`."""
    in_use, committed, huge, table = _native.stats()
    return Stats(Usage(*in_use), Usage(*committed), Usage(*huge) if huge else None, table)
