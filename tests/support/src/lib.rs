//! What the test suites share. Building it needs no system package.

mod asserts;
mod fork;
mod fresh;
pub mod header;
mod hidden;
mod limits;
mod native;
mod pages;
mod random;
mod seccomp;
mod task;
mod usage;

pub use asserts::{assert_error, assert_mentions, eventually};
pub use fork::{assert_no_system_call, in_fork, run_forked};
pub use fresh::{Fresh, alone, is_fresh};
pub use hidden::Hidden;
pub use limits::{NOBODY, limit_addresses, with_512_mib_of_addresses};
pub use native::Native;
pub use pages::{Pages, page};
pub use random::Random;
pub use seccomp::fail_on_this_thread;
pub use task::{Task, block_on};
pub use usage::{mappings, promised, resident, status};

/// 2^10 bytes.
pub const KIB: usize = 1 << 10;
/// 2^20 bytes.
pub const MIB: usize = 1 << 20;
/// 2^30 bytes.
pub const GIB: usize = 1 << 30;
