//! The instructions that whole programs execute, counted by Valgrind. Unlike a time, a count does not depend on what
//! else the machine is doing. It leaves out the kernel, and the waits for memory.

use std::ffi::OsStr;
use std::process::Command;

use crate::measure::{Runner, built};
use crate::sections::{PROGRAMS, SWINGS, table};

fn count(program: &OsStr, workload: &str) -> f64 {
    let output = Command::new("valgrind")
        .args(["--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"])
        .args([program, workload.as_ref()])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    let total = text.lines().find(|line| line.contains("refs:")).unwrap();
    total.rsplit(' ').next().unwrap().replace(',', "").parse().unwrap()
}

pub fn section(_: &mut Runner) -> String {
    // snmalloc does not start under Valgrind.
    let allocators = ["rdma-heap", "glibc", "mimalloc", "jemalloc"];
    let rows = PROGRAMS.iter().chain(&SWINGS).map(|&(name, workload)| {
        let count = |allocator| count(built("release").join(allocator).as_os_str(), workload);
        let counts: Vec<f64> = std::thread::scope(|scope| {
            let threads =
                Vec::from_iter(allocators.iter().map(|allocator| scope.spawn(move || count(allocator))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let fewest = counts[1..].iter().copied().fold(f64::MAX, f64::min);
        let mut cells = vec![name.to_string()];
        cells.extend(counts.iter().map(|count| format!("{:.0}", count / 1e6)));
        cells.push(format!("**{:.2}**", counts[0] / fewest));
        cells
    });
    table(
        "The same programs: millions of instructions",
        &[&[""], &allocators[..], &["ours / fewest"]].concat(),
        rows,
    )
}
