//! Builds the loop around UCX's registration cache.

fn main() {
    println!("cargo::rerun-if-changed=ucx_hit.c");
    cc::Build::new().file("ucx_hit.c").cargo_metadata(false).compile("ucx_hit");
    // Only this executable links UCX, whose hooks would otherwise slow every allocator's `mmap`.
    for argument in [&format!("{}/libucx_hit.a", std::env::var("OUT_DIR").unwrap()), "-lucs", "-lucm", "-lc"]
    {
        println!("cargo::rustc-link-arg-bin=ucx={argument}");
    }
}
