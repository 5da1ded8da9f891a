//! A view: an `ibv_mr` with the caller's address and length, and the keys of a larger
//! registration that it shares with its neighbours.
//!
//! Ending a view takes no lock that is ever held across a system call. UCX may do it from its
//! `madvise` hook, on the very thread that is releasing the region.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rdma_heap::internal::views::{self, Hold, Owner};
use rdma_heap::{Access, Attachment, Error, Keys, Verbs};
use rdma_heap_c::RDMA_HEAP_LOCAL_WRITE;

use super::roll::Roll;
use super::{Mr, Pd, Request};
use crate::counters::{MADE, SAVED};
use crate::loader;

const RELAXED_ORDERING: c_uint = 1 << 20;

#[repr(C)]
struct View {
    mr: Mr,
    /// rdma-core casts an `ibv_mr` to larger structs of its own. They find zeros.
    tail: [usize; 24],
    hold: Hold,
}

static VIEWS: Roll = Roll::new();

/// UCX's fork handler takes its cache's lock and ends every view, which would deadlock under the heap's
/// locks. So ours must be the older, whichever call starts UCX.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_UCX: extern "C" fn() = {
    extern "C" fn install() {
        views::install_fork_handlers();
    }
    install
};

/// Whether the global pool and the local arenas get views too.
pub(super) static LOCAL_REGIONS: AtomicBool = AtomicBool::new(false);

/// The registrations for one protection domain and one exact set of flags.
struct Domain {
    pd: usize,
    flags: c_uint,
    nic: Attachment,
}

/// Unset until the first view, so that a process with none never takes the lock, even around a fork.
static DOMAINS: OnceLock<Mutex<Vec<Domain>>> = OnceLock::new();

fn domains() -> MutexGuard<'static, Vec<Domain>> {
    DOMAINS.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

fn are_on() -> bool {
    static ON: OnceLock<bool> = OnceLock::new();
    *ON.get_or_init(|| {
        let text = std::env::var_os("RDMA_HEAP_VIEWS").unwrap_or_default();
        let text = text.to_string_lossy();
        text.trim().is_empty()
            || rdma_heap::internal::switch(text.trim()).unwrap_or_else(|| {
                // Whoever set it most likely wanted less exposed, not more.
                say_once!("RDMA_HEAP_VIEWS={text:?} is not 0 or 1. Views are off.");
                false
            })
    })
}

/// The rights in `flags`, if a region's registration can have exactly these flags.
fn rights(flags: c_uint) -> Option<Access> {
    let access = rdma_heap_c::rights(flags & !RELAXED_ORDERING)?;
    // Verbs refuses remote writes without local ones, and should be the one to say so.
    (access.contains(Access::LOCAL_WRITE) == (flags & RDMA_HEAP_LOCAL_WRITE != 0)).then_some(access)
}

/// Answers a request with a view, if it may have one.
///
/// # Safety
/// The request is one that `ibv_reg_mr` could be given.
pub(super) unsafe fn make(request: Request) -> Option<*mut Mr> {
    let Request { pd, addr, length, iova, flags } = request;
    let range = addr.addr()..addr.addr().checked_add(length)?;
    let (pd, access) = (NonNull::new(pd)?, rights(flags)?);
    if length == 0 || iova != range.start as u64 {
        return None;
    }
    let is_ours = match views::owner(&range)? {
        Owner::Local => LOCAL_REGIONS.load(Relaxed),
        Owner::LazyArena => true,
        Owner::OtherArena => false,
    };
    // Only UCX is known to read nothing but the keys, the address and the length. Others index by key.
    if !(is_ours && are_on() && loader::caller_is("libuct_ib")) {
        return None;
    }
    // SAFETY: the request's domain is alive, and it asks that peers get these rights.
    let keyed = unsafe { attachment(pd, flags, access) }.and_then(|nic| views::key_and_hold(&nic, range));
    let (Keys { lkey, rkey }, hold, is_new) =
        keyed.inspect_err(|error| say_once!("MPI registers its buffers one by one, since {error}")).ok()?;
    // SAFETY: the domain is alive.
    let context = unsafe { pd.as_ref() }.context;
    let mr = Mr { context, pd: pd.as_ptr(), addr, length, handle: u32::MAX, lkey, rkey };
    let view = publish(View { mr, tail: [0; _], hold })?;
    (if is_new { &MADE } else { &SAVED }).count();
    Some(view)
}

/// # Safety
/// `pd` is alive, and its caller has asked that peers get `access`.
unsafe fn attachment(pd: NonNull<Pd>, flags: c_uint, access: Access) -> Result<Attachment, Error> {
    let is_it = |domain: &&Domain| (domain.pd, domain.flags) == (pd.addr().get(), flags);
    if let Some(domain) = domains().iter().find(is_it) {
        return Ok(domain.nic.clone());
    }
    // SAFETY: `ibv_dealloc_pd` detaches first.
    let device = unsafe { Verbs::from_raw_pd(pd.as_ptr().cast(), ()) }?;
    let device = if flags & RELAXED_ORDERING != 0 { device.with_relaxed_ordering()? } else { device };
    // SAFETY: only the `MPI_Alloc_mem` arena is ever asked about, or what `expose_heap` has added.
    let nic = unsafe { views::attach_lazily(device, access) }?;
    // Two threads may both get here. They then have the same attachment, and list it twice.
    domains().push(Domain { pd: pd.addr().get(), flags, nic: nic.clone() });
    Ok(nic)
}

/// Views come from `malloc`, as real regions do: a free into the heap could wait for the thread
/// whose hook we are in.
fn publish(view: View) -> Option<*mut Mr> {
    // SAFETY: a view has a size.
    let place = NonNull::new(unsafe { System.alloc(Layout::new::<View>()) })?.cast::<View>();
    // SAFETY: it has just been allocated for one.
    unsafe { place.write(view) };
    if VIEWS.insert(place.addr().get()) {
        return Some(place.as_ptr().cast());
    }
    // SAFETY: nobody has seen it.
    unsafe { destroy(place.as_ptr()) };
    None
}

/// # Safety
/// It came from `publish`, and is not used again.
unsafe fn destroy(view: *mut View) {
    // SAFETY: the caller's promise.
    unsafe {
        view.drop_in_place();
        System.dealloc(view.cast(), Layout::new::<View>());
    }
}

/// A view is known by its own address, since a real region can have any contents.
pub(super) fn is_view(mr: *const Mr) -> bool {
    VIEWS.contains(mr.addr())
}

/// Ends `mr` if it is a view, and returns whether it was.
///
/// # Safety
/// It is not used again.
pub(super) unsafe fn end(mr: *mut Mr) -> bool {
    // SAFETY: only `publish` adds to the roll.
    VIEWS.remove(mr.addr()).then(|| unsafe { destroy(mr.cast()) }).is_some()
}

/// Undoes our registrations in a domain, which would keep it from being destroyed.
pub(super) fn detach(pd: *mut c_void) {
    if DOMAINS.get().is_some() {
        let gone: Vec<_> = domains().extract_if(.., |domain| domain.pd == pd.addr()).collect();
        // Outside the lock, since this calls the device.
        drop(gone);
    }
}
