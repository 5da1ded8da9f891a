//! Whose code is asking for a registration, and in whose protection domain.
//!
//! A view's key reaches the blocks around it, which only the job's own ranks are trusted with. Another user of UCX or
//! libfabric in the same process, such as NIXL, has other peers. So a domain gets views only if MPI made it.

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;

use super::address_set::AddressSet;
use super::ffi::Pd;
use crate::loader::{self, Library};
use crate::mpi::DEFINED_BY_EVERY_MPI;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Ucx,
    /// The library itself, or a provider that was built apart from it.
    Libfabric,
    Other,
}

static MPIS_DOMAINS: AddressSet<1024> = AddressSet::new();

impl Caller {
    /// Who is registering in `pd`. In a domain that is not MPI's, everyone is [`Other`](Self::Other).
    pub(super) fn find(pd: *mut Pd) -> Self {
        let classify = |file: &[u8]| {
            if file.starts_with(b"libuct_ib") {
                Self::Ucx
            } else if file.starts_with(b"libfabric") || file.ends_with(b"-fi.so") {
                Self::Libfabric
            } else {
                Self::Other
            }
        };
        if !MPIS_DOMAINS.contains(pd.addr()) {
            return Self::Other;
        }
        loader::with_callers_file(classify).unwrap_or(Self::Other)
    }
}

/// Takes note of a domain that this thread has just made, if it did so for MPI.
pub(super) fn note_domain(pd: *mut Pd) {
    // Open MPI 6 has a library under its MPI libraries, and OpenSHMEM has a transport of its own.
    let names = [DEFINED_BY_EVERY_MPI, c"ompi_mpi_init", c"pshmem_init"];
    let libraries: Vec<_> = names.into_iter().flat_map(Library::all_with).collect();
    if loader::find_caller(|address| libraries.iter().find(|library| library.holds(address))).is_some() {
        MPIS_DOMAINS.insert(pd.addr());
    }
}

pub(super) fn forget_domain(pd: *mut Pd) {
    MPIS_DOMAINS.remove(pd.addr());
}

/// Whether UCX is registering a pool of its own buffers.
pub(super) fn is_growing_a_pool() -> bool {
    type Grow = unsafe extern "C" fn(*mut c_void, c_uint);
    let grow = loader::next!(c"ucs_mpool_grow", Grow);
    grow.and_then(|grow| NonNull::new(grow as *mut _)).is_some_and(loader::is_called_by)
}
