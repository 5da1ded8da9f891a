//! Telling the MPI library which registrations are this crate's own.
//!
//! That library answers other libraries' requests for its memory with the keys of a wider registration. Ours may reach
//! it too, by way of libfabric, and must get keys of their own, since a grant promises a key that is exact and ends.
//! It may have a copy of this crate other than ours, so it is also told through a symbol that it exports.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local! {
    static DEPTH: Cell<isize> = const { Cell::new(0) };
}

/// Whether this thread is inside a device's `register`, called by any copy of this crate.
pub(crate) fn is_own_request() -> bool {
    DEPTH.get() != 0
}

/// `change` is 1 as such a call begins, and -1 as it ends.
pub(crate) fn nest_own_request(change: isize) {
    DEPTH.set(DEPTH.get().wrapping_add(change));
}

/// The way to the MPI library's [`nest_own_request`], if that library is loaded.
#[derive(Clone, Copy)]
pub(super) struct OwnRequests(Option<extern "C" fn(isize)>);

impl OwnRequests {
    /// It takes the loader's lock, so call it with none of ours held.
    pub(super) fn find() -> Self {
        // SAFETY: the name is terminated.
        let found = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__rdma_heap_nest_own_request".as_ptr()) };
        // SAFETY: it is null, or the MPI library's function of this type, and that library is never unloaded.
        Self(unsafe { std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn(isize)>>(found) })
    }

    fn nest(self, change: isize) {
        match self.0 {
            Some(in_the_library) => in_the_library(change),
            None => nest_own_request(change),
        }
    }
}

/// Counts this thread as inside a device's `register` until it is dropped, even if the device panics.
///
/// The count is relaxed: it only tells a caller with a timeout whether to leave the device to another thread.
pub(super) struct Registering<'a>(&'a AtomicUsize, OwnRequests);

impl<'a> Registering<'a> {
    pub(super) fn begin(count: &'a AtomicUsize, own_requests: OwnRequests) -> Self {
        count.fetch_add(1, Relaxed);
        own_requests.nest(1);
        Self(count, own_requests)
    }
}

impl Drop for Registering<'_> {
    fn drop(&mut self) {
        self.1.nest(-1);
        self.0.fetch_sub(1, Relaxed);
    }
}
