//! Runs a command, and prints a [`Sample`] of its whole life. It fails if the command does, or prints anything
//! other than what was expected.
//!
//!     timed EXPECTED PRELOAD COMMAND...

use std::process::Command;
use std::time::Instant;

use rdma_heap_bench::Sample;

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [expected, preload, program, rest @ ..] = &arguments[..] else { panic!("too few arguments") };
    let start = Instant::now();
    let output = Command::new(program).args(rest).env("LD_PRELOAD", preload).output().unwrap();
    let nanoseconds = start.elapsed().as_nanos() as f64;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), *expected);
    // SAFETY: all zeros are an `rusage`, and the call writes just that one.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    println!("{}", Sample { nanoseconds, peak: 1024.0 * usage.ru_maxrss as f64, ..Sample::default() });
}
