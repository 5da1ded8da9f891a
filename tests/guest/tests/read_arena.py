"""Reads a buffer of another process's shared arena in place, with the standard library alone.

Standard input is the arena's file, and standard output a socket to its owner. The buffer is looked up once. Then, for
each byte that the owner sends, the answer is whatever that one view shows.
"""

import mmap
import socket
import sys

MAP_NORESERVE = 0x4000

offset, length = map(int, sys.argv[1:])
arena = mmap.mmap(0, 0, flags=mmap.MAP_SHARED | MAP_NORESERVE, prot=mmap.PROT_READ)
value = memoryview(arena)[offset : offset + length]

owner = socket.socket(fileno=1)
while owner.recv(1):
    owner.sendall(value)
owner.detach()
