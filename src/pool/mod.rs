//! Turns regions into blocks: small ones in slabs, large ones as extents that coalesce.
//!
//! A pool knows no thread and no device, and reads and writes nothing in the memory that it manages,
//! except to zero a block on request. It never grows by itself: its owner gives it spans.
//!
//! Locks nest in this order: `reshaping`, a class's slabs, `extents`.

mod allowance;
mod bins;
mod class;
mod extent_cache;
mod extents;
mod grains;
mod identify;
mod idle;
#[cfg(test)]
mod model;
mod slab;
mod span;
mod spans;
mod split;
mod tables;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) use class::{CLASSES, Class, Fit, LARGE_SLAB, UNIT};
pub(crate) use extent_cache::ExtentCache;
pub use identify::Misuse;
pub(crate) use identify::Shape;
pub(crate) use idle::Patience;
pub(crate) use span::Tenure;
pub(crate) use spans::Memory;
pub(crate) use tables::Tables;

use crate::os::fork::Phase;
use crate::os::{Lock, RelaxedUsize, memory, notice};
use extents::Extents;
use grains::Dirty;
use slab::{Given, Partial};
use span::State;

pub(crate) struct Pool {
    pub(crate) tables: &'static Tables,
    classes: [Slabs; CLASSES],
    extents: Lock<Extents>,
    /// Held to purge and to grow. A purge takes free extents out for a while, so whoever finds the
    /// pool full takes this and looks again.
    pub(crate) reshaping: Lock<()>,
    /// Idle memory has passed its cap. See [`Pool::settle`].
    overfull: AtomicBool,
    idle: idle::Watch,
    /// Bytes, copied out from under the lock for the statistics.
    held: RelaxedUsize,
    taken: RelaxedUsize,
    peak: RelaxedUsize,
}

#[repr(align(64))]
struct Slabs {
    partial: Lock<Partial>,
    /// The bytes in this class's slabs that are not handed out.
    spare: RelaxedUsize,
}

impl Pool {
    /// An empty pool, which will never have more than `limit` bytes in slabs and large blocks.
    pub(crate) fn new(tables: &'static Tables, limit: usize) -> Self {
        Self {
            tables,
            classes: std::array::from_fn(|_| Slabs {
                partial: Lock::new(Partial::new()),
                spare: <_>::default(),
            }),
            extents: Lock::new(Extents::new(tables, limit)),
            reshaping: Lock::new(()),
            overfull: AtomicBool::new(false),
            idle: <_>::default(),
            held: <_>::default(),
            taken: <_>::default(),
            peak: <_>::default(),
        }
    }

    #[inline]
    fn with_extents<T>(&self, work: impl FnOnce(&mut Extents) -> T) -> T {
        let mut extents = self.extents.lock();
        let result = work(&mut extents);
        self.held.set(extents.held * UNIT);
        if self.idle.has_passed_cap(&mut extents) {
            self.overfull.store(true, Relaxed);
        }
        result
    }

    /// Runs `work` on behalf of a slab or a block, and counts the change in taken bytes.
    #[inline]
    fn counted<T>(&self, work: impl FnOnce(&mut Extents) -> T) -> T {
        self.with_extents(|extents| {
            let before = extents.taken;
            let result = work(extents);
            let change = extents.taken.wrapping_sub(before).wrapping_mul(UNIT);
            self.taken.set(self.taken.get().wrapping_add(change));
            self.peak.set(self.peak.get().max(self.taken.get()));
            self.tables.taken.add(change);
            result
        })
    }

    /// Fills as much of `out` as it can, from the end and lowest address last, so that a stack of
    /// them pops in rising order. It opens a slab only if it would otherwise have none to give.
    /// Returns the filled part.
    pub(crate) fn take_blocks<'a>(&self, class: Class, out: &'a mut [usize]) -> &'a [usize] {
        let (slabs, base) = (&self.classes[class.index()], self.tables.space.base());
        let mut partial = slabs.partial.lock();
        let mut left = partial.take(&self.tables.slabs, class, base, out).len();
        if left == out.len()
            && let Some(unit) =
                self.counted(|extents| extents.take(Fit::slab(class), usize::MAX, State::Internal, None))
        {
            partial.open(&self.tables.slabs, class, unit * UNIT);
            slabs.spare.set(slabs.spare.get() + class.slab_size());
            left = partial.take(&self.tables.slabs, class, base, out).len();
        }
        let filled = out.get(left..).unwrap_or_default();
        slabs.spare.set(slabs.spare.get() - filled.len() * class.size());
        filled
    }

    /// Returns how many slabs they emptied.
    ///
    /// # Safety
    /// The blocks came from this pool in this class, and nothing uses them any more.
    pub(crate) unsafe fn give_blocks(&self, class: Class, blocks: &[usize]) -> usize {
        let (slabs, base) = (&self.classes[class.index()], self.tables.space.base());
        let (mut partial, mut given, mut emptied) = (slabs.partial.lock(), blocks.len(), 0);
        for &block in blocks {
            match partial.give(&self.tables.slabs, class, block.wrapping_sub(base)) {
                Given::Kept => {}
                Given::Emptied(offset) => {
                    self.counted(|extents| extents.give(offset / UNIT));
                    emptied += 1;
                }
                Given::NotTaken => {
                    report_double_free(block);
                    given -= 1;
                }
            }
        }
        slabs.spare.set(slabs.spare.get() + given * class.size() - emptied * class.slab_size());
        emptied
    }

    /// Returns a large block's address.
    #[inline]
    pub(crate) fn take_extent(&self, fit: Fit) -> Option<usize> {
        self.counted(|extents| extents.take(fit, usize::MAX, State::Block, None))
            .map(|unit| self.tables.address(unit))
    }

    /// As `take_extent`, but only where the block could double twice without moving.
    pub(crate) fn take_roomy_extent(&self, fit: Fit) -> Option<usize> {
        self.counted(|extents| extents.take_with_room(fit, 4)).map(|unit| self.tables.address(unit))
    }

    /// As `take_extent`, with the first `len` bytes zero. Pages that are still fresh are not touched,
    /// so this is only for memory that nothing writes while it is free.
    pub(crate) fn take_zeroed_extent(&self, fit: Fit, len: usize) -> Option<usize> {
        let mut dirty = Dirty::default();
        let unit = self.counted(|extents| extents.take(fit, usize::MAX, State::Block, Some(&mut dirty)))?;
        let address = self.tables.address(unit);
        for run in dirty.runs().map(|run| self.tables.addresses(run)) {
            // SAFETY: the run lies in the block that was just taken.
            unsafe {
                memory::pointer(run.start)
                    .write_bytes(0, run.end.min(address + len).saturating_sub(run.start))
            };
        }
        Some(address)
    }

    /// # Safety
    /// The block came from this pool as an extent, and nothing uses it any more.
    #[inline]
    pub(crate) unsafe fn give_extent(&self, address: usize) {
        let unit = self.tables.unit(address);
        if self
            .counted(|extents| self.tables.tags[unit].is(State::Block).then(|| extents.give(unit)))
            .is_none()
        {
            report_double_free(address);
        }
    }

    /// Makes a large block `units` long without moving it, if it can.
    ///
    /// # Safety
    /// The block came from this pool as an extent, and nothing uses what would be cut off.
    pub(crate) unsafe fn resize_extent(&self, address: usize, units: usize) -> bool {
        self.counted(|extents| extents.resize(self.tables.unit(address), units))
    }

    /// The bytes in its spans.
    pub(crate) fn held(&self) -> usize {
        self.held.get()
    }

    /// The bytes in slabs and large blocks.
    pub(crate) fn taken(&self) -> usize {
        self.taken.get()
    }

    /// The most that `taken` has been.
    pub(crate) fn peak(&self) -> usize {
        self.peak.get()
    }

    /// The bytes in blocks that are handed out.
    pub(crate) fn handed_out(&self) -> usize {
        self.taken().saturating_sub(self.classes.iter().map(|slabs| slabs.spare.get()).sum())
    }

    /// All locks but `reshaping`, which the owner takes first.
    pub(crate) fn around_fork(&self, phase: Phase) {
        self.classes.iter().for_each(|slabs| phase.hold(&slabs.partial));
        phase.hold(&self.extents);
    }
}

#[cold]
fn report_double_free(address: usize) {
    notice::once!(
        Other,
        "the block at {address:#x} was freed twice, or with the wrong size. The free is ignored, but the \
         program has a memory bug; AddressSanitizer or Valgrind on the system allocator will find it."
    );
}
