//! What the C and MPI libraries need of the heap's insides, chiefly to answer another library's
//! `ibv_reg_mr` with the keys of a larger registration.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use crate::attach::{Attachment, Terms};
pub use crate::cache::HeapWatch;
use crate::device::{Access, Device};
use crate::error::Error;
use crate::global::Global;
use crate::os::fork::Process;
use crate::os::memory::Advice;
use crate::os::notice::{self, Topic};
use crate::os::{file, mappings, memory, pages};
use crate::pool::Purpose;
use crate::registrar::{TOTALS, hiding};
use crate::space::GRAIN;
pub use crate::space::Hold;
use crate::start;

/// Attaches a device that registers nothing up front, and then the memory that [`key_and_hold`] asks
/// about, with exactly `access`.
///
/// # Errors
/// If there is no heap.
///
/// # Safety
/// The caller answers for what peers do with `access`.
pub unsafe fn attach_lazily<D: Device>(device: D, access: Access) -> Result<Attachment<D>, Error> {
    let terms = Terms { access, lazy: true, for_library: true };
    // SAFETY: the caller answers for what peers do with `access`, which is all that `new` asks.
    unsafe { Attachment::new(start::heap_with_upkeep()?, device, terms) }
}

/// The key for a range that is not empty, if it is registered already.
///
/// # Safety
/// If the range begins in the heap, it does so in a live block.
#[inline]
pub unsafe fn known_key<D: Device>(nic: &Attachment<D>, address: usize, len: usize) -> Option<D::Key> {
    address.checked_add(len)?;
    // SAFETY: the range does not wrap around, and the caller's live block keeps its registration from ending.
    unsafe { nic.known_key(address, len) }
}

/// Whose some memory is.
pub enum Owner {
    /// The global pool's, or a local arena's.
    Local,
    /// That of an arena which was [exposed lazily](super::blocks::exposed_lazily).
    LazyArena,
    /// Any other arena's.
    OtherArena,
}

/// Whose all of `range` is, if one registration could cover it. Never starts the heap.
pub fn owner(range: &Range<usize>) -> Option<Owner> {
    let zone = Global::get()?.tables.lock_zone_at(range.start)?;
    zone.block_grains(&(range.start..range.end.max(range.start + 1)))?;
    Some(match zone.policy.purpose {
        Purpose::Local => Owner::Local,
        Purpose::ExposedLazily => Owner::LazyArena,
        Purpose::Placed | Purpose::Exposed => Owner::OtherArena,
    })
}

/// The key for a range that is not empty, after registering it if need be, and a hold on its addresses. The
/// key is valid until a `munmap` hook hears of the range. The flag says whether a registration was made.
///
/// `keyed` is the sum of the ranges whose holds the caller still has from `nic`. `None` means that registering
/// would pin too much besides them, so the caller should register the range itself.
///
/// # Errors
/// Whatever stopped the registration.
pub fn key_and_hold<D: Device>(
    nic: &Attachment<D>,
    range: Range<usize>,
    keyed: usize,
) -> Result<Option<(D::Key, Hold, bool)>, Error> {
    let made = || nic.registrar().counters.made.load(Relaxed);
    let before = made();
    Ok(nic.key_and_hold(range, keyed)?.map(|(key, hold)| (key, hold, made() != before)))
}

/// Ends the registrations that are idle: empty ones on any device, and those of `nics` that have no hold.
/// Returns whether there were any.
///
/// # Safety
/// The keys of `nics` are got from [`key_and_hold`] alone, and used only while their holds live.
pub unsafe fn make_room<D: Device>(nics: &[Attachment<D>]) -> bool {
    let before = TOTALS.ended.load(Relaxed);
    if let Some(any) = nics.first() {
        any.make_room();
    }
    for nic in nics {
        // SAFETY: the caller uses no key of it without a hold.
        if let Err(error) = unsafe { nic.withdraw_unheld() } {
            notice::once!(Other, "{error}");
        }
    }
    TOTALS.ended.load(Relaxed) != before
}

/// Whether a fork leaves pinned pages with the parent, as it does since Linux 5.12 and on RHEL 8. It may load
/// libibverbs.
pub fn forks_keep_pins() -> bool {
    crate::device::verbs::library::kernel_copies_on_fork()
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
    let settings = crate::settings()?;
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

/// Has every registration cache that hooks `munmap` forget a range that is not empty. Its pages stay.
pub fn make_caches_forget(range: &Range<usize>) {
    let page = pages::base_size();
    memory::announce_unmapping(range.start / page * page..range.end.next_multiple_of(page));
}

/// Shows children again the part of the heap that libibverbs has just registered for another library, if it has hidden
/// that needlessly. The child's `malloc` may put a block there.
///
/// A mark of the program's own goes too, as it would when libibverbs deregisters. Looking for one takes a walk of the
/// page tables, which is too slow for each message.
pub fn show_children(range: &Range<usize>) {
    if owner(&(range.start..range.start)).is_some() && hiding::is_needless() {
        let show = |page| {
            memory::advise(range.start / page * page..range.end.next_multiple_of(page), Advice::KeepInChild)
        };
        // A hugetlb page is shown whole.
        _ = show(pages::base_size()).or_else(|_| show(GRAIN));
    }
}

/// What kind of memory the kernel has at an address.
pub enum Mapped {
    /// Private and anonymous, as `malloc`'s is.
    Anonymous,
    /// The CPU cannot read it, as with a GPU's.
    Unreadable,
    /// A file, shared memory, or nothing.
    Other,
}

/// Asks the kernel what is at `address`, which is slow before Linux 6.11.
pub fn mapped_at(address: usize) -> Mapped {
    match mappings::at(address) {
        Some(mapping) if !mapping.readable => Mapped::Unreadable,
        Some(mapping) if mapping.anonymous && !mapping.shared => Mapped::Anonymous,
        _ => Mapped::Other,
    }
}

/// The most bytes that this process has had resident, by the kernel's count.
pub fn peak_resident() -> Option<usize> {
    file::find_line(c"/proc/self/status", |line| file::kilobytes(line, "VmHWM:"))
}
