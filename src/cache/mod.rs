//! Registrations of memory that is not the heap's.
//!
//! An entry serves a later call only while something proves that its pages are still the caller's. Either it is
//! *anchored*: its first holder promises to keep the pages, and it closes with that hold. Or it is *watched*: the
//! monitor's journal, after a probe, shows no loss of them.
//!
//! Why a hit on a watched entry is fresh:
//!
//! 1. A mapping is watched before it is registered. If it is private and anonymous, `munmap`, `mmap` over it, `mremap`,
//!    `brk`, `MADV_DONTNEED` and `MADV_FREE` each send an event, and do not return until it is read.
//! 2. That can be too late, since `munmap` frees the address first, and another thread can map it again. But until the
//!    event is read, the probe says that a change is under way. So after a quiet probe, every event from before the
//!    caller had its buffer has been read.
//! 3. A hit then waits for the journal to settle, and checks the events that its cache has yet to apply.
//! 4. `shmat(SHM_REMAP)` sends no event, but what it leaves is not watched, which the probe says too. Whoever finds
//!    that out, or is about to watch such a mapping anew, adds the event. `UFFDIO_MOVE` refuses pinned pages.
//! 5. Later events cannot concern the caller, who holds the memory. An entry covers only its first caller's pages,
//!    because the event for `MADV_DONTNEED` comes before the pages go, and a neighbour's could be pinned in between.
//!
//! `MADV_GUARD_INSTALL` leaves neither an event nor a trace, so a kernel that has it watches only on request.
//!
//! An entry for a GPU's memory counts as watched too, but its proof is the identity that the driver gives at each hit.
//!
//! Each module uses only those before it in this list:
//!
//! 1. Parts that stand alone: `ranges`, `stats`, `entry`, `directory`.
//! 2. The process's watch on its memory: `journal`, `probe`, `splits`, `self_test`, `monitor`, `unwatch`, `watch`,
//!    `threads`, `heap_watch`.
//! 3. One cache's entries: `table`, `index`, `entries`, `obtain`.
//! 4. What users hold: `guard`, `handle`, `builder`, `adopt`, `owned`.

mod adopt;
mod builder;
mod directory;
mod entries;
mod entry;
mod guard;
mod handle;
mod heap_watch;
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
pub use heap_watch::HeapWatch;
pub use owned::{OwnedSinkGuard, OwnedSourceGuard};
pub use stats::{CacheMode, CacheStats, Unwatchable};
pub(crate) use threads::check_watching;
