# shellcheck shell=bash
# What the checks share.

failures=0
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# The one folder whose files outlive the guest.
from_guest=$target/checks/from-guest

# Each selection of packages gives the heap other features, and so has cargo compile it again. The checks keep to three:
# the libraries and the command, each as scripts/install builds it, and all the rest together. The example that is left
# out needs MPI.
libraries=(-p rdma-heap-c -p rdma-heap-mpi -p rdma-heap-malloc)
tests_and_examples=(--workspace --exclude=rdma-heap-{c,mpi,malloc,mpi-example,cli,python,paths})

# built FOLDER KIND ARG...: runs `cargo build` with the ARGs, and prints the executables of that kind (bin, example
# or test) which the packages in FOLDER have.
built() {
    cargo build --locked "${@:3}" --message-format=json-render-diagnostics |
        jq -r --arg folder "$(realpath "$1")/" --arg kind "$2" \
            'select(.target.kind == [$kind] and (.manifest_path | startswith($folder))).executable' | sort
}

# The crate as the libraries were built with it, for `rustc --extern`.
rust_library() {
    cargo build --profile test --message-format=json "${libraries[@]}" 2>/dev/null | grep -oE '/[^"]*/librdma_heap-[0-9a-f]+\.rlib'
}

# Writes the public crates' documentation into $target/doc. Any warning is an error.
document() { RUSTDOCFLAGS='-D warnings' cargo doc --locked -p rdma-heap -p rdma-heap-mpi --all-features --no-deps; }

# in_guest COMMAND...: runs it with scripts/rdma-vm. Under scripts/test it is queued for scripts/shared-guest, which
# heeds only VM_NODES and VM_HUGEPAGES. So it must be a check's last step, but for `after_guest`.
in_guest() {
    local command=(env "CARGO_TARGET_DIR=$target" "$@")
    if [[ ${GUEST_QUEUE:-} ]]; then
        echo "${VM_HUGEPAGES:-256} ${command[*]@Q}" >"$GUEST_QUEUE/${VM_NODES:-1}/${0##*/}"
    else
        VM_OUT=$from_guest VM_TIMEOUT=${VM_TIMEOUT:-1800} scripts/rdma-vm "${command[@]}"
    fi
}

# after_guest COMMAND...: runs it on this machine, once the command of `in_guest` has run.
after_guest() {
    if [[ ${GUEST_QUEUE:-} ]]; then echo "${*@Q}" >"$GUEST_QUEUE/after/${0##*/}"; else "$@"; fi
}

# expect [!]PATTERN... -- COMMAND...: the command succeeds, and its output has a line for each pattern, and
# none for one that begins with `!`. With FAILS=1 it must fail, though not by running out of time.
expect() {
    local patterns=() pattern output status=0 start=$SECONDS wrong=
    while [[ $1 != -- ]]; do patterns+=("$1"); shift; done
    shift
    output=$(timeout -k 5 300 "$@" 2>&1 </dev/null) || status=$?
    (((status != 0) == ${FAILS:-0} && status != 124)) || wrong="exit status $status"
    for pattern in "${patterns[@]}"; do
        case $pattern in
            '!'*) ! grep -qE -- "${pattern#!}" <<<"$output" ;;
            *) grep -qE -- "$pattern" <<<"$output" ;;
        esac || wrong+=" /$pattern/"
    done
    if [[ $wrong ]]; then
        printf 'FAILED (%s): %s\n%s\n' "$wrong" "$*" "$output"
        failures=$((failures + 1))
    else
        echo "ok in $((SECONDS - start)) s: ${*//$PWD\//}"
        [[ -z ${SHOW:-} ]] || echo "$output"
    fi
}

# expect_watched PROGRAM [LAUNCHER...]: a build of crates/c/tests/watched.c has its faults named, and its split found.
expect_watched() {
    local program=$1 size profiles=$1.profiles
    local checked=(prlimit --core=0 env RDMA_HEAP_CHECK=1 "${@:2}" "$program")
    for size in 100 100000; do
        expect '!rdma-heap' -- "${checked[@]}" right $size
        FAILS=1 expect "double free: the block of $size bytes" 'freed by' "${program##*/} 0x" -- "${checked[@]}" twice $size
        FAILS=1 expect "invalid free: .* 16 bytes into the block of $size bytes" -- "${checked[@]}" inside $size
        FAILS=1 expect "write after free: the block of $size bytes.* byte 9 to byte 9" -- "${checked[@]}" write $size
    done
    rm -rf "$profiles"
    expect '!rdma-heap' -- env "RDMA_HEAP_PROFILE=$profiles" RDMA_HEAP_PROFILE_RATE=16K "${@:2}" "$program" split "$program.heap"
    expect -- python3 crates/c/tests/split.py "$program" "$profiles"/*.exit.heap
}

# In the guest: has the kernel count registrations, in a file that any user may read.
count_registrations() {
    local tracing=/sys/kernel/tracing
    echo 'p:reg rxe_reg_user_mr' >$tracing/kprobe_events
    echo 1 >$tracing/events/kprobes/reg/enable
    chmod a+rX $tracing $tracing/kprobe_profile
}

# In the guest: has MPICH and Open MPI send through UCX on rxe0, also between the ranks of one node.
send_over_soft_roce() {
    export UCX_TLS=rc_verbs,ud_verbs,self UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n
    export MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ucx
    export OMPI_MCA_{pml,osc}=ucx OMPI_MCA_btl=self OMPI_MCA_{pml,opal_common}_ucx_{tls,devices}=any
}

# Installs the libraries into an empty folder, and has pkg-config look there.
install_into() {
    rm -rf "$1"
    scripts/install --prefix "$1" --profile test --only libs
    export PKG_CONFIG_PATH=$1/lib/pkgconfig
}

# Builds the stand-ins for CUDA and libibverbs into a folder for LD_LIBRARY_PATH.
build_stand_ins() {
    mkdir -p "$1"
    cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$1/libcuda.so.1" tests/devices/src/stand_in.c
    cc -shared -fPIC -Wl,-soname,libibverbs.so.1 -D_GNU_SOURCE -o "$1/libibverbs.so.1" tests/devices/src/verbs.c
    ln -sf libcuda.so.1 "$1/libcuda.so"
}
