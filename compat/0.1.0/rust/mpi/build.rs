//! What the manual tells a caller of `expose_heap` to put here.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=ibv_*");
}
