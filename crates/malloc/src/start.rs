//! Starting the heap, at the first call that can, and standing aside where it must.
//!
//! No call ever waits for the start. One that comes meanwhile, from libc or from another library's `mmap` hook,
//! is served by the next allocator.

use std::ffi::c_void;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rdma_heap::internal::{malloc as heap, views};
use rdma_heap_mpi::for_malloc;

use crate::family::{bound_free, malloc};
use crate::linking::bound;
use crate::objects::Object;
use crate::{errno, linking, next, redirect, tuning};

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
    let is_ready = errno::preserved(take_over);
    // Release: whoever sees this sees the heap.
    STATE.store(if is_ready { READY } else { DISABLED }, Release);
    is_ready
}

/// Starts the heap, unless `malloc` is better left to the next allocator. Only [`start`] calls it.
fn take_over() -> bool {
    if linking::has_sanitizer() {
        return stand_aside(format_args!("this program's sanitizer"));
    }
    let is_ours = |object: &Object| object.holds((take_over as *const ()).addr());
    let mut is_past_ours = false;
    // SAFETY: opening a library allocates first, and this is the first allocation since there was an environment.
    let (Some(ours), Some(next)) = (unsafe {
        let next = Object::find(|object| {
            let is_next = is_past_ours && object.definition(c"malloc").is_some();
            is_past_ours |= is_ours(object);
            is_next
        });
        (Object::find(is_ours), next)
    }) else {
        return stand_aside(format_args!("libc, which was loaded before this library"));
    };
    // It has calls of its own, such as `sdallocx`, that would be given our blocks.
    if next.definition(c"gnu_get_libc_version").is_none() {
        return stand_aside(format_args!("{:?}, which the program brought", next.path));
    }
    if for_malloc::is_observing() {
        next::track_blocks();
        return false;
    }
    tuning::read_environment();
    // SAFETY: only one call gets here. `build.rs` keeps the library loaded, and `tls` its thread-locals static.
    if !unsafe { heap::start(&crate::blocks::PLACE) } {
        return false;
    }
    // SAFETY: these are libc and this library. Starting a thread allocates first, so there is no other.
    if let Err(error) = unsafe { redirect::libc_to(&next, &ours) } {
        views::notice(format_args!(
            "libc's symbols cannot be changed (errno {}), so a library that is opened with RTLD_DEEPBIND may crash. \
             If one does, run without --malloc.",
            error.raw_os_error().unwrap_or_default()
        ));
    }
    // SAFETY: whoever loads this library has asked for that, and the manual says what it means.
    unsafe { for_malloc::expose_local_memory() };
    true
}

/// Says who has `malloc`, unless the library is only observing. Returns `false`.
fn stand_aside(whose: std::fmt::Arguments<'_>) -> bool {
    if !for_malloc::is_observing() {
        views::notice(format_args!(
            "malloc is left to {whose}, so only MPI_Alloc_mem is served from the heap."
        ));
    }
    false
}

/// Does what cannot be done from inside `malloc`, whose caller may hold any of libc's locks.
extern "C" fn before_main() {
    errno::preserved(|| {
        next::find_all();
        for_malloc::begin_tracking();
        // A `malloc` in front of ours is an allocator, or a wrapper that calls on. The second starts the heap here.
        let block = bound!(malloc: extern "C" fn(usize) -> *mut c_void)(1);
        // SAFETY: the block has just come from the process's `malloc`.
        unsafe { bound_free(block) };
        // Relaxed: the next allocator needs nothing that we have written.
        if !linking::has_sanitizer() && STATE.compare_exchange(NOT_YET, DISABLED, Relaxed, Relaxed).is_ok() {
            stand_aside(format_args!("the allocator that the program has in front of this library"));
        } else if is_ready() {
            heap::report_at_exit();
        }
    });
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = before_main;
