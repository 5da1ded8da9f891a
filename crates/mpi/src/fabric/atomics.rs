//! Keeping views from the regions that `ofi_rxm` indexes by key: those that are registered by an explicit call,
//! on a domain with atomics. MPICH's windows are such. A second with the same key would be refused.
//!
//! libfabric's calls are inline, and go through a table in each object. So the fabric gets a copy of its table
//! that tells us of new domains, and such a domain gets one that tells us of explicit registrations.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::Info;

const FI_ATOMIC: u64 = 1 << 4;
/// The attributes then describe a dma-buf, and no addresses.
const FI_MR_DMABUF: u64 = 1 << 40;

/// Has `verbs` register afresh, and not answer from its cache, where views are. It is not in the installed
/// headers, but has had this value from libfabric 1.9 to 2.6.
const OFI_MR_NOCACHE: u64 = 1 << 60;

/// `fid_fabric`
#[repr(C)]
pub(super) struct Fabric {
    _fid: [usize; 3],
    calls: *const Table,
}

/// `fid_domain`
#[repr(C)]
struct Domain {
    _fid_and_calls: [usize; 4],
    registering: *const Table,
}

/// One of libfabric's tables, or our copy of one. A real one is only as long as its `size` says.
#[repr(C)]
struct Table {
    size: usize,
    entries: [*const c_void; 15],
    real: *const Table,
}

/// Places in `fi_ops_fabric`, and in `fi_ops_mr`.
const DOMAIN: usize = 0;
const DOMAIN2: usize = 5;
const REG: usize = 0;
const REGV: usize = 1;
const REGATTR: usize = 2;

/// Whether the provider's cache may have a view in it.
static HAS_GIVEN_A_VIEW: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXPLICIT: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_explicit() -> bool {
    IS_EXPLICIT.get()
}

/// Whether the registration that this thread is making may be a view. If so, it records that one was given.
pub(super) fn admits_a_view() -> bool {
    if IS_EXPLICIT.get() {
        return false;
    }
    // SeqCst: it is set before the view can be in the cache.
    HAS_GIVEN_A_VIEW.store(true, SeqCst);
    true
}

/// Points `table` to a copy that has our functions in some places, unless it is such a copy. That is never freed.
///
/// # Safety
/// `table` points to a table of libfabric's that outlives its object, and has an entry in the first of the places.
unsafe fn replace(table: &mut *const Table, ours: &[(usize, *const c_void)]) {
    let (real, word) = (*table, size_of::<usize>());
    let mut copy = Table { size: 0, entries: [std::ptr::null(); _], real };
    // SAFETY: a table begins with its size, and no more than that is read.
    let count = unsafe {
        let count = (real.cast::<usize>().read() / word).saturating_sub(1).min(copy.entries.len());
        copy.entries.as_mut_ptr().copy_from_nonoverlapping(real.cast::<*const c_void>().add(1), count);
        count
    };
    if ours.iter().any(|&(place, function)| copy.entries[place] == function) {
        return;
    }
    copy.size = (1 + count) * word;
    for &(place, function) in ours {
        if !copy.entries[place].is_null() {
            copy.entries[place] = function;
        }
    }
    *table = Box::leak(Box::new(copy));
}

/// The function that one of ours has replaced.
///
/// # Safety
/// `copy` is from `replace`, which replaced the entry at `place`, and `F` is that entry's type.
unsafe fn real<F>(copy: *const Table, place: usize) -> F {
    // SAFETY: the real table has that entry, after its size.
    unsafe { (*copy).real.cast::<usize>().add(1 + place).cast::<F>().read() }
}

/// Has the fabric tell us of each domain that is opened on it.
///
/// # Safety
/// The fabric is open, and no other thread has it.
pub(super) unsafe fn watch(fabric: *mut Fabric) {
    let ours = [(DOMAIN, domain as *const c_void), (DOMAIN2, domain2 as *const c_void)];
    // SAFETY: the fabric is ours to change, and a provider's tables are static.
    unsafe { replace(&mut (*fabric).calls, &ours) };
}

/// Has a new domain with atomics tell us of its explicit registrations. Passes `status` on.
///
/// # Safety
/// `info` and `domain` are the arguments of the `fi_domain` that returned `status`.
unsafe fn opened(status: c_int, info: *const Info, domain: *mut *mut Domain) -> c_int {
    let ours =
        [(REG, reg as *const c_void), (REGV, regv as *const c_void), (REGATTR, regattr as *const c_void)];
    // SAFETY: after a success, `info` is valid, and the domain is open and not yet any other thread's.
    unsafe {
        if status == 0 && (*info).caps & FI_ATOMIC != 0 {
            replace(&mut (**domain).registering, &ours);
        }
    }
    status
}

unsafe extern "C" fn domain(
    fabric: *mut Fabric,
    info: *const Info,
    out: *mut *mut Domain,
    context: usize,
) -> c_int {
    type Real = unsafe extern "C" fn(*mut Fabric, *const Info, *mut *mut Domain, usize) -> c_int;
    // SAFETY: only our copy of the table leads here, so the fabric has that copy, and `Real` is the type of the entry
    // that it replaced. The arguments are passed on unchanged.
    unsafe { opened(real::<Real>((*fabric).calls, DOMAIN)(fabric, info, out, context), info, out) }
}

unsafe extern "C" fn domain2(
    fabric: *mut Fabric,
    info: *const Info,
    out: *mut *mut Domain,
    flags: u64,
    context: usize,
) -> c_int {
    type Real = unsafe extern "C" fn(*mut Fabric, *const Info, *mut *mut Domain, u64, usize) -> c_int;
    // SAFETY: only our copy of the table leads here, so the fabric has that copy, and `Real` is the type of the entry
    // that it replaced. The arguments are passed on unchanged.
    unsafe { opened(real::<Real>((*fabric).calls, DOMAIN2)(fabric, info, out, flags, context), info, out) }
}

/// The start of `fi_mr_attr`.
#[repr(C)]
struct Attributes {
    parts: *const libc::iovec,
    count: usize,
}

/// Whether a buffer is in the heap. Any other may come from the provider's cache, where it has a key of its own.
fn is_ours(start: *const c_void) -> bool {
    rdma_heap::offset_of(start.cast::<u8>()).is_some()
}

/// # Safety
/// `parts` is null, or has `count` entries.
unsafe fn has_ours(parts: *const libc::iovec, count: usize) -> bool {
    // SAFETY: the caller gives that many.
    !parts.is_null() && (0..count).any(|index| is_ours(unsafe { (*parts.add(index)).iov_base }))
}

/// Makes an explicit registration, with flags that keep it from any view.
fn explicitly(flags: u64, is_ours: impl FnOnce() -> bool, register: impl FnOnce(u64) -> c_int) -> c_int {
    let was_explicit = IS_EXPLICIT.replace(true);
    // SeqCst: pairs with `admits_a_view`.
    let may_meet_a_view = HAS_GIVEN_A_VIEW.load(SeqCst) && flags & FI_MR_DMABUF == 0 && is_ours();
    let status = register(if may_meet_a_view { flags | OFI_MR_NOCACHE } else { flags });
    IS_EXPLICIT.set(was_explicit);
    status
}

/// Defines the function for one place in `fi_ops_mr`, given the parameters before and after its flags.
macro_rules! registering {
    ($name:ident, $place:expr, ($($before:ident: $early:ty),+), ($($after:ident),+), $is_ours:expr) => {
        unsafe extern "C" fn $name(domain: *mut Domain, $($before: $early,)+ flags: u64, $($after: *mut c_void),+) -> c_int {
            type Real = unsafe extern "C" fn(*mut Domain, $($early,)+ u64, $($after: *mut c_void),+) -> c_int;
            // SAFETY: only our copy of the table leads here, so the domain has that copy, and `Real` is the type of
            // the entry that it replaced. Only a flag is added to the arguments.
            explicitly(flags, || $is_ours, |flags| unsafe {
                real::<Real>((*domain).registering, $place)(domain, $($before,)+ flags, $($after),+)
            })
        }
    };
}

registering!(
    reg, REG, (start: *const c_void, len: usize, access: u64, offset: u64, key: u64), (region, context),
    is_ours(start)
);
registering!(
    regv, REGV, (parts: *const libc::iovec, count: usize, access: u64, offset: u64, key: u64), (region, context),
    // SAFETY: libfabric requires that many parts.
    unsafe { has_ours(parts, count) }
);
registering!(
    regattr, REGATTR, (attributes: *const Attributes), (region),
    // SAFETY: libfabric requires attributes with that many parts, unless they are of a dma-buf.
    unsafe { attributes.as_ref().is_some_and(|it| has_ours(it.parts, it.count)) }
);
