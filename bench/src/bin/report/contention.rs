//! What would contend on many cores, counted by Valgrind: the instructions that lock the bus.
//!
//! Taking a lock, releasing it and changing a shared counter are one each, and no other write of the heap's goes
//! to a line that threads share without a lock.

use std::process::Command;

use crate::measure::{Runner, built};
use crate::sections::table;

const KINDS: [(&str, &str, usize); 4] = [
    ("8 bytes to 2 KiB", "small", 1_280_000),
    ("32 KiB to 1 MiB", "medium", 64_000),
    ("1 to 8 MiB", "large", 64_000),
    ("4 MiB each time", "repeated", 64_000),
];

fn count(program: &str, kind: &str, threads: usize, operations: usize) -> f64 {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--collect-bus=yes", "--fair-sched=yes", "--callgrind-out-file=/dev/null"])
        .arg(built(&format!("release/{program}")))
        .args(["counted", kind, &threads.to_string(), &operations.to_string()])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{text}");
    let totals = text.lines().find(|line| line.contains("Collected :")).unwrap();
    totals.rsplit(' ').next().unwrap().parse().unwrap()
}

pub fn section(_: &mut Runner) -> String {
    const PROGRAMS: [&str; 5] = ["rdma-heap", "attached", "mimalloc", "jemalloc", "glibc"];
    let rows = KINDS.map(|(name, kind, operations)| {
        // The difference of two runs leaves out starting and ending.
        let each = |program, threads| {
            let [short, long] = [1, 2].map(|times| count(program, kind, threads, times * operations));
            (long - short).max(0.0) / operations as f64
        };
        let cells = PROGRAMS.map(|program| format!("{:.3} / {:.3}", each(program, 2), each(program, 64)));
        [&[name.into()], &cells[..]].concat()
    });
    table(
        "Atomic instructions for one allocation and free, on 2 / 64 threads",
        &[&[""], &PROGRAMS[..]].concat(),
        rows,
    )
}
