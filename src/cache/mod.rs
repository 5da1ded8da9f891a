//! Registrations of memory that is not the heap's.
//!
//! An entry serves a later call only while something proves that its pages are still the caller's. Either it is
//! *anchored*: its first holder promises to keep the pages, and it closes with that hold. Or it is *watched*: the
//! monitor's journal, after a probe, shows no loss of them. `docs/cache.md` has the argument.
//!
//! Each module uses only those before it in this list:
//!
//! 1. Parts that stand alone: `ranges`, `stats`, `entry`, `directory`.
//! 2. The process's watch on its memory: `journal`, `probe`, `splits`, `self_test`, `monitor`, `unwatch`, `watch`,
//!    `threads`.
//! 3. One cache's entries: `table`, `index`, `entries`, `obtain`.
//! 4. What users hold: `guard`, `handle`, `builder`, `adopt`, `owned`.

mod adopt;
mod builder;
mod directory;
mod entries;
mod entry;
mod guard;
mod handle;
mod index;
mod journal;
mod monitor;
mod obtain;
mod owned;
mod probe;
mod ranges;
mod self_test;
mod splits;
mod stats;
mod table;
mod threads;
mod unwatch;
mod watch;

pub use adopt::{AdoptError, Adoptable, Adopted};
pub use builder::CacheBuilder;
pub use guard::{RawGuard, SinkGuard, SourceGuard};
pub use handle::RegistrationCache;
pub use owned::{OwnedSinkGuard, OwnedSourceGuard};
pub use stats::{CacheMode, CacheStats, Unwatchable};
pub(crate) use threads::check_watching;
