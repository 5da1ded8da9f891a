//! What the C and MPI libraries need of the heap's insides, chiefly to answer another library's
//! `ibv_reg_mr` with the keys of a whole region.

use std::fmt;
use std::ops::Range;

use crate::attach::{self, Attachment, Terms};
use crate::device::{Access, Device};
use crate::error::Error;
use crate::global::Global;
use crate::os::notice::{self, Topic};
use crate::os::pages;
use crate::space::{Purpose, Region, Space};
use crate::start;

/// Attaches a device that registers nothing up front, and then each region that [`Hold::key`] asks
/// about, with exactly `access`.
///
/// # Errors
/// If there is no heap.
///
/// # Safety
/// The caller answers for what peers do with `access`.
pub unsafe fn attach_lazily<D: Device>(device: D, access: Access) -> Result<Attachment<D>, Error> {
    // SAFETY: the caller's promise.
    unsafe { Attachment::new(start::heap_with_upkeep()?, device, Terms { access, lazy: true }) }
}

/// The key for a range that is not empty, if it is in one region that is registered already.
///
/// # Safety
/// If the range begins in the heap, it does so in a region that keeps a live block.
#[inline]
pub unsafe fn known_key<D: Device>(nic: &Attachment<D>, address: usize, len: usize) -> Option<D::Key> {
    // SAFETY: the caller's promise, and the range does not wrap around.
    address.checked_add(len).and_then(|_| unsafe { nic.known_key(address, len) })
}

/// Keeps a region's addresses out of use, even once its pages have gone. It does not keep the pages.
///
/// Dropping it waits for no session and no system call, so a `madvise` hook may do that.
pub struct Hold {
    space: &'static Space,
    region: &'static Region,
}

impl Hold {
    /// Holds the region that has all of `range`, if one has. Never starts the heap.
    ///
    /// # Safety
    /// If the range begins in a region, that has a live block until this returns.
    pub unsafe fn new(range: Range<usize>) -> Option<Self> {
        let space = Global::get()?.space();
        // The pin keeps the region from being split until it is held.
        let pin = space.pin(&range)?;
        let region = pin.region();
        space.hold(region);
        Some(Self { space, region })
    }

    /// Whether the region is the global pool's or a local arena's.
    pub fn is_local(&self) -> bool {
        self.region.purpose() != Purpose::ApartArena
    }

    /// Whether the region is of an arena that was [exposed lazily](super::raw::exposed_lazily).
    pub fn is_exposed_lazily(&self) -> bool {
        attach::is_exposed_lazily(self.region)
    }

    /// The region's key, and whether that took a registration.
    ///
    /// # Errors
    /// Whatever stopped the registration.
    ///
    /// # Safety
    /// The region has a live block until this returns.
    pub unsafe fn key<D: Device>(&self, nic: &Attachment<D>) -> Result<(D::Key, bool), Error> {
        let start = self.region.range().start;
        // SAFETY: the caller's promise.
        unsafe {
            nic.known_key(start, 1)
                .map_or_else(|| Ok((nic.key(start, 1, true)?, true)), |key| Ok((key, false)))
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.space.drop_hold(self.region);
    }
}

/// The size that the settings give a first region, and their limit if they have one.
///
/// # Errors
/// If there is no heap.
pub fn initial_and_limit() -> Result<(usize, Option<usize>), Error> {
    let settings = super::settings()?;
    Ok((settings.initial.unwrap_or_else(Global::default_initial), settings.limit))
}

/// The kernel's count of the heap's bytes that have a page, of any size.
pub fn resident_bytes() -> Option<usize> {
    let space = Global::get()?.space();
    pages::resident_bytes(space.base()..space.base() + space.size())
}

/// Prints one line on standard error, and keeps it for the statistics. Does not allocate.
pub fn notice(text: fmt::Arguments<'_>) {
    notice::post(Topic::Other, text);
}
