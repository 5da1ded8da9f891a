//! Gives the shared library the name that it is installed under.

fn main() {
    // Not `rustc-cdylib-link-arg`, which would also reach the libraries that depend on this one.
    println!("cargo::rustc-link-arg=-Wl,-soname,librdma_heap.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
