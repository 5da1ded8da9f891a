//! Giving the `ibverbs` crate a GID table in which each entry is at its own index.
//!
//! libibverbs lists only the entries in use, and the crate takes an entry's place in that list for its index. So it
//! panics on any index after a hole, which in a container may be every index.
//!
//! The crate gets the list from one C function, once, as it opens a device. We stand in front of that function, and
//! open the device again with the holes filled in. Every other call to it passes through unchanged.

use std::cell::Cell;
use std::ffi::{CStr, c_void};

use ::ibverbs::Context;

use super::layout::raw_pd;
use crate::Error;
use crate::device::verbs::ffi::{self, GidEntry};
use crate::device::verbs::refused;

/// The only port that the crate uses.
const PORT: u32 = 1;

thread_local! {
    static FILLS_HOLES: Cell<bool> = const { Cell::new(false) };
}

/// Returns `context`, or if its table has holes, another context of the same device whose table has none.
pub(super) fn without_holes(context: Context) -> Result<Context, Error> {
    let entries = context.gid_table().iter().filter(|entry| entry.port_num == PORT);
    if entries.zip(0..).all(|(entry, index)| entry.gid_index == index) {
        return Ok(context);
    }
    let pd = context.alloc_pd().map_err(|error| refused("the device", "make a protection domain", &error))?;
    let raw = raw_pd(&context, &pd)?.cast::<ffi::Pd>();
    // SAFETY: a live domain points to its context, and that to its device, whose name is terminated.
    let name = unsafe { CStr::from_ptr((*(*(*raw).context).device).name.as_ptr()) };
    let devices = ::ibverbs::devices().map_err(|error| refused("libibverbs", "list its devices", &error))?;
    let device = devices.iter().find(|device| device.name() == Some(name));
    FILLS_HOLES.set(true);
    let opened = device.map_or_else(|| Err(std::io::ErrorKind::NotFound.into()), |device| device.open());
    FILLS_HOLES.set(false);
    opened.map_err(|error| refused(&name.to_string_lossy(), "open again", &error))
}

/// Stands in front of the function behind `ibv_query_gid_table`.
///
/// # Safety
/// As libibverbs asks: the context is open, and `entries` has room for `most` entries of `entry_size` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut c_void,
    entries: *mut GidEntry,
    most: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    type Query = unsafe extern "C" fn(*mut c_void, *mut GidEntry, usize, u32, usize) -> isize;
    // SAFETY: the name is terminated, and the symbol is null or a function of this type.
    let real: Option<Query> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"_ibv_query_gid_table".as_ptr())) };
    let Some(real) = real else { return -libc::EOPNOTSUPP as isize };
    // SAFETY: it has this function's conditions, and gets the same arguments.
    let count = unsafe { real(context, entries, most, flags, entry_size) };
    if count <= 0 || !FILLS_HOLES.get() || entry_size != size_of::<GidEntry>() {
        return count;
    }
    // SAFETY: the caller is the `ibverbs` crate, which has initialised all `most` entries.
    let table = unsafe { std::slice::from_raw_parts_mut(entries, most) };
    spread(table, count as usize) as isize
}

/// Moves the first `count` entries to their own indices, with zero GIDs between. Returns the new count.
fn spread(table: &mut [GidEntry], count: usize) -> usize {
    let listed = Vec::from_iter(table.iter().take(count).filter(|entry| entry.port_num == PORT).copied());
    let mut end = 0;
    for (place, index) in table.iter_mut().zip(0..) {
        let entry = listed.iter().find(|entry| entry.gid_index == index);
        let hole = GidEntry { gid: [0; 16], gid_index: index, port_num: PORT, gid_type: 0, ndev_ifindex: 0 };
        *place = entry.copied().unwrap_or(hole);
        if entry.is_some() {
            end = index as usize + 1;
        }
    }
    end
}
