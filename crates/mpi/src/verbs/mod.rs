//! The verbs functions that we stand in front of.
//!
//! MPI has its own protection domain, so the heap's keys mean nothing to it. Its requests to register
//! our memory are answered with a [view](view) instead. Every other passes through, and is counted.

mod address_set;
mod caller;
mod ffi;
mod view;

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use rdma_heap::internal::views;
use rdma_heap_c::boundary::{guarded, set_errno};

use crate::counters::{self, PASSED, PASSED_ON_DEMAND};
use crate::loader::{self, next};
use address_set::AddressSet;
use caller::Caller;
use ffi::{Mr, Pd, RegMrArgs};

const ON_DEMAND: c_uint = 1 << 6;
const REREG_ERR_INPUT: c_int = -1;

/// The real regions whose lengths are in the count of bytes. Others are made by calls that we do not see.
static COUNTED: AddressSet = AddressSet::new();

/// Whether other libraries' calls of these functions come to us.
pub(crate) fn is_interposed() -> bool {
    [c"ibv_reg_mr", c"ibv_reg_mr_iova2", c"ibv_rereg_mr", c"ibv_dereg_mr", c"ibv_dealloc_pd"]
        .into_iter()
        .all(loader::binds_to_us)
}

/// Adds a real region's length to the count of bytes, if the set has room to remember that.
///
/// # Safety
/// `mr` is a live region.
unsafe fn count(mr: *mut Mr) {
    if COUNTED.insert(mr.addr()) {
        // SAFETY: the region is live, so its length may be read.
        counters::add_passed_bytes(unsafe { (*mr).length });
    }
}

/// Makes a call that may end `mr` or change its length, and keeps the count of bytes right.
///
/// # Safety
/// `mr` is a live region, and is so after the call if `survives` says that of its result.
unsafe fn recounting(mr: *mut Mr, call: impl FnOnce() -> c_int, survives: fn(c_int) -> bool) -> c_int {
    // Taken out first: once it is freed, another thread's region may have its address.
    let was_counted = COUNTED.remove(mr.addr());
    if was_counted {
        // SAFETY: the region is live until `call`, which has not run yet.
        counters::sub_passed_bytes(unsafe { (*mr).length });
    }
    let result = call();
    if was_counted && survives(result) {
        // SAFETY: `survives` says that the region is still live.
        unsafe { count(mr) };
    }
    result
}

/// Answers `ibv_reg_mr` with a view if it may have one, and otherwise with a real region.
///
/// # Safety
/// `pd` is a live domain, and the program may give these rights to this range.
unsafe fn register(request: RegMrArgs) -> *mut Mr {
    // SAFETY: the domain is live, and the program has asked for these rights to this range.
    if let Ok(Some(view)) = guarded(|| Ok(unsafe { view::make(request) })) {
        return view;
    }
    // Found now, so that a hook which deregisters never has to call the loader.
    real_dereg_mr();
    // SAFETY: the domain is live, and the program has asked for this very registration.
    let mut mr = unsafe { pass_on(request) };
    if mr.is_null() && make_room_after_refusal() {
        // SAFETY: the first try made nothing, and the domain and the range are as they were.
        mr = unsafe { pass_on(request) };
    }
    if !mr.is_null() {
        PASSED.count();
        // A region that pages on demand pins nothing, and may span every address.
        if request.flags & ON_DEMAND == 0 {
            // SAFETY: the region has just been made, and the program does not have it yet.
            unsafe { count(mr) };
        } else if could_have_had_a_view(request) {
            PASSED_ON_DEMAND.count();
        }
    }
    mr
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
    let start = request.addr.addr();
    views::owner(&(start..start.saturating_add(request.length))).is_some() && Caller::find() == Caller::Ucx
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

/// For a program that has its own copy of `rdma-heap`, whose registrations must not be answered with views.
#[unsafe(no_mangle)]
extern "C" fn __rdma_heap_nest_own_request(change: isize) {
    views::nest_own_request(change);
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
    // SAFETY: it is no view, so it is a live region of the real library's, and it survives only a failure.
    unsafe { recounting(mr, || real(mr), |errno| errno != 0) }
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
    // SAFETY: these are the program's arguments, and the region must be deregistered whatever happens.
    unsafe { recounting(mr, || real(mr, changes, pd, addr, length, flags), |_| true) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut c_void) -> c_int {
    _ = guarded(|| {
        view::detach(pd);
        Ok(())
    });
    type Real = unsafe extern "C" fn(*mut c_void) -> c_int;
    let Some(real) = next!(c"ibv_dealloc_pd", Real) else { return libc::ENOSYS };
    // SAFETY: the program gives the domain up, and our attachments in it have just been dropped.
    unsafe { real(pd) }
}
