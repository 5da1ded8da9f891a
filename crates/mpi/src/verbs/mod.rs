//! The verbs functions that we stand in front of.
//!
//! MPI has its own protection domain, so the heap's keys mean nothing to it. Its requests to register
//! our memory are answered with a [view](view) instead. Every other passes through, and is counted.

mod caller;
mod roll;
mod view;

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use rdma_heap::internal::views;
use rdma_heap_c::boundary::{guarded, set_errno};

use crate::counters::{self, PASSED, PASSED_ON_DEMAND};
use crate::loader::{self, next};
use crate::settings;
use caller::Caller;
use roll::Roll;

/// The start of `ibv_pd`.
#[repr(C)]
struct Pd {
    context: *mut c_void,
}

/// `ibv_mr`
#[repr(C)]
struct Mr {
    context: *mut c_void,
    pd: *mut Pd,
    addr: *mut c_void,
    length: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}

/// The arguments of `ibv_reg_mr_iova2`.
#[derive(Clone, Copy)]
struct Request {
    pd: *mut Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
}

const ON_DEMAND: c_uint = 1 << 6;
const REREG_ERR_INPUT: c_int = -1;

/// The real regions whose lengths are in the count of bytes. Others are made by calls that we do not see.
static COUNTED: Roll = Roll::new();

pub(crate) fn stands_in_front() -> bool {
    [c"ibv_reg_mr", c"ibv_reg_mr_iova2", c"ibv_rereg_mr", c"ibv_dereg_mr", c"ibv_dealloc_pd"]
        .into_iter()
        .all(loader::binds_to_us)
}

pub(crate) fn expose_local_regions() {
    settings::expose_heap();
}

/// # Safety
/// `mr` is a live region.
unsafe fn count(mr: *mut Mr) {
    if COUNTED.insert(mr.addr()) {
        // SAFETY: the caller's promise.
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
        // SAFETY: the caller's promise.
        counters::sub_passed_bytes(unsafe { (*mr).length });
    }
    let result = call();
    if was_counted && survives(result) {
        // SAFETY: the caller's promise.
        unsafe { count(mr) };
    }
    result
}

/// # Safety
/// The request is the program's.
unsafe fn register(request: Request) -> *mut Mr {
    // SAFETY: the caller's promise.
    if let Ok(Some(view)) = guarded(|| Ok(unsafe { view::make(request) })) {
        return view;
    }
    // Found now, so that a hook which deregisters never has to call the loader.
    real_dereg_mr();
    // SAFETY: the caller's promise.
    let mut mr = unsafe { pass_on(request) };
    if mr.is_null() && made_room() {
        // SAFETY: it is the same request.
        mr = unsafe { pass_on(request) };
    }
    if !mr.is_null() {
        PASSED.count();
        // A region that pages on demand pins nothing, and may span every address.
        if request.flags & ON_DEMAND == 0 {
            // SAFETY: just made.
            unsafe { count(mr) };
        } else if could_have_had_a_view(request) {
            PASSED_ON_DEMAND.count();
        }
    }
    mr
}

/// After a refusal: whether it was for want of room, and we have made some. It leaves `errno` as it was.
fn made_room() -> bool {
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or_default();
    let is_shortage = matches!(errno, libc::ENOMEM | libc::EPERM | libc::EAGAIN);
    let made_room = is_shortage && guarded(|| Ok(view::make_room())).unwrap_or(false);
    set_errno(errno);
    made_room
}

fn could_have_had_a_view(request: Request) -> bool {
    let start = request.addr.addr();
    views::owner(&(start..start.saturating_add(request.length))).is_some() && Caller::find() == Caller::Ucx
}

/// # Safety
/// The request is the program's.
unsafe fn pass_on(Request { pd, addr, length, iova, flags }: Request) -> *mut Mr {
    type Newer = unsafe extern "C" fn(*mut Pd, *mut c_void, usize, u64, c_uint) -> *mut Mr;
    type Older = unsafe extern "C" fn(*mut Pd, *mut c_void, usize, c_uint) -> *mut Mr;
    // The real older call only makes the newer one, by a way that would lead back to us.
    if let Some(real) = next!(c"ibv_reg_mr_iova2", Newer) {
        // SAFETY: the caller's promise.
        unsafe { real(pd, addr, length, iova, flags) }
    } else if let Some(real) = next!(c"ibv_reg_mr", Older).filter(|_| iova == addr.addr() as u64) {
        // SAFETY: the caller's promise.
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
    // SAFETY: these are the program's arguments.
    unsafe { register(Request { pd, addr, length, iova: addr.addr() as u64, flags }) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut Mr {
    // SAFETY: these are the program's arguments.
    unsafe { register(Request { pd, addr, length, iova, flags }) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut Mr) -> c_int {
    // SAFETY: the program gives the region up, and it survives only a failure.
    unsafe {
        if view::end(mr) {
            return 0;
        }
        real_dereg_mr().map_or(libc::ENOSYS, |real| recounting(mr, || real(mr), |errno| errno != 0))
    }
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
    // SAFETY: this is the program's argument.
    next!(c"ibv_dealloc_pd", unsafe extern "C" fn(*mut c_void) -> c_int)
        .map_or(libc::ENOSYS, |real| unsafe { real(pd) })
}
