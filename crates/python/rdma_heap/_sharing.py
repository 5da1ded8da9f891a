"""How a shared arena's blocks reach other processes: in a pickle, or by `fork`.

Either way, the owner does not reuse a block while another process has it.
"""

import errno
import os
import socket
import threading
import weakref
from typing import NamedTuple

from . import _native
from ._borrower import Lease, Link
from ._lender import Address, Lender, Verb
from ._native import Mapping, Memory, Pool, Tensor


class Ticket(NamedTuple):
    """What a pickle has in place of a block's bytes."""

    owner: Address
    serial: int
    number: int


_lender = Lender()
# The shared blocks that the program itself has. Memory that is only held for other processes is not among them, or
# workers whose lives overlap would hand it on for ever.
_blocks: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_links: weakref.WeakValueDictionary[Address, Link] = weakref.WeakValueDictionary()
# By the device and inode of the arena's file.
_mappings: weakref.WeakValueDictionary[tuple[int, int], Mapping] = weakref.WeakValueDictionary()
# The child's end of a socket, from just before a fork until just after it.
_forking = threading.local()


def address() -> Address:
    """This process's, which a shared arena keeps so that a forked child can find the owner."""
    return _lender.address


def enrol(block: Tensor) -> None:
    _blocks[id(block)] = block


def held_for_others(pool: Pool) -> int:
    return sum(memory.nbytes for memory in _lender.held() if memory.pool is pool)


def _link_to(owner: Address) -> Link:
    return _links.get(owner) or _links.setdefault(owner, Link(owner))


def lend(memory: Memory) -> Ticket:
    if isinstance(lease := memory.lease, Lease):
        owner, serial = lease.link.address, lease.serial
    else:
        assert memory.pool is not None and isinstance(memory.pool.owner, Address)
        owner, serial = memory.pool.owner, memory.serial
    if owner == _lender.address:
        return Ticket(owner, serial, _lender.lend(memory))
    link = _link_to(owner)
    return Ticket(owner, serial, link.ask(Verb.LEND, next(link.numbers), serial)[0])


def claim(ticket: Ticket) -> Memory:
    if ticket.owner == _lender.address and (own := _lender.redeem(ticket.serial, ticket.number)):
        return own
    # The lease comes first, so that it is given back whatever fails later.
    lease = Lease(_link_to(ticket.owner), ticket.serial)
    offset, nbytes, files = lease.link.ask(Verb.CLAIM, lease.number, ticket.serial, ticket.number)
    if not files:
        raise OSError(errno.EMFILE, "no descriptor is left for a shared arena's file. Raise `ulimit -n`.")
    try:
        status = os.fstat(files[0])
        file = status.st_dev, status.st_ino
        mapping = _mappings.get(file) or _mappings.setdefault(file, Mapping(files[0]))
    finally:
        os.close(files[0])
    return mapping.memory(offset, nbytes, lease)


def _before_fork() -> None:
    """The child will have every block that is alive now, so they are held until it ends or calls `exec`."""
    # `valuerefs` is one step, so other threads may allocate meanwhile.
    blocks = [block._memory for reference in _blocks.valuerefs() if (block := reference())]
    blocks += _native.numpy_memory()
    if blocks:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        _lender.hold_for(ours, blocks)
        _forking.end = theirs.detach()


def _in_parent() -> None:
    if (end := vars(_forking).pop("end", None)) is not None:
        os.close(end)


def _in_child() -> None:
    global _lender
    # Its end of the socket stays open for life, and is inherited by its own children.
    vars(_forking).pop("end", None)
    _lender.abandon()
    _lender = Lender()
    _links.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
