//! glibc's calls for looking at the heap and trimming it. Of their figures, the totals mean something here.

use std::ffi::c_int;
use std::io::Write;

use rdma_heap::internal::malloc as heap;

use crate::next::{self, Info};
use crate::{errno, start};

fn info<T: Default>(convert: fn(usize) -> T) -> Info<T> {
    let (in_use, mapped) = heap::in_use_and_mapped();
    let [arena, uordblks, fordblks] = [mapped, in_use, mapped.saturating_sub(in_use)].map(convert);
    Info { arena, uordblks, fordblks, ..Info::default() }
}

/// The figures wrap, as glibc's do.
#[unsafe(no_mangle)]
extern "C" fn mallinfo() -> Info<c_int> {
    // SAFETY: it takes no pointer.
    if start::is_ready() { info(|bytes| bytes as c_int) } else { unsafe { next::mallinfo() } }
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo2() -> Info<usize> {
    // SAFETY: it takes no pointer.
    if start::is_ready() { info(|bytes| bytes) } else { unsafe { next::mallinfo2() } }
}

#[unsafe(no_mangle)]
extern "C" fn malloc_stats() {
    if !start::is_ready() {
        // SAFETY: it takes no pointer.
        return unsafe { next::stats() };
    }
    errno::preserved(|| {
        _ = std::io::stderr().write_all(format!("{}\n", rdma_heap::measure_stats()).as_bytes())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if !start::is_ready() {
        // SAFETY: the program passes an open stream.
        return unsafe { next::info(options, stream) };
    }
    if options != 0 {
        return libc::EINVAL;
    }
    let (in_use, mapped) = heap::in_use_and_mapped();
    let free = mapped.saturating_sub(in_use);
    let text = format!(
        "<malloc version=\"1\">\n<total type=\"rest\" count=\"0\" size=\"{free}\"/>\n\
         <system type=\"current\" size=\"{mapped}\"/>\n</malloc>\n"
    );
    // SAFETY: the program passes an open stream, and the text is this long.
    let written = unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
    if written == text.len() { 0 } else { -1 }
}

#[unsafe(no_mangle)]
extern "C" fn malloc_trim(pad: usize) -> c_int {
    // SAFETY: it takes no pointer.
    if start::is_ready() { errno::preserved(heap::trim).into() } else { unsafe { next::trim(pad) } }
}
