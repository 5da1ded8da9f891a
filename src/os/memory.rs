//! Mapping addresses, and putting pages behind them.
//!
//! Pages are dropped only through libc's symbols, never a raw system call, and `munmap` hears of every
//! one. The registration caches of UCX, MVAPICH2 and others hook it to learn that their keys are stale.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

use super::sanitizers::Unobserved;
use super::{Errno, Zeroable, pages};

/// Linux 6.1. The `libc` crate has it for glibc only.
const MADV_COLLAPSE: i32 = 25;
/// Linux 5.18.
const MADV_DONTNEED_LOCKED: i32 = 24;

/// Set once the program has asked that the heap never unmap or drop a page. Relaxed: it guards no data.
pub(crate) static KEEPS_PAGES: AtomicBool = AtomicBool::new(false);

/// The layers above count in addresses. This turns one back into a pointer.
#[inline(always)]
pub(crate) fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}

fn void(address: usize) -> *mut c_void {
    pointer(address).cast()
}

fn mmap(address: usize, len: usize, protection: i32, flags: i32) -> Result<usize, Errno> {
    debug_assert_eq!(flags & libc::MAP_FIXED, 0);
    // ThreadSanitizer would take it for this thread's write to all of it, and other threads' blocks will be there.
    let _unobserved = Unobserved::begin();
    // SAFETY: without `MAP_FIXED`, a new mapping disturbs no other.
    let mapped =
        unsafe { libc::mmap(void(address), len, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0) };
    if mapped == libc::MAP_FAILED { Err(Errno::last()) } else { Ok(mapped.expose_provenance()) }
}

/// Maps zeroed room for `count` values.
pub(super) fn map_for<T>(count: usize) -> Result<NonNull<T>, Errno> {
    const { assert!(align_of::<T>() <= 4096, "a mapping is aligned to a page, and no further") };
    let address = mmap(0, count * size_of::<T>(), PROT_READ | PROT_WRITE, 0)?;
    NonNull::new(pointer(address).cast()).ok_or(Errno(libc::ENOMEM))
}

/// Maps `bytes` of zeros by a bare system call. No other library hooks that, so it may be made under any lock.
pub(super) fn mmap_unhooked(bytes: usize) -> Result<NonNull<u8>, Errno> {
    let (rights, flags) = (i64::from(PROT_READ | PROT_WRITE), i64::from(MAP_PRIVATE | MAP_ANONYMOUS));
    // SAFETY: without `MAP_FIXED`, a new mapping disturbs no other.
    let address = unsafe { libc::syscall(libc::SYS_mmap, 0usize, bytes, rights, flags, -1i64, 0usize) };
    super::sanitizers::order_bare_mappings();
    Errno::check(address)?;
    NonNull::new(pointer(address as usize)).ok_or(Errno(libc::ENOMEM))
}

/// A zeroed value for the rest of the process's life. See [`mmap_unhooked`].
pub(crate) fn map_unhooked<T: Zeroable>() -> Result<&'static T, Errno> {
    const { assert!(align_of::<T>() <= 4096, "a mapping is aligned to a page, and no further") };
    // SAFETY: the mapping is new, holds a valid value, and is never removed.
    Ok(unsafe { mmap_unhooked(size_of::<T>())?.cast().as_ref() })
}

/// Moves a value to a mapping of its own, for the rest of the process's life. See [`mmap_unhooked`].
pub(crate) fn keep_unhooked<T>(value: T) -> Result<&'static T, Errno> {
    const { assert!(align_of::<T>() <= 4096, "a mapping is aligned to a page, and no further") };
    // SAFETY: the mapping is new, fits a `T`, and is never removed.
    Ok(unsafe { mmap_unhooked(size_of::<T>())?.cast::<MaybeUninit<T>>().as_mut() }.write(value))
}

/// As [`map_unhooked`], but every child finds the value zeroed again, however it was made. That needs Linux 4.14.
pub(super) fn map_wiped_in_children<T: Zeroable>() -> Result<&'static T, Errno> {
    let value = map_unhooked::<T>()?;
    // SAFETY: the mapping has nothing else, and zeros are a valid value.
    Errno::check(unsafe { libc::syscall(libc::SYS_madvise, value, size_of::<T>(), libc::MADV_WIPEONFORK) })?;
    Ok(value)
}

/// Undoes [`map_for`].
///
/// # Safety
/// [`map_for`] gave this room for `count` values, or `count` is zero. Nothing uses it again.
pub(super) unsafe fn unmap_for<T>(room: NonNull<T>, count: usize) {
    let start = room.addr().get();
    // SAFETY: this is the whole of the caller's mapping. A refusal costs only memory.
    _ = unsafe { unmap(start..start + count * size_of::<T>()) };
}

/// Gives addresses back to the kernel. An empty range is ignored.
///
/// # Safety
/// The range is the caller's, and nothing uses it again.
pub(crate) unsafe fn unmap(range: Range<usize>) -> Result<(), Errno> {
    if range.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller gives the range up, so no reference into it is left to dangle.
    Errno::check(unsafe { libc::munmap(void(range.start), range.len()) })
}

/// Maps exactly these addresses, or nothing. `EEXIST` means that something is there.
fn map_exactly(range: Range<usize>, protection: i32, flags: i32) -> Result<(), Errno> {
    let mapped = mmap(range.start, range.len(), protection, flags)?;
    if mapped != range.start {
        // SAFETY: just mapped, by a kernel that took the address as a hint.
        _ = unsafe { unmap(mapped..mapped + range.len()) };
        return Err(Errno(libc::EEXIST));
    }
    Ok(())
}

/// Takes these addresses, with no access. `EEXIST` means that something is there.
pub(crate) fn reserve(range: Range<usize>) -> Result<(), Errno> {
    map_exactly(range, PROT_NONE, MAP_FIXED_NOREPLACE)
}

/// As [`reserve`], but making them writable will not count against the kernel's guess at what can be committed.
pub(crate) fn reserve_uncounted(range: Range<usize>) -> Result<(), Errno> {
    map_exactly(range, PROT_NONE, MAP_FIXED_NOREPLACE | libc::MAP_NORESERVE)
}

/// As [`reserve`], for addresses that a sanitizer may not let the program have. It would move a firm
/// request to address zero, where it lets a hint go.
pub(crate) fn reserve_by_hint(range: Range<usize>) -> Result<(), Errno> {
    map_exactly(range, PROT_NONE, 0)
}

/// Allows reading and writing of reserved addresses. This is where the kernel applies its overcommit policy.
pub(crate) fn make_writable(range: Range<usize>) -> Result<(), Errno> {
    // SAFETY: granting access changes no byte.
    Errno::check(unsafe { libc::mprotect(void(range.start), range.len(), PROT_READ | PROT_WRITE) })
}

/// Maps hugetlb pages of `page` bytes at these addresses. They are not yet faulted in.
pub(crate) fn map_hugetlb(range: Range<usize>, page: usize) -> Result<(), Errno> {
    let flags = libc::MAP_HUGETLB | (page.ilog2() as i32) << libc::MAP_HUGE_SHIFT;
    map_exactly(range, PROT_READ | PROT_WRITE, flags | MAP_FIXED_NOREPLACE)
}

/// Tells any library that hooks `munmap` to forget these pages, which stay as they are.
pub(crate) fn announce_unmapping(pages: Range<usize>) {
    debug_assert!(!pages.is_empty() && pages.start.is_multiple_of(pages::base_size()));
    // SAFETY: the kernel refuses a start that is not on a page, and changes nothing.
    unsafe { libc::munmap(void(pages.start + 1), pages.len() - 1) };
}

/// Drops the pages. The range stays usable and reads as zeros.
///
/// # Safety
/// The range is the caller's and its contents are dead.
pub(crate) unsafe fn discard(range: Range<usize>) -> Result<(), Errno> {
    // SAFETY: nobody needs the bytes that this turns to zero.
    let drop_with = |advice| Errno::check(unsafe { libc::madvise(void(range.start), range.len(), advice) });
    match drop_with(libc::MADV_DONTNEED) {
        // The program has called `mlockall`.
        Err(Errno(libc::EINVAL)) => drop_with(MADV_DONTNEED_LOCKED),
        result => result,
    }
}

/// Drops the whole pages in part of a side table. A refusal costs only memory.
///
/// # Safety
/// The range is the caller's and its contents are dead.
pub(crate) unsafe fn discard_whole_pages(range: Range<usize>) {
    let page = pages::base_size();
    let whole = range.start.next_multiple_of(page)..range.end / page * page;
    if !whole.is_empty() {
        // SAFETY: these pages lie in the caller's range.
        _ = unsafe { discard(whole) };
    }
}

/// Advice that changes no byte.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Advice {
    HugePages = libc::MADV_HUGEPAGE,
    BasePages = libc::MADV_NOHUGEPAGE,
    Collapse = MADV_COLLAPSE,
    Populate = libc::MADV_POPULATE_WRITE,
    KeepInChild = libc::MADV_DOFORK,
    HideFromChild = libc::MADV_DONTFORK,
}

/// `madvise`.
pub(crate) fn advise(range: Range<usize>, advice: Advice) -> Result<(), Errno> {
    // SAFETY: no `Advice` changes a byte.
    Errno::check(unsafe { libc::madvise(void(range.start), range.len(), advice as i32) })
}

/// As [`advise`], by a bare system call, for a caller that holds a lock which another library's hook might need.
pub(crate) fn advise_unhooked(range: Range<usize>, advice: Advice) -> Result<(), Errno> {
    // SAFETY: no `Advice` changes a byte.
    Errno::check(unsafe { libc::syscall(libc::SYS_madvise, range.start, range.len(), advice as i32) })
}

/// Faults the range in for writing. Where a touch would raise `SIGBUS`, this returns an error.
pub(crate) fn populate(range: Range<usize>) -> Result<(), Errno> {
    match advise(range.clone(), Advice::Populate) {
        Err(Errno(libc::EINVAL)) => range.step_by(pages::base_size()).try_for_each(touch_in_kernel),
        result => result,
    }
}

/// Before Linux 5.14 there is no `MADV_POPULATE_WRITE`, so have the kernel add zero to a word.
fn touch_in_kernel(address: usize) -> Result<(), Errno> {
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let nobody = 0u32;
    // SAFETY: an atomic addition of zero changes no byte, and futex waiters expect spurious wake-ups.
    Errno::check(unsafe {
        libc::syscall(libc::SYS_futex, &raw const nobody, operation, 0, 0usize, address, add_zero)
    })
}

/// Asks that pages not yet touched come from these NUMA nodes in turn, and from others only when they are full.
pub(crate) fn prefer_nodes(range: Range<usize>, nodes: &[u32]) -> Result<(), Errno> {
    const NODES: usize = 1024;
    let mut mask = [0u64; NODES / 64];
    for &node in nodes {
        *mask.get_mut(node as usize / 64).ok_or(Errno(libc::EINVAL))? |= 1 << (node % 64);
    }
    let policy = if nodes.len() > 1 { libc::MPOL_INTERLEAVE } else { libc::MPOL_PREFERRED };
    // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
    Errno::check(unsafe {
        libc::syscall(libc::SYS_mbind, range.start, range.len(), policy, mask.as_ptr(), NODES + 1, 0)
    })
}
