//! The verbs functions that we stand in front of.
//!
//! MPI has its own protection domain, so the heap's keys mean nothing to it. Its requests to register
//! our memory are answered with a [view](view) instead. Every other passes through, and is counted.

mod address_set;
mod caller;
mod ffi;
mod view;
mod watched;

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::time::Instant;

use rdma_heap::internal::views;
use rdma_heap_c::boundary::{guarded, set_errno};

use crate::counters::{MADE, PASSED, PASSED_ON_DEMAND};
use crate::ledger::{self, Origin, Request};
use crate::loader::{self, next};
use crate::settings;
use caller::Caller;
use ffi::{Mr, Pd, RegMrArgs};

const ON_DEMAND: c_uint = 1 << 6;
const REREG_ERR_INPUT: c_int = -1;

/// Whether other libraries' calls of these functions come to us.
pub(crate) fn is_interposed() -> bool {
    [c"ibv_reg_mr", c"ibv_reg_mr_iova2", c"ibv_rereg_mr", c"ibv_dereg_mr", c"ibv_alloc_pd", c"ibv_dealloc_pd"]
        .into_iter()
        .all(loader::binds_to_us)
}

/// Answers `ibv_reg_mr` with a view if it may have one, and otherwise with a real region.
///
/// # Safety
/// `pd` is a live domain, and the program may give these rights to this range.
unsafe fn register(request: RegMrArgs) -> *mut Mr {
    let began = Instant::now();
    // SAFETY: the domain is live, and the program has asked for these rights to this range.
    if let Ok(Some(answer)) = guarded(|| Ok(unsafe { view::make(request) })) {
        if answer.has_registered {
            MADE.count();
        }
        account(|| ledger::add(Origin::Heap, answer.has_registered.into(), began.elapsed()));
        if let Some(view) = answer.view {
            return view;
        }
    }
    // Found now, so that a hook which deregisters never has to call the loader.
    real_dereg_mr();
    let began = Instant::now();
    // SAFETY: the domain is live, and the program has asked for this very registration.
    let mut mr = unsafe { pass_on(request) };
    if mr.is_null() && make_room_after_refusal() {
        // SAFETY: the first try made nothing, and the domain and the range are as they were.
        mr = unsafe { pass_on(request) };
    }
    if !mr.is_null() {
        let took = began.elapsed();
        PASSED.count();
        if request.flags & ON_DEMAND == 0 {
            views::show_children(&request.range());
        }
        account(|| {
            if request.flags & ON_DEMAND != 0 && could_have_had_a_view(request) {
                PASSED_ON_DEMAND.count();
            }
            let request = Request {
                range: request.range(),
                domain: (request.pd.addr(), request.flags),
                is_pool: caller::is_growing_a_pool(),
                takes_views: view::would_be_taken(request),
            };
            ledger::add_passed(&request, took);
        });
    }
    mr
}

/// Runs `record` if a report is asked for.
fn account(record: impl FnOnce()) {
    if settings::is_accounting() {
        _ = guarded(|| {
            record();
            Ok(())
        });
    }
}

/// Ends our idle registrations, if `errno` says that the last one was refused for want of room. Returns whether any
/// ended, and leaves `errno` as it was.
fn make_room_after_refusal() -> bool {
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or_default();
    let is_shortage = matches!(errno, libc::ENOMEM | libc::EPERM | libc::EAGAIN);
    let has_made_room = is_shortage && guarded(|| Ok(view::make_room())).unwrap_or(false);
    set_errno(errno);
    has_made_room
}

/// Whether this is UCX registering memory of the heap.
fn could_have_had_a_view(request: RegMrArgs) -> bool {
    views::owner(&request.range()).is_some() && Caller::find(request.pd) == Caller::Ucx
}

/// Has the real libibverbs register the range.
///
/// # Safety
/// `pd` is a live domain, and the program may give these rights to this range.
unsafe fn pass_on(RegMrArgs { pd, addr, length, iova, flags }: RegMrArgs) -> *mut Mr {
    type Newer = unsafe extern "C" fn(*mut Pd, *mut c_void, usize, u64, c_uint) -> *mut Mr;
    type Older = unsafe extern "C" fn(*mut Pd, *mut c_void, usize, c_uint) -> *mut Mr;
    // The real older call only makes the newer one, by a way that would lead back to us.
    if let Some(real) = next!(c"ibv_reg_mr_iova2", Newer) {
        // SAFETY: `real` is libibverbs' function of this type, and gets the program's own arguments.
        unsafe { real(pd, addr, length, iova, flags) }
    } else if let Some(real) = next!(c"ibv_reg_mr", Older).filter(|_| iova == addr.addr() as u64) {
        // SAFETY: `real` is libibverbs' function of this type. With `iova` equal to `addr`, it makes the same
        // registration.
        unsafe { real(pd, addr, length, flags) }
    } else {
        set_errno(libc::ENOSYS);
        ptr::null_mut()
    }
}

fn real_dereg_mr() -> Option<unsafe extern "C" fn(*mut Mr) -> c_int> {
    next!(c"ibv_dereg_mr", unsafe extern "C" fn(*mut Mr) -> c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(pd: *mut Pd, addr: *mut c_void, length: usize, flags: c_uint) -> *mut Mr {
    // SAFETY: verbs requires a live domain of its callers, and the program has chosen the range and the rights.
    unsafe { register(RegMrArgs { pd, addr, length, iova: addr.addr() as u64, flags }) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut Mr {
    // SAFETY: verbs requires a live domain of its callers, and the program has chosen the range and the rights.
    unsafe { register(RegMrArgs { pd, addr, length, iova, flags }) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut Mr) -> c_int {
    // SAFETY: the program gives the region up, and ending a view cannot fail.
    if unsafe { view::end(mr) } {
        return 0;
    }
    let Some(real) = real_dereg_mr() else { return libc::ENOSYS };
    let began = Instant::now();
    // SAFETY: it is no view, so it is a live region of the real library's.
    let errno = unsafe { real(mr) };
    ledger::add_deregistering(began.elapsed());
    errno
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut Mr,
    changes: c_int,
    pd: *mut Pd,
    addr: *mut c_void,
    length: usize,
    flags: c_int,
) -> c_int {
    type Real = unsafe extern "C" fn(*mut Mr, c_int, *mut Pd, *mut c_void, usize, c_int) -> c_int;
    // A view's registration is shared with every other view of its region.
    let Some(real) = next!(c"ibv_rereg_mr", Real).filter(|_| !view::is_view(mr)) else {
        set_errno(libc::EOPNOTSUPP);
        return REREG_ERR_INPUT;
    };
    // SAFETY: these are the program's arguments.
    unsafe { real(mr, changes, pd, addr, length, flags) }
}

/// It is only counted. A GPU's memory is registered this way.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut Pd,
    offset: u64,
    length: usize,
    iova: u64,
    file: c_int,
    flags: c_int,
) -> *mut Mr {
    type Real = unsafe extern "C" fn(*mut Pd, u64, usize, u64, c_int, c_int) -> *mut Mr;
    let Some(real) = next!(c"ibv_reg_dmabuf_mr", Real) else {
        set_errno(libc::EOPNOTSUPP);
        return ptr::null_mut();
    };
    real_dereg_mr();
    let began = Instant::now();
    // SAFETY: these are the program's arguments.
    let mr = unsafe { real(pd, offset, length, iova, file, flags) };
    if !mr.is_null() {
        PASSED.count();
        account(|| ledger::add(Origin::Gpu, 1, began.elapsed()));
    }
    mr
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut c_void) -> *mut Pd {
    let Some(real) = next!(c"ibv_alloc_pd", unsafe extern "C" fn(*mut c_void) -> *mut Pd) else {
        set_errno(libc::ENOSYS);
        return ptr::null_mut();
    };
    // SAFETY: this is the program's argument.
    let pd = unsafe { real(context) };
    if !pd.is_null() {
        _ = guarded(|| {
            caller::note_domain(pd);
            Ok(())
        });
    }
    pd
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut Pd) -> c_int {
    _ = guarded(|| {
        caller::forget_domain(pd);
        view::detach(pd);
        Ok(())
    });
    let Some(real) = next!(c"ibv_dealloc_pd", unsafe extern "C" fn(*mut Pd) -> c_int) else {
        return libc::ENOSYS;
    };
    // SAFETY: the program gives the domain up, and our attachments in it have just been dropped.
    unsafe { real(pd) }
}
