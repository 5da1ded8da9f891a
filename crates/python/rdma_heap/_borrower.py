"""The worker's side of sharing: a connection to a block's owner, which lasts while this process has any of its blocks."""

import contextlib
import errno
import itertools
import os
import pickle
import socket
import threading

from ._lender import REPLY, REQUEST, Address, Verb


class Link:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.numbers = itertools.count(1)
        self._process = os.getpid()
        self._asking = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)
        try:
            self._socket.connect(address.name)
        except ConnectionError:
            raise self._owner_has_gone() from None

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()

    def _owner_has_gone(self) -> Exception:
        return pickle.UnpicklingError(
            f"this block's owner, process {self.address.process}, has ended, or is on another machine or in another "
            "network namespace. A block is pickled by reference: to store or send a copy, pickle numpy.asarray(block)."
        )

    def _send(self, verb: Verb, number: int, serial: int = 0, ticket: int = 0) -> None:
        self._socket.send(REQUEST.pack(self.address.secret, verb, number, serial, ticket), socket.MSG_NOSIGNAL)

    def ask(self, verb: Verb, number: int, serial: int, ticket: int = 0) -> tuple[int, int, list[int]]:
        """Gives the reply's two figures, and the descriptors that came with it."""
        with self._asking:
            try:
                self._send(verb, number, serial, ticket)
                status, first, second, files = self._receive(number)
            except ConnectionError:
                raise self._owner_has_gone() from None
        if status == errno.ENOENT:
            raise pickle.UnpicklingError(
                "this pickle has been loaded before, and its block has been freed since. Pickle a block once for each "
                "load, or keep it in its owner until the last."
            )
        if status:
            raise OSError(status, f"process {self.address.process} cannot send its arena: {os.strerror(status)}")
        return first, second, files

    def _receive(self, number: int) -> tuple[int, int, int, list[int]]:
        while True:
            reply, files, _, _ = socket.recv_fds(self._socket, REPLY.size, 1)
            if not reply:
                raise ConnectionResetError
            answered, status, first, second = REPLY.unpack(reply)
            if answered == number:
                return status, first, second, files
            # It answers a request that Ctrl-C cut short.
            for file in files:
                os.close(file)

    def release(self, number: int) -> None:
        """Takes no lock, since the collector may call it in the middle of `ask`."""
        # A forked child shares the connection, but the lease is its parent's.
        if self._process == os.getpid():
            with contextlib.suppress(ConnectionError):
                self._send(Verb.RELEASE, number)


class Lease:
    """The owner does not reuse the block while this lives."""

    def __init__(self, link: Link, serial: int) -> None:
        self.link, self.serial, self.number = link, serial, next(link.numbers)

    def __del__(self) -> None:
        self.link.release(self.number)
