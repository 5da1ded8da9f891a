//! What the command line needs from below the public surface, so that it asks the machine the same
//! questions as the heap does, with the same code.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

pub use crate::device::verbs::survey::{
    DEVICE_VARIABLE, driver, is_management, is_software, library, named_device,
};
use crate::os::notice::{self, Topic};
use crate::os::{file, limits, pages};
pub use crate::registrar::hiding::keeping_visible;
use crate::{Error, Keys, Pages, Sink, Source, cache, start};

/// The soft and hard limits on pinned bytes, if they bind this process. `usize::MAX` is unlimited.
pub fn memlock() -> Option<(usize, usize)> {
    limits::memlock().map(|limit| (limit.soft, limit.hard))
}

/// The kernel's count of this process's pinned bytes.
pub fn pinned() -> Option<usize> {
    limits::pinned()
}

/// The kernel's estimate of the bytes that the machine can give without swapping.
pub fn memory_available() -> Option<usize> {
    file::find_line(c"/proc/meminfo", |line| file::kilobytes(line, "MemAvailable:"))
}

/// The size of a transparent huge page.
///
/// # Errors
/// Why this process gets none.
pub fn transparent_page_size() -> Result<usize, &'static str> {
    pages::transparent_size()
}

/// The free pages in the hugetlb pool of this page size, if the kernel has one.
pub fn hugetlb_available(page: usize) -> Option<usize> {
    pages::hugetlb_available(page)
}

/// Makes the first region, and gives its size and the pages that it got.
///
/// # Errors
/// Why there can be none.
pub fn first_region() -> Result<(usize, Pages), Error> {
    let first = start::heap()?.first_region()?;
    Ok((first.range.len(), first.pages))
}

/// Readies the first region's pages as an attachment does, with no device.
///
/// # Errors
/// Why there is no such region.
pub fn fault_in_first_region() -> Result<(), Error> {
    let first = start::heap()?.first_region()?;
    crate::prefault::prepare(first.range.clone(), first.pages);
    Ok(())
}

/// Keeps the heap's notices off standard error, for a caller that will show them itself.
pub fn hush_notices() {
    notice::HUSHED.store(true, Relaxed);
}

/// The notices so far that say that a setting is not in force.
pub fn setting_notices() -> Vec<&'static str> {
    notice::kept().filter(|notice| notice.0 == Topic::Setting).map(|notice| notice.1).collect()
}

/// Segments for memory that was registered straight with a device, as it would be without the heap.
///
/// # Safety
/// The registration behind `keys` covers `memory`, and both outlive the segments.
pub unsafe fn segments<'a>(memory: NonNull<[u8]>, keys: Keys) -> (Source<'a>, Sink<'a>) {
    let address = memory.as_ptr().expose_provenance();
    (Source::new(address, memory.len(), keys), Sink::new(address, memory.len(), keys))
}

/// Whether the cache can watch foreign memory with userfaultfd.
///
/// # Errors
/// Why not.
pub fn can_watch() -> Result<(), String> {
    cache::check_watching().map_err(|why| why.to_string())
}
