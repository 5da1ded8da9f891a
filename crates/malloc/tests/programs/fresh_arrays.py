"""Two ranks exchange 40 new NumPy arrays, and check each. It knows nothing of rdma-heap."""

import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
peer, kept = 1 - world.rank, []
for step in range(40):
    length = 32768 + 800 * step
    sent, received = numpy.arange(length, dtype="f8") + world.rank, numpy.empty(length)
    world.Sendrecv(sent, peer, recvbuf=received, source=peer)
    assert (received == numpy.arange(length) + peer).all()
    kept = kept[-8:] + [received]
total = world.reduce(sum(array.sum() for array in kept))
if world.rank == 0:
    print("result", total)
