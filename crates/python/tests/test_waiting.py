"""A full arena, and a long start."""

import math
import os
import pty
import signal
import subprocess
import sys
import termios
import threading
from pathlib import Path

import pytest
from rdma_heap import Arena

MIB = 1 << 20


def test_a_full_arena_gives_its_figures():
    arena = Arena("8M", name="tier")
    _held = arena.empty(6 * MIB)
    with pytest.raises(MemoryError, match='"tier" has no room for 4 MiB: its blocks take 6 MiB of 8 MiB.*timeout='):
        arena.empty(4 * MIB)
    with pytest.raises(MemoryError, match="4 MiB after 0.2 s: its blocks take 6 MiB of 8 MiB"):
        arena.empty(4 * MIB, timeout=0.2)
    assert arena.stats().refusals == 2


def test_what_can_never_fit_does_not_wait(arena):
    with pytest.raises(MemoryError, match="9 MiB"):
        arena.empty(9 * MIB, timeout=math.inf)


def test_a_wait_lets_the_thread_that_will_free_run(arena):
    held = [arena.empty(8 * MIB)]
    threading.Timer(0.1, held.clear).start()
    assert arena.empty(8 * MIB, timeout=60).nbytes == 8 * MIB
    assert arena.stats().refusals == 0


def test_ctrl_c_ends_a_wait(arena):
    held = arena.empty(8 * MIB)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        arena.empty(1, timeout=math.inf)
    signal.signal(signal.SIGINT, before)
    del held
    assert arena.empty(8 * MIB).nbytes == 8 * MIB


# A driver that takes as long to start as the test likes, whatever the machine's speed.
SLOW_DRIVER = """
#define cuInit start_at_once
#include "stand_in.c"
#undef cuInit
int cuInit(unsigned flags) { char byte; write(1, "started", 7); return read(0, &byte, 1); }
"""


@pytest.fixture
def start(tmp_path):
    sources = Path(__file__).parents[3] / "tests/devices/src"
    compile = ["cc", "-w", "-I", sources, "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile, input=SLOW_DRIVER.encode(), check=True)
    program = """
import os, rdma_heap, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    rdma_heap.Arena("4M", cuda=0)
except KeyboardInterrupt:
    os._exit(42)
"""
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "TERM": "xterm"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return lambda stderr: subprocess.Popen([sys.executable, "-c", program], stderr=stderr, env=environment, **pipes)


def test_a_long_start_shows_a_bar_on_a_terminal_and_ctrl_c_ends_it(start):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with start(terminal) as process, start(subprocess.PIPE) as logged:
        os.close(terminal)
        assert logged.stdout.read(7) == b"started"
        shown = b""
        while shown.count(b"of 4.00 MiB") < 15:
            shown += os.read(screen, 4096)
        for each in process, logged:
            each.send_signal(signal.SIGINT)
            assert each.wait(60) == 42
        assert b"rdma-heap: taking pages" in shown and logged.stderr.read() == b""
    os.close(screen)
