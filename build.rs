//! Refuses other targets with one error. A `compile_error!` would be lost among a hundred that follow from it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is = |name, value: &str| std::env::var(name).is_ok_and(|actual| actual == value);
    if !(is("CARGO_CFG_TARGET_OS", "linux") && is("CARGO_CFG_TARGET_POINTER_WIDTH", "64")) {
        println!(
            "cargo::error=rdma-heap needs 64-bit Linux. To build elsewhere, list it under \
             [target.'cfg(all(target_os = \"linux\", target_pointer_width = \"64\"))'.dependencies], and put \
             the same cfg on the code that uses it."
        );
    }
}
