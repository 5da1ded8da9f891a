//! The plumbing that any verbs program needs and that has nothing to do with the heap: choosing a port,
//! connecting queue pairs, waiting for completions, and starting a second process.
//!
//! The examples are in `src/bin`: `cargo run -p verbs-examples --bin demo`.

mod link;
mod pattern;
mod peer;

pub use link::{Failed, Link, Loopback, Port};
pub use pattern::{is_pattern, pattern};
pub use peer::Peer;

/// Any error will do for an example.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// How long to wait for the other side. An emulated CPU on a busy host is very slow.
pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);

/// Runs an example, and prints its error as a sentence.
pub fn run(example: impl FnOnce() -> Result) -> std::process::ExitCode {
    example().inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}

/// For work with transfers in flight, where returning an error would free memory under the NIC.
pub fn or_exit<T>(work: impl FnOnce() -> Result<T>) -> T {
    work().unwrap_or_else(|error| give_up(error))
}

fn give_up(why: impl std::fmt::Display) -> ! {
    eprintln!("error: {why}");
    std::process::exit(1)
}
