//! Runs a command, and prints a [`Sample`] of its whole life, whose result is a hash of what the command printed.
//!
//!     timed COMMAND...

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::{Command, Stdio};
use std::time::Instant;

use workloads::Sample;

fn main() -> Result<(), String> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [program, rest @ ..] = &arguments[..] else { return Err("it takes a command".into()) };
    let start = Instant::now();
    let output = Command::new(program).args(rest).stderr(Stdio::inherit()).output();
    let nanoseconds = start.elapsed().as_nanos() as f64;
    let output = output.map_err(|error| format!("{program}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{program}: {}", output.status));
    }
    // SAFETY: all zeros are an `rusage`, and the call writes just that one.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let result = BuildHasherDefault::<DefaultHasher>::new().hash_one(output.stdout) as f64;
    println!(
        "{}",
        Sample { nanoseconds, peak: 1024.0 * usage.ru_maxrss as f64, result, ..Sample::default() }
    );
    Ok(())
}
