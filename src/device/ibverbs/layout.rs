//! All that we know of the private fields of `ibverbs` 0.9.2, which is why that release is pinned.
//!
//! They are only ever read. The compiler chooses the order of fields, so each is found by its value and never by
//! its place.

use std::ffi::c_void;
use std::ptr;

use ::ibverbs::{Context, ProtectionDomain, QueuePair};

use crate::{Error, ErrorKind};

const WORD: usize = size_of::<usize>();

// A reference to the context, and an `ibv_pd *`.
const _: () = assert!(size_of::<ProtectionDomain>() == 2 * WORD);
// An `ibv_qp *`.
const _: () = assert!(size_of::<QueuePair>() == WORD);

/// # Safety
/// `value` is aligned to a word, and has no padding in its first `N` words.
unsafe fn words<T, const N: usize>(value: &T) -> [*mut c_void; N] {
    const { assert!(size_of::<T>() >= N * WORD) };
    // SAFETY: `value` has at least `N` words, which the caller says are aligned and initialised.
    unsafe { ptr::from_ref(value).cast::<[*mut c_void; N]>().read() }
}

/// The `struct ibv_pd *` of a domain that was made in `context`.
///
/// With [`Verbs::from_raw_pd`](crate::Verbs::from_raw_pd), this attaches a domain that the program
/// already has. [`Domain`](super::Domain) does the same with no `unsafe`.
///
/// # Errors
/// If `pd` belongs to another context.
pub fn raw_pd(context: &Context, pd: &ProtectionDomain<'_>) -> Result<*mut c_void, Error> {
    // SAFETY: it is two pointers.
    match unsafe { words(pd) } {
        [known, raw] | [raw, known] if ptr::addr_eq(known, context) => Ok(raw),
        _ => Err(Error::fixed(
            ErrorKind::InvalidInput,
            "the protection domain was made in another context; pass the one whose alloc_pd made it",
        )),
    }
}

/// The `struct ibv_qp *` of a queue pair, for the calls that `ibverbs` lacks.
#[inline]
pub fn raw_qp(qp: &QueuePair<'_>) -> *mut c_void {
    // SAFETY: it is one pointer.
    let [raw] = unsafe { words(qp) };
    raw
}
