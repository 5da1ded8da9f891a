# shellcheck shell=bash
# The compilers that scripts/dist and scripts/checks/aarch64 share: conda-forge's, with the glibc of RHEL 8.

glibc=2.28
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
toolchain=$target/toolchain

# use_toolchain ARCH: has cargo build for x86_64 or aarch64, and sets `cross` to the start of the names of its tools, and
# `sysroot` to its glibc. The first call downloads the compilers.
use_toolchain() {
    if [[ ! -e $toolchain/ready ]]; then
        [[ $(uname -m) == x86_64 ]] || { echo "The compilers for both kinds of machine run on x86-64." >&2; exit 2; }
        command -v micromamba >/dev/null || { echo "micromamba is missing; see https://mamba.readthedocs.io" >&2; exit 2; }
        echo "Installing conda-forge's compilers in $toolchain" >&2
        micromamba create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge \
            {rust,rust-std-aarch64-unknown-linux-gnu}=1.94.0 gcc_impl_linux-{64,aarch64} sysroot_linux-{64,aarch64}=$glibc
        # Or else everything that they link would look for libraries in this folder.
        sed -i 's/%{!static:-rpath [^}]*}//' "$toolchain"/lib/gcc/*/*/specs
        touch "$toolchain/ready"
    fi
    cross=$toolchain/bin/$1-conda-linux-gnu
    # shellcheck disable=SC2034
    sysroot=$toolchain/$1-conda-linux-gnu/sysroot
    export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=$target/portable CARGO_BUILD_TARGET=$1-unknown-linux-gnu
    export "CARGO_TARGET_${1^^}_UNKNOWN_LINUX_GNU_LINKER=$cross-gcc"
    unset RUSTFLAGS
}
