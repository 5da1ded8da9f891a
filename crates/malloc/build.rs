//! Gives the shared library the name that it is installed under, and keeps it loaded.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,-soname,librdma_heap_malloc.so.0");
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
