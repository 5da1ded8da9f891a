//! The two refusals that only a registration of a caller's own bytes meets, and one of whole grains never does.

use std::ops::Range;

use super::Registration;
use super::hiding;
use crate::device::verbs::library::Library;
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::os::memory::{self, Advice};
use crate::os::{mappings, pages};
use crate::size::Size;

const RETRIES: usize = 8;

/// Calls `attempt`, which registers `range`, and gets round or explains those refusals.
pub(crate) fn register<D: Device>(
    range: &Range<usize>,
    access: Access,
    attempt: impl Fn() -> Result<Registration<D>, Error>,
) -> Result<Registration<D>, Error> {
    let error = match attempt() {
        Ok(registration) => return Ok(registration),
        Err(error) => error,
    };
    match error.raw_os_error() {
        // It may be a GPU's memory, in a program that has opened no `Gpu`.
        #[cfg(feature = "cuda")]
        Some(libc::EFAULT) if crate::device::cuda::driver::Driver::join() => register(range, access, attempt),
        Some(libc::EFAULT) => Err(explain_fault(range, access, error)),
        Some(libc::EINVAL) => register_part_of_huge_page(range, error, attempt),
        _ => Err(error),
    }
}

/// After `ibv_fork_init`, libibverbs gives `EINVAL` for part of a hugetlb page, which the kernel cannot
/// hide from children. If that may be what `error` is, tries again with the whole page hidden already.
fn register_part_of_huge_page<D: Device>(
    range: &Range<usize>,
    error: Error,
    attempt: impl Fn() -> Result<Registration<D>, Error>,
) -> Result<Registration<D>, Error> {
    let page = mappings::page_size(range.start).filter(|&page| page > pages::base_size());
    let whole = page.map(|page| range.start / page * page..range.end.next_multiple_of(page));
    let whole =
        whole.filter(|whole| whole != range && Library::is_loaded() && hiding::is_needless()).ok_or(error)?;
    let hidden = || {
        hiding::keeping_visible(&whole, || {
            _ = memory::advise(whole.clone(), Advice::HideFromChild);
            attempt()
        })
    };
    // Another thread, done with the same page, may show it again too soon for us.
    for _ in 0..RETRIES {
        if let Ok(registration) = hidden() {
            return Ok(registration);
        }
    }
    hidden()
}

/// A device says only "bad address" when it is asked to write a constant.
fn explain_fault(range: &Range<usize>, access: Access, error: Error) -> Error {
    let read_only = |address| mappings::at(address).is_some_and(|it| it.readable && !it.writable);
    if !access.contains(Access::LOCAL_WRITE) || !(read_only(range.start) || read_only(range.end - 1)) {
        return error;
    }
    let text = format_args!(
        "the {} at {:#x} are mapped read-only, so a device cannot write them. Receive into writable memory, or \
         register these for reading only.",
        Size(range.len()),
        range.start
    );
    Error::new(ErrorKind::InvalidInput, text).with_errno(error.raw_os_error())
}
