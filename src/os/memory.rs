//! Reserving addresses, and putting pages behind them.
//!
//! Pages are dropped only through libc's `madvise` and `munmap` symbols, never a raw system call:
//! the registration caches of UCX and others hook those symbols to learn that their keys are stale.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

use super::{Errno, pages};

/// Linux 6.1. The `libc` crate has it for glibc only.
const MADV_COLLAPSE: i32 = 25;

/// The layers above count in addresses. This turns one back into a pointer.
#[inline(always)]
pub(crate) fn pointer(address: usize) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address)
}

fn void(address: usize) -> *mut c_void {
    pointer(address).cast()
}

/// # Safety
/// With `MAP_FIXED`, the range is the caller's and its contents are dead.
unsafe fn mmap(address: usize, len: usize, protection: i32, flags: i32) -> Result<usize, Errno> {
    // SAFETY: only `MAP_FIXED` can disturb another mapping, and the caller answers for that.
    let mapped =
        unsafe { libc::mmap(void(address), len, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0) };
    if mapped == libc::MAP_FAILED { Err(Errno::last()) } else { Ok(mapped.expose_provenance()) }
}

/// Maps zeroed room for `count` values.
pub(super) fn map_for<T>(count: usize, protection: i32) -> Result<NonNull<T>, Errno> {
    const { assert!(align_of::<T>() <= 4096, "a mapping is aligned to a page, and no further") };
    NonNull::new(pointer(map(count * size_of::<T>(), protection)?).cast()).ok_or(Errno(libc::ENOMEM))
}

fn map(len: usize, protection: i32) -> Result<usize, Errno> {
    // SAFETY: not `MAP_FIXED`.
    unsafe { mmap(0, len, protection, 0) }
}

/// # Safety
/// The range is the caller's, and nothing uses it again.
pub(crate) unsafe fn unmap(range: Range<usize>) {
    if !range.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(void(range.start), range.len()) };
    }
}

/// Reserves exactly these addresses. `EEXIST` means that something is there.
pub(crate) fn reserve_at(start: usize, len: usize) -> Result<usize, Errno> {
    // SAFETY: this flag replaces nothing.
    let mapped = unsafe { mmap(start, len, PROT_NONE, MAP_FIXED_NOREPLACE) }?;
    if mapped != start {
        // SAFETY: just mapped, by a kernel before 4.17, which takes the address as a hint.
        unsafe { unmap(mapped..mapped + len) };
        return Err(Errno(libc::EEXIST));
    }
    Ok(start)
}

/// Reserves `size` addresses, a power of two, aligned to `size`.
pub(crate) fn reserve_aligned(size: usize) -> Result<usize, Errno> {
    if let Ok(double) = map(2 * size, PROT_NONE) {
        let start = double.next_multiple_of(size);
        for spare in [double..start, start + size..double + 2 * size] {
            // SAFETY: just mapped.
            unsafe { unmap(spare) };
        }
        return Ok(start);
    }
    // `ulimit -v` leaves no room for double. Ask where the kernel would put it, and try below that.
    let hint = map(size, PROT_NONE)?;
    // SAFETY: just mapped.
    unsafe { unmap(hint..hint + size) };
    let mut slots = (1..=hint / size).rev().take(64);
    slots.find_map(|slot| reserve_at(slot * size, size).ok()).ok_or(Errno(libc::ENOMEM))
}

/// This is where the kernel applies its overcommit policy.
pub(crate) fn make_writable(range: Range<usize>) -> Result<(), Errno> {
    // SAFETY: granting access changes no byte.
    Errno::check(unsafe { libc::mprotect(void(range.start), range.len(), PROT_READ | PROT_WRITE) })
}

/// Why [`map_hugetlb`] failed.
pub(crate) enum HugetlbError {
    /// The range is as it was.
    Refused(Errno),
    /// The range may have dropped out of the reservation, and must never be used again.
    RangeLost(Errno),
}

/// Puts hugetlb pages of `page` bytes behind reserved addresses. They are not yet faulted in.
///
/// # Safety
/// The range is the caller's and its contents are dead.
pub(crate) unsafe fn map_hugetlb(range: Range<usize>, page: usize) -> Result<(), HugetlbError> {
    let flags = libc::MAP_HUGETLB | (page.ilog2() as i32) << libc::MAP_HUGE_SHIFT;
    let protection = PROT_READ | PROT_WRITE;
    // A failed `MAP_FIXED` leaves a hole for any thread's `mmap` to fill, so fail elsewhere if we can.
    // SAFETY: not `MAP_FIXED`.
    let trial = unsafe { mmap(0, range.len(), protection, flags) }.map_err(HugetlbError::Refused)?;
    // SAFETY: just mapped.
    unsafe { unmap(trial..trial + range.len()) };
    // SAFETY: the caller's promise.
    match unsafe { mmap(range.start, range.len(), protection, flags | MAP_FIXED) } {
        Ok(_) => Ok(()),
        Err(errno) if reserve_at(range.start, range.len()).is_ok() => Err(HugetlbError::Refused(errno)),
        Err(errno) => Err(HugetlbError::RangeLost(errno)),
    }
}

/// Drops the pages. The range stays usable and reads as zeros.
///
/// # Safety
/// The range is the caller's and its contents are dead.
pub(crate) unsafe fn discard(range: Range<usize>) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    Errno::check(unsafe { libc::madvise(void(range.start), range.len(), libc::MADV_DONTNEED) })
}

/// Drops the pages and makes the range a bare reservation again. After an error its state is unknown.
///
/// # Safety
/// The range is the caller's and its contents are dead.
pub(crate) unsafe fn decommit(range: Range<usize>) -> Result<(), Errno> {
    // SAFETY: the caller's promise. This is for the hooks; the new mapping drops the pages anyway.
    _ = unsafe { discard(range.clone()) };
    // SAFETY: the caller's promise.
    unsafe { mmap(range.start, range.len(), PROT_NONE, MAP_FIXED) }.map(drop)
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
}

pub(crate) fn advise(range: Range<usize>, advice: Advice) -> Result<(), Errno> {
    // SAFETY: no `Advice` changes a byte.
    Errno::check(unsafe { libc::madvise(void(range.start), range.len(), advice as i32) })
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

/// Asks that pages not yet touched come from a NUMA node, and from others only when it is full.
pub(crate) fn prefer_node(range: Range<usize>, node: u32) -> Result<(), Errno> {
    const NODES: usize = 1024;
    let mut mask = [0u64; NODES / 64];
    *mask.get_mut(node as usize / 64).ok_or(Errno(libc::EINVAL))? = 1 << (node % 64);
    let policy = libc::MPOL_PREFERRED;
    // SAFETY: the kernel reads one bit fewer than it is told, which is the whole mask.
    Errno::check(unsafe {
        libc::syscall(libc::SYS_mbind, range.start, range.len(), policy, mask.as_ptr(), NODES + 1, 0)
    })
}
