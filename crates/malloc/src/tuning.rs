//! glibc's ways of saying that `malloc` must never give pages back.
//!
//! A runtime whose registration cache has no hooks relies on that: its keys stay right only while the pages stay.

use std::ffi::{CStr, c_int};

use rdma_heap::internal;

use crate::next;

/// Whether a threshold for trimming is so high that it means "never". Some write -1, and some a gigabyte or two.
fn means_never(threshold: u64) -> bool {
    threshold >= 1 << 30
}

/// Any other setting is about glibc's own heap, and changes nothing here.
#[unsafe(no_mangle)]
extern "C" fn mallopt(setting: c_int, value: c_int) -> c_int {
    if setting == libc::M_TRIM_THRESHOLD && means_never(value as u64) {
        internal::keep_pages();
    }
    // SAFETY: it takes no pointer.
    unsafe { next::mallopt(setting, value) }
}

/// Honours the variables that say the same. It does not allocate.
pub(crate) fn read_environment() {
    // SAFETY: `getenv` gives null or a terminated string, which glibc never frees.
    let value =
        |name: &CStr| unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    let tunable = value(c"GLIBC_TUNABLES").and_then(|list| {
        const NAME: &[u8] = b"glibc.malloc.trim_threshold=";
        let start = list.to_bytes().windows(NAME.len()).rposition(|it| it == NAME)?;
        Some(&list[start + NAME.len()..])
    });
    // SAFETY: the text is terminated. As in glibc, it may be hexadecimal or negative, and ends at the first other sign.
    let number = |text: &CStr| unsafe { libc::strtoull(text.as_ptr(), std::ptr::null_mut(), 0) };
    if tunable.or_else(|| value(c"MALLOC_TRIM_THRESHOLD_")).is_some_and(|text| means_never(number(text))) {
        internal::keep_pages();
    }
}
