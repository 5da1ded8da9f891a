//! Starting the heap, at the first call that can, and standing aside where it must.
//!
//! No call ever waits for the start. One that comes meanwhile, from libc or from another library's `mmap` hook,
//! is served by the next allocator.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rdma_heap::internal::{malloc as heap, views};

use crate::{errno, linking, next};

const NOT_YET: u8 = 0;
const STARTING: u8 = 1;
const READY: u8 = 2;
const DISABLED: u8 = 3;

static STATE: AtomicU8 = AtomicU8::new(NOT_YET);

/// Whether new blocks come from the heap. The first call that can starts it.
#[inline]
pub(crate) fn is_ready() -> bool {
    // Acquire: pairs with `start`.
    match STATE.load(Acquire) {
        READY => true,
        // The settings are in the environment.
        NOT_YET if linking::has_environment() => start(),
        _ => false,
    }
}

/// Starts the heap, unless another call has begun to. Returns whether this call has made it ready.
#[cold]
fn start() -> bool {
    // Relaxed: this only picks one call, and the store below publishes its work.
    if STATE.compare_exchange(NOT_YET, STARTING, Relaxed, Relaxed).is_err() {
        return false;
    }
    // SAFETY: only one call gets here. `build.rs` keeps the library loaded, and `tls` its thread-locals static.
    let is_ready = !linking::has_sanitizer() && errno::preserved(|| unsafe { heap::start() });
    if is_ready {
        // SAFETY: whoever loads this library has asked for that, and the manual says what it means.
        unsafe { rdma_heap_mpi::expose_local_memory() };
    }
    // Release: whoever sees this sees the heap.
    STATE.store(if is_ready { READY } else { DISABLED }, Release);
    is_ready
}

/// Does what cannot be done from inside `malloc`, whose caller may hold any of libc's locks.
extern "C" fn before_main() {
    errno::preserved(|| {
        next::find_all();
        if linking::has_sanitizer() {
            views::notice(format_args!(
                "malloc is left to this program's sanitizer, so only MPI_Alloc_mem is served from the heap."
            ));
        } else if is_ready() {
            heap::report_at_exit();
        }
    });
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = before_main;
