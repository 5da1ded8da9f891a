//! What the C and MPI libraries need of the heap's insides, chiefly to answer another library's
//! `ibv_reg_mr` with the keys of a whole region.

use std::fmt;
use std::ops::Range;

use crate::attach::{self, Attachment, Terms};
use crate::device::{Access, Device};
use crate::error::Error;
use crate::global::Global;
use crate::os::fork::Process;
use crate::os::notice::{self, Topic};
use crate::os::pages;
use crate::space::{Purpose, Region, Space};
use crate::start;

/// Attaches a device that registers nothing up front, and then each region that [`key_and_hold`] asks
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

/// Whose a region is.
pub enum Owner {
    /// The global pool's, or a local arena's.
    Local,
    /// That of an arena which was [exposed lazily](super::raw::exposed_lazily).
    LazyArena,
    /// Any other arena's.
    OtherArena,
}

/// Whose region has all of `range`, if one has. Never starts the heap.
pub fn owner(range: &Range<usize>) -> Option<Owner> {
    let region = Global::get()?.space().region_holding(range)?;
    Some(match region.purpose() {
        Purpose::Global | Purpose::LocalArena => Owner::Local,
        Purpose::ApartArena if attach::is_exposed_lazily(region) => Owner::LazyArena,
        Purpose::ApartArena => Owner::OtherArena,
    })
}

/// The key for a range that is not empty, after registering its region if need be, and a hold on that region.
///
/// # Errors
/// Whatever stopped the registration.
///
/// # Safety
/// The range does not wrap around. If it begins in the heap, it does so in a region that keeps a live block.
pub unsafe fn key_and_hold<D: Device>(
    nic: &Attachment<D>,
    range: Range<usize>,
) -> Result<(D::Key, Hold), Error> {
    // SAFETY: the caller's promise.
    let key = unsafe { nic.key(range.start, range.len(), true) }?;
    // Only now is it settled which region that is: one may be split just before it is first registered.
    let space = start::heap()?.space();
    let region = space.region_holding(&range).ok_or(Error::not_in_heap(range.start, range.len(), true))?;
    space.hold(region);
    Ok((key, Hold { space, region }))
}

/// Keeps a region's addresses out of use, even once its pages have gone. It does not keep the pages.
///
/// Dropping it waits for no session and no system call, so a `madvise` hook may do that.
pub struct Hold {
    space: &'static Space,
    region: &'static Region,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.space.drop_hold(self.region);
    }
}

/// Installs the heap's fork handlers, which do nothing until there is a heap. Handlers that are installed
/// later run before them, and so with none of the heap's locks held.
pub fn install_fork_handlers() {
    Process::current();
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
