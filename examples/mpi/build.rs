//! UCX is loaded at run time, so the linker does not know that it will want our `ibv_reg_mr`.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=ibv_*");
}
