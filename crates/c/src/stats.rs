//! Statistics. The caller says how large its struct is, so fields can be added at the end.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use rdma_heap::{ArenaStats, CacheMode, RegistrationCache, Stats, Usage};

use crate::arena::rdma_heap_arena;
use crate::boundary::{Failure, guarded, required, status, write_sized};
use crate::nic::{either, rdma_heap_nic};

/// A number of bytes, and the most that it has been.
#[repr(C)]
pub struct rdma_heap_usage {
    /// Now.
    pub current: u64,
    /// The most so far.
    pub peak: u64,
}

impl From<Usage> for rdma_heap_usage {
    fn from(usage: Usage) -> Self {
        Self { current: usage.current as u64, peak: usage.peak as u64 }
    }
}

/// The heap at one moment.
#[repr(C)]
pub struct rdma_heap_stats {
    /// In live blocks, each rounded up to its size class. The peak counts whole slabs.
    pub in_use: rdma_heap_usage,
    /// Mapped, touched or not.
    pub committed: rdma_heap_usage,
    /// On huge pages by the kernel's count, as of the last `rdma_heap_measure_stats`.
    pub huge: rdma_heap_usage,
    /// Registered, foreign memory included. Each device counts the same memory again.
    pub registered: rdma_heap_usage,
    /// The heap's limit, or 0 if it has none.
    pub limit: u64,
    /// The arenas that have a handle or a buffer.
    pub arenas: u64,
    /// The registrations now.
    pub registrations: u64,
    /// The registrations ever made.
    pub registrations_made: u64,
    /// The registrations that a device ever refused, those that a retry made good included.
    pub registrations_failed: u64,
}

impl From<Stats> for rdma_heap_stats {
    fn from(stats: Stats) -> Self {
        Self {
            in_use: stats.in_use.into(),
            committed: stats.committed.into(),
            huge: stats.huge.unwrap_or_default().into(),
            registered: stats.registered.into(),
            limit: stats.limit.unwrap_or(0) as u64,
            arenas: stats.arenas.len() as u64,
            registrations: stats.registrations as u64,
            registrations_made: stats.registrations_made,
            registrations_failed: stats.registrations_failed,
        }
    }
}

/// An arena at one moment.
#[repr(C)]
pub struct rdma_heap_arena_stats {
    /// In live blocks, each rounded up to its size class. The peak counts whole slabs.
    pub in_use: rdma_heap_usage,
    /// Taken from the heap, in use or not.
    pub held: rdma_heap_usage,
    /// Its limit, or 0 if it has none.
    pub limit: u64,
    /// The allocations that failed or timed out.
    pub refusals: u64,
}

impl From<ArenaStats> for rdma_heap_arena_stats {
    fn from(stats: ArenaStats) -> Self {
        Self {
            in_use: stats.in_use.into(),
            held: stats.held.into(),
            limit: stats.limit.unwrap_or(0) as u64,
            refusals: stats.refusals,
        }
    }
}

/// One device's cache of registrations. Local access to the heap is neither a hit nor a miss.
#[repr(C)]
pub struct rdma_heap_cache_stats {
    /// Calls that an entry served.
    pub hits: u64,
    /// Calls that went to the device.
    pub misses: u64,
    /// Idle entries that went to make room.
    pub evictions: u64,
    /// Entries that went because their pages did.
    pub invalidations: u64,
    /// Misses whose memory could not be watched, and whose entry therefore went with its keys.
    pub unwatchable: u64,
    /// The entries now.
    pub entries: u64,
    /// The sum of their lengths.
    pub bytes: u64,
    /// 0 if no entry can outlive its keys, as where userfaultfd is forbidden. Otherwise 1.
    pub watching: u64,
}

/// Fills `stats`, with no system call. `size` is `sizeof *stats`.
///
/// # Safety
/// `stats` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_get_stats(stats: *mut rdma_heap_stats, size: usize) -> c_int {
    // SAFETY: `stats` is null, which is refused, or has room for `size` bytes.
    status(|| unsafe { write_sized(&rdma_heap::stats().into(), stats, size, "stats") })
}

/// Like `rdma_heap_get_stats`, after asking the kernel how much is on huge pages, which takes
/// milliseconds in a large process.
///
/// # Safety
/// `stats` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_measure_stats(stats: *mut rdma_heap_stats, size: usize) -> c_int {
    // SAFETY: `stats` is null, which is refused, or has room for `size` bytes.
    status(|| unsafe { write_sized(&rdma_heap::measure_stats().into(), stats, size, "stats") })
}

/// Writes the table that `RDMA_HEAP_REPORT=1` prints. As `snprintf` does, it terminates the text,
/// cuts it to `size`, and returns its whole length.
///
/// # Safety
/// `text` is NULL, or has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_format_stats(text: *mut c_char, size: usize) -> usize {
    let table = guarded(|| Ok(rdma_heap::measure_stats().to_string())).unwrap_or_default();
    if let Some(room) = size.checked_sub(1).filter(|_| !text.is_null()) {
        let len = table.floor_char_boundary(room);
        // SAFETY: `text` is not null, so it has `size` bytes, and `len` is below `size`, which leaves one for the
        // terminator.
        unsafe {
            text.copy_from_nonoverlapping(table.as_ptr().cast(), len);
            text.add(len).write(0);
        }
    }
    table.len()
}

/// Writes a heap profile of what is live now to the file `path`, for `rdma-heap profile` or `pprof`.
///
/// Fails with `EINVAL` unless the program was started with `RDMA_HEAP_PROFILE` set, and otherwise with the
/// system's error, such as `ENOSPC`.
///
/// # Safety
/// `path` is NULL or a terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_write_profile(path: *const c_char) -> c_int {
    status(|| {
        // SAFETY: it is null, which `required` refuses, or a string that lasts for the call.
        let path = unsafe { required(path, "path").map(|_| CStr::from_ptr(path)) }?;
        rdma_heap::write_profile(OsStr::from_bytes(path.to_bytes()))
            .map_err(|error| Failure::new(error.raw_os_error().unwrap_or(libc::EINVAL), error))
    })
}

/// Like `rdma_heap_get_stats`, for one arena.
///
/// # Safety
/// `arena` has not been destroyed, and `stats` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_get_arena_stats(
    arena: *const rdma_heap_arena,
    stats: *mut rdma_heap_arena_stats,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let now = unsafe { required(arena, "arena") }?.stats().into();
        // SAFETY: `stats` is null, which is refused, or has room for `size` bytes.
        unsafe { write_sized(&now, stats, size, "stats") }
    })
}

/// Like `rdma_heap_get_stats`, for one device's cache.
///
/// # Safety
/// `nic` is attached, and `stats` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_get_cache_stats(
    nic: *const rdma_heap_nic,
    stats: *mut rdma_heap_cache_stats,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or is attached, so it lasts for this call.
        let nic = unsafe { required(nic, "nic") }?;
        let now = either!(&nic.0, nic => nic.cache().map(RegistrationCache::stats))?;
        let now = rdma_heap_cache_stats {
            hits: now.hits,
            misses: now.misses,
            evictions: now.evictions,
            invalidations: now.invalidations,
            unwatchable: now.unwatchable,
            entries: now.entries as u64,
            bytes: now.bytes as u64,
            watching: (now.mode == CacheMode::Watching).into(),
        };
        // SAFETY: `stats` is null, which is refused, or has room for `size` bytes.
        unsafe { write_sized(&now, stats, size, "stats") }
    })
}
