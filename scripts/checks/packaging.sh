# shellcheck shell=bash
# What the checks of wheels and installs share. They need support.sh, and an empty folder named by `out`.

# new_python NAME PACKAGE...: makes the environment $out/NAME, and has pip install these there.
new_python() {
    # shellcheck disable=SC2154
    python3 -m venv --without-pip "$out/$1"
    "$out/pip/bin/pip" --python "$out/$1/bin/python" install --quiet --disable-pip-version-check --no-compile "${@:2}"
}

# expect_usable NAME: outside the checkout, that environment runs the manual's examples, and a program on our malloc.
expect_usable() {
    local outside=(env -C / "PATH=$out/$1/bin:/usr/bin:/bin")
    expect '^ran [1-9]' -- "${outside[@]}" python "$PWD/crates/python/tests/manual.py" "$PWD"/{README.md,docs/python.md}
    expect "$out/$1/lib/librdma_heap_malloc.so" '^in the heap$' -- "${outside[@]}" rdma-heap run --malloc python -c '
import ctypes, numpy, os, rdma_heap
heap = ctypes.CDLL(None)
heap.rdma_heap_base.restype = heap.rdma_heap_size.restype = ctypes.c_size_t
assert 0 <= numpy.ones(1 << 20).ctypes.data - heap.rdma_heap_base() < heap.rdma_heap_size()
assert not numpy.asarray(rdma_heap.Arena("2M").zeros(1000)).any()
print(os.environ["LD_PRELOAD"], "in the heap", sep="\n")'
}

# expect_found FOLDER PREFIX [OPTION...]: a CMake project builds against that install, in $out/FOLDER.
expect_found() {
    expect -- cmake -S packaging/tests -B "$out/$1" "-DCMAKE_PREFIX_PATH=$2" "${@:3}"
    expect -- cmake --build "$out/$1"
    expect 'NEEDED.*librdma_heap_malloc.so.0' -- readelf -d "$out/$1/unaware"
}

# In the guest: has a transport, nixl or mooncake, move arrays over Soft-RoCE, with the environment of this NAME.
expect_transport() {
    # NIXL's wheel has a libibverbs of its own, with no Soft-RoCE.
    SHOW=1 expect "$1: 1000 arrays right.*, 0 after" -- env LD_PRELOAD=libibverbs.so.1 MC_GID_INDEX=1 MC_LOG_LEVEL=ERROR \
        OPENBLAS_NUM_THREADS=1 "$out/$2/bin/python" crates/python/tests/transports.py "$1"
}
