//! A hit in UCX's registration cache, with as many entries as the argument says.

use workloads::{pages_apart, time, visits};

unsafe extern "C" {
    fn ucx_hit(addresses: *const *const u8, count: usize) -> std::ffi::c_long;
}

fn main() {
    let entries = std::env::args().nth(1).and_then(|count| count.parse().ok()).expect("a number of entries");
    let maps = pages_apart(entries);
    let addresses: Vec<_> = visits(entries).into_iter().map(|entry| maps[entry].as_ptr()).collect();
    // SAFETY: each address has 4 KiB mapped.
    let run = || unsafe { ucx_hit(addresses.as_ptr(), addresses.len()) };
    run();
    let sample =
        time(20 * addresses.len(), || (0..20).for_each(|_| assert_eq!(run(), entries as std::ffi::c_long)));
    println!("{sample}");
}
