//! A view: an `ibv_mr` with the caller's address and length, and the keys of a larger
//! registration that it shares with its neighbours.
//!
//! Ending a view takes no lock that is ever held across a system call. UCX may do it from its
//! `madvise` hook, on the very thread that is releasing the region.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_uint;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rdma_heap::internal::views::{self, Hold, Owner};
use rdma_heap::{Access, Attachment, Error, Keys, Verbs};
use rdma_heap_c::RDMA_HEAP_LOCAL_WRITE;

use super::address_set::AddressSet;
use super::caller::Caller;
use super::ffi::{Mr, Pd, RegMrArgs};
use super::watched::{self, Watched};
use crate::counters::SAVED;
use crate::{exact, fabric, fork, settings};

const RELAXED_ORDERING: c_uint = 1 << 20;

#[repr(C)]
struct View {
    mr: Mr,
    /// rdma-core casts an `ibv_mr` to larger structs of its own. They find zeros.
    tail: [usize; 24],
    hold: Hold,
    /// Its domain's count, which has its length in it.
    viewed_bytes: &'static AtomicUsize,
}

impl Drop for View {
    fn drop(&mut self) {
        self.viewed_bytes.fetch_sub(self.mr.length, Relaxed);
    }
}

static VIEWS: AddressSet = AddressSet::new();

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

/// The registrations for one protection domain and one exact set of flags.
#[derive(Clone)]
struct Domain {
    pd: usize,
    flags: c_uint,
    nic: Attachment<Watched>,
    /// The sum of its views' lengths. It is never freed, since a view may outlive its domain. Relaxed: it is only a
    /// hint for the size of the next registration.
    viewed_bytes: &'static AtomicUsize,
}

/// Unset until the first view, so that a process with none never takes the lock, even around a fork.
static DOMAINS: OnceLock<Mutex<Vec<Domain>>> = OnceLock::new();

fn domains() -> MutexGuard<'static, Vec<Domain>> {
    DOMAINS.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

/// The rights in `flags`, if a region's registration can have exactly these flags.
fn rights(flags: c_uint) -> Option<Access> {
    let access = rdma_heap_c::rights(flags & !RELAXED_ORDERING)?;
    // Verbs refuses remote writes without local ones, and should be the one to say so.
    (access.contains(Access::LOCAL_WRITE) == (flags & RDMA_HEAP_LOCAL_WRITE != 0)).then_some(access)
}

/// Whether MPI's transport would take a view for this request, if the memory were ours.
pub(super) fn would_be_taken(request: RegMrArgs) -> bool {
    is_plain(request)
        && settings::views() != settings::Views::Off
        && match Caller::find(request.pd) {
            Caller::Ucx => true,
            Caller::Libfabric => fabric::would_admit_a_view(),
            Caller::Other => false,
        }
}

fn is_plain(request: RegMrArgs) -> bool {
    request.length != 0 && request.iova == request.addr.addr() as u64 && rights(request.flags).is_some()
}

/// A request's answer, and what it took.
pub(super) struct Answer {
    pub(super) view: Option<*mut Mr>,
    pub(super) has_registered: bool,
}

/// Answers a request with a view, if it may have one. `None` if the heap was not asked.
///
/// # Safety
/// `pd` is a live domain, and the program may give these rights to this range.
pub(super) unsafe fn make(request: RegMrArgs) -> Option<Answer> {
    let RegMrArgs { pd, addr, length, flags, .. } = request;
    let (range, pd, access) = (request.range(), NonNull::new(pd)?, rights(flags)?);
    if !is_plain(request) || settings::is_observing() || exact::is_needed(&range) {
        return None;
    }
    let is_ours = match views::owner(&range)? {
        Owner::Local => settings::is_heap_exposed() && fork::allows_local_views(),
        Owner::LazyArena => true,
        Owner::OtherArena => false,
    };
    if !is_ours || settings::views() == settings::Views::Off {
        return None;
    }
    // Only some are known to read nothing but the keys, the address and the length. Others index by key.
    let takes_views = match Caller::find(pd.as_ptr()) {
        Caller::Ucx => true,
        Caller::Libfabric => fabric::admits_a_view(),
        Caller::Other => false,
    };
    if !(takes_views && watched::is_ready()) {
        return None;
    }
    let say_why = |error: Error| {
        say_once!("MPI registers its buffers one by one, since {error}");
        None
    };
    // SAFETY: the request's domain is alive, and it asks that peers get these rights.
    let Domain { nic, viewed_bytes, .. } = match unsafe { domain(pd, flags, access) } {
        Ok(domain) => domain,
        Err(error) => return say_why(error),
    };
    let (Keys { lkey, rkey }, hold, has_registered) =
        match views::key_and_hold(&nic, range.clone(), viewed_bytes.load(Relaxed)) {
            Ok(found) => found?,
            Err(error) => return say_why(error),
        };
    if !watched::is_unchanged(&range) {
        return Some(Answer { view: None, has_registered });
    }
    // SAFETY: the domain is alive.
    let context = unsafe { pd.as_ref() }.context;
    let mr = Mr { context, pd: pd.as_ptr(), addr, length, handle: u32::MAX, lkey, rkey };
    viewed_bytes.fetch_add(length, Relaxed);
    exact::note_view(range);
    let view = publish(View { mr, tail: [0; _], hold, viewed_bytes });
    if view.is_some() && !has_registered {
        SAVED.count();
    }
    Some(Answer { view, has_registered })
}

/// Our attachment for this domain and these flags, which the first call makes.
///
/// # Safety
/// `pd` is alive, and its caller has asked that peers get `access`.
unsafe fn domain(pd: NonNull<Pd>, flags: c_uint, access: Access) -> Result<Domain, Error> {
    let is_it = |domain: &&Domain| (domain.pd, domain.flags) == (pd.addr().get(), flags);
    if let Some(domain) = domains().iter().find(is_it) {
        return Ok(domain.clone());
    }
    // SAFETY: the domain is alive now, and our `ibv_dealloc_pd` drops the attachment before the domain goes.
    let device = unsafe { Verbs::from_raw_pd(pd.as_ptr().cast(), ()) }?;
    let device = if flags & RELAXED_ORDERING != 0 { device.with_relaxed_ordering()? } else { device };
    // SAFETY: only the `MPI_Alloc_mem` arena is ever asked about, or what `expose_heap` has added.
    let nic = unsafe { views::attach_lazily(Watched(device), access) }?;
    // Two threads may both get here. They then have the same attachment, and list it twice.
    let domain = Domain { pd: pd.addr().get(), flags, nic, viewed_bytes: Box::leak(Box::default()) };
    domains().push(domain.clone());
    Ok(domain)
}

/// Ends our idle registrations, for the sake of one that has been refused. Returns whether there were any.
pub(super) fn make_room() -> bool {
    if DOMAINS.get().is_none() {
        return false;
    }
    let nics: Vec<_> = domains().iter().map(|domain| domain.nic.clone()).collect();
    // SAFETY: their keys go into views alone, each of which has its hold.
    unsafe { views::make_room(&nics) }
}

/// Moves a view to where it can stay, and adds it to the set. `None` if either has no room.
///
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

/// Drops a view, and frees its place.
///
/// # Safety
/// It came from `publish`, and is not used again.
unsafe fn destroy(view: *mut View) {
    // SAFETY: `publish` wrote a view there, in a block of `System`'s with this layout, and nothing uses it again.
    unsafe {
        view.drop_in_place();
        System.dealloc(view.cast(), Layout::new::<View>());
    }
}

/// Whether `mr` is a view. One is known by its own address, since a real region can have any contents.
pub(super) fn is_view(mr: *const Mr) -> bool {
    VIEWS.contains(mr.addr())
}

/// Ends `mr` if it is a view, and returns whether it was.
///
/// # Safety
/// It is not used again.
pub(super) unsafe fn end(mr: *mut Mr) -> bool {
    if !VIEWS.remove(mr.addr()) {
        return false;
    }
    // SAFETY: only `publish` adds to the set, and only one thread can remove an address. The caller gives it up.
    unsafe { destroy(mr.cast()) };
    true
}

/// Undoes our registrations in a domain, which would keep it from being destroyed.
pub(super) fn detach(pd: *mut Pd) {
    if DOMAINS.get().is_some() {
        let gone: Vec<_> = domains().extract_if(.., |domain| domain.pd == pd.addr()).collect();
        // Outside the lock, since this calls the device.
        drop(gone);
    }
}
