import subprocess
import sys
import textwrap

import pytest
import rdma_heap


@pytest.fixture
def arena():
    return rdma_heap.Arena("8M")


@pytest.fixture
def shared():
    return rdma_heap.Arena("8M", shared=True)


@pytest.fixture
def python():
    """Runs a program in a new interpreter, which must succeed in silence, and gives what it printed."""

    def run(program, given=b""):
        command = [sys.executable, "-X", "dev", "-c", textwrap.dedent(program)]
        done = subprocess.run(command, input=given, capture_output=True, timeout=120, check=False)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return done.stdout

    return run
