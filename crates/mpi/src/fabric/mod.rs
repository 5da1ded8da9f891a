//! An MPI on libfabric: which of its registrations may be views, and standing aside where none may.
//!
//! Views share keys, so they suit only code that does not index regions by key. The `verbs` provider does not.
//! `ofi_rxm` on top of it does so only in [one case](atomics), which is kept from views. `efa` always does, and of
//! the others we know too little. All are in one library, so we stand in front of `fi_fabric` to learn which runs.
//!
//! With no views, the heap's scattered blocks miss a provider's cache more often than `malloc`'s would. So we then
//! leave allocation to MPI.

mod atomics;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::loader::next;
use atomics::Fabric;

/// The start of `fi_fabric_attr`.
#[repr(C)]
struct FabricAttr {
    _fabric_and_name: [usize; 2],
    provider: *const c_char,
}

/// The start of `fi_info`.
#[repr(C)]
struct Info {
    _next: usize,
    caps: u64,
    _mode_to_domain_attr: [u64; 11],
    fabric_attr: *const FabricAttr,
}

// Relaxed, for all three: they guard no data, and a program opens a fabric before it registers memory there.
static HAS_RXM_ON_VERBS: AtomicBool = AtomicBool::new(false);
/// A provider is open that may call libibverbs, and is not known to take views.
static HAS_UNKNOWN_PROVIDER: AtomicBool = AtomicBool::new(false);
static LEAVES_ALLOCATION_TO_MPI: AtomicBool = AtomicBool::new(false);

/// Whether allocation is left to MPI.
pub(crate) fn leaves_allocation_to_mpi() -> bool {
    LEAVES_ALLOCATION_TO_MPI.load(Relaxed)
}

/// Prints, once, why allocation is left to MPI.
pub(crate) fn explain() {
    say_once!(
        "this MPI's libfabric cannot share registrations, which needs the provider verbs;ofi_rxm and no other \
         that registers memory. From now on MPI_Alloc_mem and MPI_Win_allocate are left to MPI. Run it without \
         rdma-heap."
    );
}

fn provider_takes_views() -> bool {
    HAS_RXM_ON_VERBS.load(Relaxed) && !HAS_UNKNOWN_PROVIDER.load(Relaxed)
}

/// What [`admits_a_view`] would say, with nothing recorded.
pub(crate) fn would_admit_a_view() -> bool {
    provider_takes_views() && !atomics::is_explicit()
}

/// Whether MPI's messages within a node go through `verbs`, if it does not use shared memory of its own.
pub(crate) fn is_on_verbs() -> bool {
    HAS_RXM_ON_VERBS.load(Relaxed)
}

/// Whether the registration of our memory that libfabric is making on this thread may be a view.
pub(crate) fn admits_a_view() -> bool {
    if provider_takes_views() {
        return atomics::admits_a_view();
    }
    // Not at `fi_fabric` already, since Open MPI opens providers that it then does not use.
    LEAVES_ALLOCATION_TO_MPI.store(true, Relaxed);
    explain();
    false
}

/// Takes note of a fabric that has been opened, if `status` says so.
///
/// # Safety
/// `attr` and `fabric` are the arguments of the `fi_fabric` that returned `status`.
unsafe fn opened(status: c_int, attr: impl FnOnce() -> *const FabricAttr, fabric: *mut *mut Fabric) -> c_int {
    if status != 0 {
        return status;
    }
    // SAFETY: the call succeeds only with a provider's name.
    let provider = unsafe { CStr::from_ptr((*attr()).provider) }.to_bytes();
    match provider.strip_suffix(b";ofi_rxm").unwrap_or(provider) {
        b"verbs" if provider.ends_with(b";ofi_rxm") => {
            // SAFETY: it has just been opened, and nobody else has it yet.
            unsafe { atomics::watch(*fabric) };
            HAS_RXM_ON_VERBS.store(true, Relaxed);
        }
        // The first is what `ofi_rxm` opens for itself, and the others pin nothing.
        b"verbs" | b"tcp" | b"net" | b"sockets" | b"udp" | b"shm" | b"sm2" => {}
        // It registers without libibverbs, so we would never see it do so.
        b"cxi" => LEAVES_ALLOCATION_TO_MPI.store(true, Relaxed),
        _ => HAS_UNKNOWN_PROVIDER.store(true, Relaxed),
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attr: *const FabricAttr,
    fabric: *mut *mut Fabric,
    context: *mut c_void,
) -> c_int {
    type Real = unsafe extern "C" fn(*const FabricAttr, *mut *mut Fabric, *mut c_void) -> c_int;
    let Some(real) = next!(c"fi_fabric", Real) else { return -libc::ENOSYS };
    // SAFETY: `real` is libfabric's `fi_fabric`, and gets the program's arguments. `opened` gets those and its
    // status.
    unsafe { opened(real(attr, fabric, context), || attr, fabric) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric2(
    info: *const Info,
    fabric: *mut *mut Fabric,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    type Real = unsafe extern "C" fn(*const Info, *mut *mut Fabric, u64, *mut c_void) -> c_int;
    let Some(real) = next!(c"fi_fabric2", Real) else {
        // A program that looks for this call at run time finds ours even under a libfabric that lacks it.
        // SAFETY: `info` is null, or points to an `fi_info` that lasts for the call.
        return match unsafe { info.as_ref() } {
            // SAFETY: with no flags, the older call does the same with the same arguments.
            Some(info) if flags == 0 => unsafe { fi_fabric(info.fabric_attr, fabric, context) },
            _ => -libc::EINVAL,
        };
    };
    // SAFETY: these are the program's arguments, and `info` is read only once libfabric has accepted it.
    unsafe { opened(real(info, fabric, flags, context), || (*info).fabric_attr, fabric) }
}
