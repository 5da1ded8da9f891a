//! Gives the shared library the name that it is installed under.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,-soname,librdma_heap_mpi.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
