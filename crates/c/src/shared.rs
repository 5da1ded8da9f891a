//! Shared arenas. The other process needs only `mmap`.

use std::ffi::{c_int, c_void};
use std::os::fd::IntoRawFd;

use rdma_heap::internal::blocks;

use crate::arena::rdma_heap_arena;
use crate::boundary::{Failure, output, required, status};

const PRIVATE: &str = "this arena is in no file. Create it with RDMA_HEAP_ARENA_SHARED in `flags`.";

/// Gives a new descriptor of a shared arena's file, to send to another process and then close. It is
/// close-on-exec, and read-only if `writable` is 0. After a failure `*fd` is -1.
///
/// That process maps all `st_size` bytes with `MAP_SHARED | MAP_NORESERVE`. It cannot change the size.
/// For keys on a device of its own, it gives that mapping to `rdma_heap_register` once.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_open_file(
    arena: *const rdma_heap_arena,
    writable: c_int,
    fd: *mut c_int,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has room for an `int`.
        let fd = unsafe { output(fd, "fd") }?;
        *fd = -1;
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let arena = unsafe { required(arena, "arena") }?.exposed(PRIVATE)?;
        let file = match writable {
            0 => arena.read_only_fd()?,
            _ => arena.fd()?.try_clone_to_owned().map_err(|error| {
                let message =
                    format_args!("the arena's file cannot be opened again ({error}). Check `ulimit -n`.");
                Failure::new(error.raw_os_error().unwrap_or(libc::EMFILE), message)
            })?,
        };
        *fd = file.into_raw_fd();
        Ok(())
    })
}

/// Gives the place in a shared arena's file of `addr`, which is any byte of one of its blocks.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_file_offset(
    arena: *const rdma_heap_arena,
    addr: *const c_void,
    offset: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: `offset` is null, which is refused, or has room for a `size_t`.
        let offset = unsafe { output(offset, "offset") }?;
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let arena = unsafe { required(arena, "arena") }?;
        *offset = blocks::file_offset(arena.exposed(PRIVATE)?, addr.cast())?;
        Ok(())
    })
}
