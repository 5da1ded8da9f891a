//! Every system call that the heap makes.
//!
//! The allocator runs on top of this layer, so nothing here panics, and only `thread::spawn` allocates.

pub(crate) mod barrier;
mod cancel;
pub(crate) mod clock;
mod errno;
mod essential;
pub(crate) mod file;
pub(crate) mod fork;
mod futex;
pub(crate) mod kernel;
pub(crate) mod limits;
mod list;
mod lock;
mod mapped;
pub(crate) mod mappings;
pub(crate) mod maps;
pub(crate) mod memfd;
pub(crate) mod memory;
pub(crate) mod notice;
pub(crate) mod numa;
pub(crate) mod objects;
pub(crate) mod pagemap;
pub(crate) mod pages;
mod relaxed;
mod roster;
pub(crate) mod sanitizers;
mod sparse;
pub(crate) mod sync;
mod table;
pub(crate) mod thread;
mod unhooked_vec;
mod upkeep_flag;
pub(crate) mod userfaultfd;
pub(crate) mod workers;

pub(crate) use errno::Errno;
pub(crate) use essential::Essential;
pub(crate) use list::List;
pub(crate) use lock::{Guard, Lock, SpinGuard, SpinLock, back_off, if_unlocked, lock_soon};
pub(crate) use mapped::Mapped;
pub(crate) use relaxed::{Relaxed8, Relaxed16, Relaxed32, Relaxed64, RelaxedUsize};
pub(crate) use roster::{Links, Listed, Roster};
pub(crate) use sparse::{Sparse, SparseRef};
pub(crate) use table::{Table, Zeroable};
pub(crate) use unhooked_vec::UnhookedVec;
pub(crate) use upkeep_flag::UPKEEP;
