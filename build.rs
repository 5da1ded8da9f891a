//! Refuses other targets with one error. A `compile_error!` would be lost among a hundred that follow from it.
//!
//! It also passes on that a sanitizer is compiled in, which stable Rust cannot ask in the source.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(instrumented, count_locks)");
    if std::env::var_os("CARGO_CFG_SANITIZE").is_some() {
        println!("cargo::rustc-cfg=instrumented");
    }
    let is = |name, value: &str| std::env::var(name).is_ok_and(|actual| actual == value);
    if !(is("CARGO_CFG_TARGET_OS", "linux") && is("CARGO_CFG_TARGET_POINTER_WIDTH", "64")) {
        println!(
            "cargo::error=rdma-heap needs 64-bit Linux. To build elsewhere, list it under \
             [target.'cfg(all(target_os = \"linux\", target_pointer_width = \"64\"))'.dependencies], and put \
             the same cfg on the code that uses it."
        );
    }
}
