"""The owner's side of sharing: a thread that holds blocks for as long as other processes have them.

A pickle holds its block by a ticket. Loading it turns the ticket into a lease, which belongs to the loader's
connection. So the kernel ends the leases of a worker that dies, however it dies.
"""

import contextlib
import enum
import errno
import itertools
import os
import secrets
import selectors
import socket
import struct
import threading
import time
import weakref
from typing import NamedTuple

from ._native import Memory

# The secret, the verb, the request's number, which also names a lease, the block's serial number, and a ticket.
REQUEST = struct.Struct("16sBQQQ")
# The request's number and an errno. Then a ticket, or an offset and a length that come with the arena's file.
REPLY = struct.Struct("QIQQ")


class Verb(enum.IntEnum):
    CLAIM = 1
    RELEASE = 2
    LEND = 3


class Address(NamedTuple):
    """How to reach a lender. Anyone can list the names of abstract sockets, so it takes a secret too."""

    process: int
    name: str
    secret: bytes


class Lender:
    """There is one in each process. Its thread starts when the first block leaves."""

    def __init__(self) -> None:
        self.address = Address(os.getpid(), f"\0rdma-heap-{secrets.token_hex(8)}", secrets.token_bytes(16))
        self._lent: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()
        self._tickets: dict[int, Memory] = {}
        self._numbers = itertools.count(1)
        self._leases: dict[socket.socket, dict[int, Memory]] = {}
        self._starting = threading.RLock()
        self._running: tuple[selectors.EpollSelector, socket.socket] | None = None

    def _start(self) -> selectors.EpollSelector:
        with self._starting:
            if not self._running:
                listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                listener.bind(self.address.name)
                listener.listen(socket.SOMAXCONN)
                selector = selectors.EpollSelector()
                selector.register(listener, selectors.EVENT_READ)
                running = selector, listener
                threading.Thread(target=self._serve, args=running, name="rdma-heap-lender", daemon=True).start()
                self._running = running
            return self._running[0]

    def lend(self, memory: Memory) -> int:
        """Holds a block until the ticket that this gives is redeemed."""
        self._start()
        ticket = next(self._numbers)
        self._tickets[ticket] = self._lent[memory.serial] = memory
        return ticket

    def redeem(self, serial: int, ticket: int) -> Memory | None:
        """The block, if it is alive. A pickle may be loaded again for as long as anyone has the block."""
        return self._tickets.pop(ticket, None) or self._lent.get(serial)

    def hold_for(self, connection: socket.socket, blocks: list[Memory]) -> None:
        """Answers a connection, and holds these blocks until its other end is closed."""
        selector = self._start()
        # The program may have set a default timeout.
        connection.setblocking(True)
        self._lent.update((memory.serial, memory) for memory in blocks)
        self._leases[connection] = dict(enumerate(blocks))
        selector.register(connection, selectors.EVENT_READ)

    def held(self) -> set[Memory]:
        holders = [self._tickets, *self._leases.copy().values()]
        return {memory for holder in holders for memory in holder.copy().values()}

    def abandon(self) -> None:
        """For the copy in a forked child, whose open sockets would hide the death of the parent."""
        for connection in self._leases:
            connection.close()
        for file in self._running or ():
            file.close()
        self._leases.clear()
        self._tickets.clear()

    def _serve(self, selector: selectors.EpollSelector, listener: socket.socket) -> None:
        listener.setblocking(True)
        while True:
            for key, _ in selector.select():
                connection = key.fileobj
                assert isinstance(connection, socket.socket)
                if connection is listener:
                    self._accept(listener)
                elif not self._answer(connection):
                    selector.unregister(connection)
                    del self._leases[connection]
                    connection.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            self.hold_for(listener.accept()[0], [])
        except OSError:
            # Out of descriptors. The worker stays in the queue until one is free.
            time.sleep(0.05)

    def _answer(self, connection: socket.socket) -> bool:
        """Serves one request. False means that the connection has ended, or is a stranger's."""
        try:
            secret, verb, number, serial, ticket = REQUEST.unpack(connection.recv(REQUEST.size))
        except (OSError, struct.error):
            return False
        if not secrets.compare_digest(secret, self.address.secret):
            return False
        if verb == Verb.RELEASE:
            self._leases[connection].pop(number, None)
            return True
        try:
            memory = self.redeem(serial, ticket)
            if memory is None:
                raise OSError(errno.ENOENT, "the block has been freed")
            if verb == Verb.LEND:
                connection.send(REPLY.pack(number, 0, self.lend(memory), 0), socket.MSG_NOSIGNAL)
            else:
                assert memory.pool is not None
                self._leases[connection][number] = memory
                file = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", memory.pool.fileno()))
                connection.sendmsg([REPLY.pack(number, 0, memory.offset, memory.nbytes)], [file], socket.MSG_NOSIGNAL)
        except OSError as error:
            with contextlib.suppress(OSError):
                connection.send(REPLY.pack(number, error.errno, 0, 0), socket.MSG_NOSIGNAL)
        return True
