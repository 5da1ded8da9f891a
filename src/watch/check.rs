//! The checked mode: a record of every block, and a quarantine for those that were freed.
//!
//! A freed block is filled with a pattern and waits in its owner's quarantine. The pattern is read back before the
//! block is used again, and at exit. So a write is seen whoever made it, a device included.

use std::ops::Range;
use std::ptr;

use super::map::Map;
use super::report::{self, Fault, Written};
use super::trace::{Addresses, Trace, TraceId};
use super::{Mode, records};
use crate::os::sanitizers;
use crate::os::{RelaxedUsize, Zeroable, memory, notice};
use crate::size::MIB;

/// A block stays in quarantine until this much more has been freed.
pub(crate) const QUARANTINE: usize = 64 * MIB;

/// A smaller block counts as this much, which bounds the number of records.
const LEAST_CHARGE: usize = 256;

/// As a pointer it faults, and no common datum is made of it.
const PATTERN: u8 = 0xDF;

const FRAMES: usize = 8;

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    /// The bytes that were asked for, and those that it has.
    pub(super) size: usize,
    pub(super) usable: usize,
    /// The address of its owner's quarantine.
    owner: usize,
    pub(super) allocated_at: TraceId,
    pub(super) freed_at: TraceId,
    pub(super) is_freed: bool,
    /// The [generation](Blocks::generation) in which it entered the quarantine, or 0.
    filled_in: u32,
    /// The block after it there, or 0.
    next: usize,
}

// SAFETY: integers, and `false`.
unsafe impl Zeroable for Block {}

pub(super) struct Blocks {
    by_address: Map<Block>,
    /// Rises with each fork. What a parent filled may be shared with it, or not mapped in the child.
    generation: u32,
    /// A block could not be recorded, so an unknown address may be a live block.
    is_incomplete: bool,
}

impl Blocks {
    pub(super) const fn new() -> Self {
        Self { by_address: Map::new(), generation: 1, is_incomplete: false }
    }

    pub(super) fn begin_child(&mut self) {
        self.generation += 1;
    }

    pub(super) fn traces(&self) -> impl Iterator<Item = TraceId> {
        self.by_address.iter().flat_map(|(_, block)| [block.allocated_at, block.freed_at])
    }

    /// The live block at `address`. `None` if it may be one that has no record.
    fn live(&mut self, address: usize) -> Result<Option<&mut Block>, Fault> {
        match self.by_address.get_mut(address).copied() {
            Some(block) if block.is_freed => Err(Fault::FreedTwice(block)),
            None if !self.is_incomplete => {
                let around =
                    |(start, block): &(usize, Block)| (*start..start + block.usable).contains(&address);
                Err(self
                    .by_address
                    .iter()
                    .find(around)
                    .map_or(Fault::NoBlock, |(at, it)| Fault::Inside(at, it)))
            }
            _ => Ok(self.by_address.get_mut(address)),
        }
    }
}

/// One pool's freed blocks, oldest first. It is written under the lock on the records.
#[derive(Default)]
pub(crate) struct Quarantine {
    oldest: RelaxedUsize,
    newest: RelaxedUsize,
    charged: RelaxedUsize,
}

/// AddressSanitizer alone gets no stacks, since it takes its own.
fn trace() -> Trace {
    if Mode::Tracing.is_on() { Trace::here(FRAMES, Addresses::AsLoaded) } else { Trace::of(&[]) }
}

/// The part of a block that gets the pattern. All of a vast one would become resident.
fn filled(address: usize, usable: usize) -> Range<usize> {
    address..address + usable.min(QUARANTINE)
}

/// Where a block in quarantine has been written, if it has.
///
/// # Safety
/// This process filled the block, and it has not gone back to its pool.
unsafe fn find_write(address: usize, usable: usize) -> Option<Written> {
    const INTACT: [u8; 8] = [PATTERN; _];
    // SAFETY: the words are in the block, which is mapped and aligned. A device may be writing, so it is volatile.
    let read = |at: usize| unsafe { memory::pointer(at).cast::<u64>().read_volatile() }.to_ne_bytes();
    let mut words = filled(address, usable).step_by(8).map(|at| (at - address, read(at)));
    let (start, first) = words.find(|(_, word)| *word != INTACT)?;
    let (end, last) = words.rfind(|(_, word)| *word != INTACT).unwrap_or((start, first));
    let is_written = |byte: &u8| *byte != PATTERN;
    let (before, after) = (first.iter().position(is_written)?, last.iter().rposition(is_written)?);
    Some(Written { first: start + before, last: end + after, word: first })
}

impl Quarantine {
    fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Records a new block of this quarantine's pool.
    pub(super) fn note_allocated(&self, address: usize, size: usize, usable: usize) {
        let trace = trace();
        let mut records = records();
        let allocated_at = records.keep(&trace).unwrap_or_default();
        let block = Block { size, usable, owner: self.id(), allocated_at, ..Block::default() };
        if let Err(errno) = records.blocks.by_address.get_or_insert(address, block) {
            records.blocks.is_incomplete = true;
            notice::once!(
                Other,
                "the checked mode has no memory for its records ({errno}), and will miss faults."
            );
        }
    }

    /// Ends the process unless this is a live block of this pool and size. Returns whether the quarantine took it,
    /// which it does if `may_wait`. That is asked again under the lock: so whoever turns it to `false` and then
    /// empties the quarantine leaves nothing there.
    ///
    /// # Safety
    /// If it is a live block, nothing of the program's uses it any more.
    pub(super) unsafe fn admit(&self, address: usize, usable: usize, may_wait: impl Fn() -> bool) -> bool {
        match self.mark_freed(address, usable) {
            Ok(true) => {}
            Ok(false) => return false,
            Err(fault) => report::stop(address, fault),
        }
        let is_filled = may_wait();
        if is_filled {
            // SAFETY: the record shows that the block was live and this long, and the caller gives it up.
            unsafe { memory::pointer(address).write_bytes(PATTERN, filled(address, usable).len()) };
            sanitizers::forbid(address..address + usable, true);
        }
        let Blocks { by_address, generation, .. } = &mut records().blocks;
        let Some(block) = by_address.get_mut(address).filter(|_| is_filled && may_wait()) else {
            by_address.remove(address);
            sanitizers::forbid(address..address + usable, false);
            return false;
        };
        block.filled_in = *generation;
        match by_address.get_mut(self.newest.get()) {
            Some(newest) => newest.next = address,
            None => self.oldest.set(address),
        }
        self.newest.set(address);
        self.charged.set(self.charged.get() + usable.max(LEAST_CHARGE));
        true
    }

    /// Returns whether the block has a record.
    fn mark_freed(&self, address: usize, usable: usize) -> Result<bool, Fault> {
        let trace = trace();
        let mut records = records();
        let freed_at = records.keep(&trace).unwrap_or_default();
        let Some(block) = records.blocks.live(address)? else { return Ok(false) };
        if block.owner != self.id() {
            return Err(Fault::WrongOwner(*block));
        }
        if block.usable != usable {
            return Err(Fault::WrongSize(*block, usable));
        }
        (block.is_freed, block.freed_at) = (true, freed_at);
        Ok(true)
    }

    /// Takes out the blocks after which `keep` bytes have been freed, oldest first. The caller gives them back to
    /// their pool. Ends the process if one has been written to.
    ///
    /// It takes no more than was due at the start, or threads that go on freeing could keep the caller here for ever.
    pub(crate) fn take_all_but(&self, keep: usize) -> impl Iterator<Item = usize> {
        let mut due = 0;
        if Mode::Checking.is_on() {
            let _unobserved = super::Unobserved::begin();
            let _records = records();
            due = self.charged.get().saturating_sub(keep);
        }
        std::iter::from_fn(move || {
            if due == 0 {
                return None;
            }
            let (address, charge) = self.take_oldest(keep)?;
            due = due.saturating_sub(charge);
            Some(address)
        })
    }

    /// The oldest block and the bytes that it counted for, if `keep` bytes have been freed since it was.
    fn take_oldest(&self, keep: usize) -> Option<(usize, usize)> {
        let _unobserved = super::Unobserved::begin();
        let mut records = records();
        let address = self.oldest.get();
        let block = *records.blocks.by_address.get_mut(address)?;
        let charge = block.usable.max(LEAST_CHARGE);
        let rest = self.charged.get() - charge;
        if rest < keep {
            return None;
        }
        records.blocks.by_address.remove(address);
        self.oldest.set(block.next);
        self.charged.set(rest);
        if block.next == 0 {
            self.newest.set(0);
        }
        let is_ours = block.filled_in == records.blocks.generation;
        drop(records);
        // SAFETY: this process filled it, and only the caller can give it back.
        if is_ours && let Some(write) = unsafe { find_write(address, block.usable) } {
            report::stop_for_write(address, &block, write);
        }
        sanitizers::forbid(address..address + block.usable, false);
        Some((address, charge))
    }
}

/// In the checked mode, ends the process unless a live block begins at `address`.
#[inline]
pub(crate) fn expect_live(address: usize) {
    #[cold]
    fn look_up(address: usize) {
        let _unobserved = super::Unobserved::begin();
        let fault = records().blocks.live(address).err();
        if let Some(fault) = fault {
            report::stop(address, fault);
        }
    }
    if Mode::Checking.is_on() {
        look_up(address);
    }
}

/// Ends the process if any block that is still in quarantine has been written to.
pub(super) fn look_for_writes() {
    let records = records();
    let Blocks { by_address, generation, .. } = &records.blocks;
    let found =
        by_address.iter().filter(|(_, block)| block.filled_in == *generation).find_map(|(at, block)| {
            // SAFETY: this process filled it, and the lock keeps it in quarantine.
            unsafe { find_write(at, block.usable) }.map(|write| (at, block, write))
        });
    drop(records);
    if let Some((address, block, write)) = found {
        // SAFETY: null stands for every stream. `exit` would have done this next, and `abort` does not.
        unsafe { libc::fflush(ptr::null_mut()) };
        report::stop_for_write(address, &block, write);
    }
}
