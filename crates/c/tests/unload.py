"""Loads a library late, then unloads it while a thread that used it lives on."""
import _ctypes
import ctypes
import faulthandler
import os
import sys
import threading
import time

faulthandler.dump_traceback_later(120, exit=True)
loaded, used, unloaded = threading.Event(), threading.Event(), threading.Event()
blocks = []


def use():
    loaded.wait()
    blocks.extend(library.rdma_heap_alloc(ctypes.c_size_t(size), ctypes.c_size_t(0)) for size in (64, 1 << 20, -1))
    library.rdma_heap_free(ctypes.c_void_p(blocks[0]))
    used.set()
    unloaded.wait()


# The thread is older than the library, so its thread-local storage has no room set aside.
thread = threading.Thread(target=use, daemon=True)
thread.start()
library = ctypes.CDLL(sys.argv[1])
library.rdma_heap_alloc.restype = ctypes.c_void_p
loaded.set()
used.wait()
assert blocks[0] and blocks[1] and not blocks[2], blocks
_ctypes.dlclose(library._handle)
unloaded.set()
# `join` would return before the thread's destructors have run.
while os.path.exists(f"/proc/self/task/{thread.native_id}"):
    time.sleep(0.01)
ctypes.memset(blocks[1], 1, 1 << 20)
