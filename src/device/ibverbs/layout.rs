//! All that we know of the private fields of `ibverbs` 0.9.2, which is why that release is pinned.
//!
//! The compiler chooses the order of fields, so each is found by its value and never by its place.

use std::ffi::c_void;
use std::ptr;

use ::ibverbs::{Context, Gid, GidEntry, ProtectionDomain, QueuePair};

use crate::{Error, ErrorKind};

const WORD: usize = size_of::<usize>();

// A reference to the context, and an `ibv_pd *`.
const _: () = assert!(size_of::<ProtectionDomain>() == 2 * WORD);
// An `ibv_qp *`.
const _: () = assert!(size_of::<QueuePair>() == WORD);
// An `ibv_context *`, a `Vec<GidEntry>`, and an `ibv_port_attr`, whose only padding is at its end.
const _: () = assert!(size_of::<Context>() == 4 * WORD + 56 && size_of::<Vec<GidEntry>>() == 3 * WORD);

/// # Safety
/// `value` is aligned to a word, and has no padding in its first `N` words.
unsafe fn words<T, const N: usize>(value: &T) -> [*mut c_void; N] {
    const { assert!(size_of::<T>() >= N * WORD) };
    // SAFETY: the caller's promise.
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

#[inline]
pub(super) fn raw_qp(qp: &QueuePair<'_>) -> *mut c_void {
    // SAFETY: it is one pointer.
    let [raw] = unsafe { words(qp) };
    raw
}

/// Puts each entry of the GID table at its own index. The crate uses only the first port.
pub(super) fn restore_gid_holes(context: &mut Context) -> Result<(), Error> {
    let entries = || context.gid_table().iter().filter(|entry| entry.port_num == 1);
    if entries().zip(0..).all(|(entry, index)| entry.gid_index == index) {
        return Ok(());
    }
    let mut table = Vec::new();
    for entry in entries() {
        let holes = table.len() as u32..entry.gid_index;
        table.extend(holes.map(|gid_index| GidEntry { gid: Gid::default(), gid_index, ..entry.clone() }));
        table.push(entry.clone());
    }
    // SAFETY: neither has padding so early. See the assertions above.
    let (of_context, of_vec) = unsafe { (words::<_, 4>(context), words::<_, 3>(&table)) };
    let place =
        |words: &[*mut c_void], of: &[GidEntry]| words.iter().position(|&word| ptr::addr_eq(word, of));
    let places = place(&of_context, context.gid_table()).zip(place(&of_vec, &table));
    let start = places.and_then(|(outer, inner)| outer.checked_sub(inner)).ok_or(Error::fixed(
        ErrorKind::Unsupported,
        "this compiler lays out ibverbs::Context in a way that rdma-heap does not know; please report it",
    ))?;
    // SAFETY: the context's `Vec` starts there, since its pointer is where any such `Vec` keeps it.
    unsafe { *ptr::from_mut(context).byte_add(start * WORD).cast::<Vec<GidEntry>>() = table };
    Ok(())
}
