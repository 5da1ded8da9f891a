//! Giving a block a new size. Rust's allocator, `malloc` and the C calls share this.

use std::alloc::Layout;
use std::ptr::NonNull;

use super::Global;
use super::fast::{self, Fast};
use super::threads::Threads;
use crate::os::memory;
use crate::pool::{Class, LEAST_TO_MOVE_SPARSELY, Placing, UNIT, Want};
use crate::space::{Failure, GRAIN};
use crate::watch::Mode;

/// Beyond this size, the only room to grow in is memory that was never used, and taking that costs more than copying.
const LARGEST_ROOMY: usize = GRAIN / 4;

/// Copies from a block that is about to be freed.
///
/// # Safety
/// Both are live blocks of the caller's with at least `len` bytes, and `from` is not read again.
#[inline(always)]
pub(crate) unsafe fn move_contents(from: *mut u8, to: *mut u8, len: usize) {
    match Global::get().filter(|_| len >= LEAST_TO_MOVE_SPARSELY) {
        // SAFETY: two live blocks are apart, and the caller is done with the first.
        Some(global) => unsafe {
            global.tables.move_contents(from.expose_provenance(), to.expose_provenance(), len)
        },
        // SAFETY: two live blocks are apart.
        None => unsafe { to.copy_from_nonoverlapping(from, len) },
    }
}

impl Global {
    /// Resizes a block of `size` bytes in place if it is large and stays so, and otherwise moves it. After a failure it
    /// is as it was.
    ///
    /// # Safety
    /// The block is the global pool's and the caller's, and is of this class if it is small. After a success, the caller
    /// uses only the result.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(crate) unsafe fn realloc(
        &'static self,
        block: NonNull<u8>,
        class: Option<Class>,
        size: usize,
        new: Layout,
    ) -> Result<NonNull<u8>, Failure> {
        let (address, will_be_large) = (block.addr().get(), Class::of(new.size(), new.align()).is_none());
        let may_stay = class.is_none() && will_be_large && address.is_multiple_of(new.align());
        // SAFETY: the block is large, and the caller has no use for what is cut off.
        if may_stay && unsafe { self.resize(address, new.size()) } {
            return Ok(block);
        }
        let moved =
            if will_be_large { self.take_roomy(new) } else { Fast::get().alloc(new.size(), new.align()) };
        let moved = moved.map_or_else(|| self.alloc(new, false), Ok)?;
        // SAFETY: both blocks are live and this long, and the caller gives up the old one.
        unsafe {
            move_contents(block.as_ptr(), moved.as_ptr(), size.min(new.size()));
            match class {
                Some(class) => fast::free_small(address, class),
                None => fast::free_large(address, size),
            }
        }
        Ok(moved)
    }

    /// A large block where it could double twice, if there is such room. What has grown once is likely to again.
    fn take_roomy(&'static self, layout: Layout) -> Option<NonNull<u8>> {
        if layout.size() > LARGEST_ROOMY || Mode::Uncached.is_on() {
            return None;
        }
        let fit = self.fit_for(layout);
        let home = Threads::existing(self).map_or(&self.main, |own| own.home_for_request(layout.size()));
        let extent = home
            .shards
            .take_extent(&Want { room: 3 * fit.units, ..Want::new(fit, Placing::Tidy) }, || true)?;
        // SAFETY: the extent has just been taken from this home, for this fit.
        let block = unsafe { Self::hand_out(home, extent, fit, layout, false) };
        Self::sample_afresh(block, layout.size());
        NonNull::new(memory::pointer(block))
    }

    /// Makes a large block right for `size` bytes where it is, if it can.
    ///
    /// # Safety
    /// The block is the global pool's, and nothing uses what would be cut off.
    unsafe fn resize(&'static self, address: usize, size: usize) -> bool {
        let Some(block) = self.tables.large_at(address) else { return false };
        // It may keep the unit that it was padded with.
        let most_unused = if Mode::Uncached.is_on() { UNIT } else { 2 * UNIT };
        if block.size().checked_sub(size).is_some_and(|unused| unused < most_unused) {
            return true;
        }
        if Mode::Uncached.is_on() || self.is_essential(address) {
            return false;
        }
        let (home, units) = (self.home_of(address), (block.lead + size).div_ceil(UNIT));
        if units > block.extent.len() {
            home.shards.make_room_after(&block.extent);
        }
        // SAFETY: the block is this pool's, and the caller has no use for what is cut off.
        let resize = || unsafe { home.shards.pool.resize_large(&block, units) };
        // Below a grain, a copy costs less than the system calls of growing.
        let is_resized = resize()
            || size > GRAIN
                && home.zone.grow_behind(block.extent.clone(), units, self.step(home))
                && resize();
        if is_resized {
            Self::sample_afresh(address, size);
        }
        self.settle();
        is_resized
    }
}
