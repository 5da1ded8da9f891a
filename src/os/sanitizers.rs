//! Telling a program's sanitizers about blocks, since they know only `malloc`'s.
//!
//! Their functions are weak symbols, which the loader leaves null in a program that has none.

use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

// Stable Rust has no weak symbols. The table is weak too, since a program may have two versions of this crate, and
// is behind `.ifndef`, since full LTO assembles both as one file.
std::arch::global_asm!(
    ".ifndef rdma_heap_sanitizer_hooks",
    ".pushsection .data.rel.ro.rdma_heap_sanitizer_hooks, \"aw\"",
    ".balign 8",
    ".weak rdma_heap_sanitizer_hooks",
    ".hidden rdma_heap_sanitizer_hooks",
    "rdma_heap_sanitizer_hooks:",
    ".irp hook, __asan_poison_memory_region, __asan_unpoison_memory_region, __lsan_register_root_region, \
     __tsan_acquire, __tsan_release, AnnotateIgnoreWritesBegin, AnnotateIgnoreWritesEnd",
    ".weak \\hook",
    ".quad \\hook",
    ".endr",
    ".popsection",
    ".endif",
);

/// None of these reads or writes the memory that it is told about.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Hooks {
    poison: Option<extern "C" fn(usize, usize)>,
    unpoison: Option<extern "C" fn(usize, usize)>,
    add_roots: Option<extern "C" fn(usize, usize)>,
    acquire: Option<extern "C" fn(usize)>,
    release: Option<extern "C" fn(usize)>,
    begin_ignoring: Option<extern "C" fn(*const c_char, c_int)>,
    end_ignoring: Option<extern "C" fn(*const c_char, c_int)>,
}

unsafe extern "C" {
    safe static rdma_heap_sanitizer_hooks: Hooks;
}

/// Where this crate is itself built with a sanitizer, that sees the allocator's own locks and accesses.
#[inline(never)]
fn hooks() -> Hooks {
    if cfg!(instrumented) { Hooks::default() } else { rdma_heap_sanitizer_hooks }
}

pub(crate) fn has_address_sanitizer() -> bool {
    hooks().poison.is_some()
}

pub(crate) fn has_thread_sanitizer() -> bool {
    hooks().acquire.is_some()
}

/// Has LeakSanitizer look for pointers in whatever is mapped there.
pub(crate) fn add_roots(range: Range<usize>) {
    if let Some(add_roots) = hooks().add_roots {
        add_roots(range.start, range.len());
    }
}

/// Has AddressSanitizer report any access to the range, or no longer.
pub(crate) fn forbid(range: Range<usize>, is_forbidden: bool) {
    if let Some(hook) = if is_forbidden { hooks().poison } else { hooks().unpoison } {
        hook(range.start, range.len());
    }
}

/// Memory may come back in blocks of another size, so ThreadSanitizer is told of the order at fixed addresses.
/// One for each span keeps most threads unordered, and so their true races visible.
fn spans(block: Range<usize>) -> impl Iterator<Item = usize> {
    const SPAN: usize = 64 << 10;
    (block.start / SPAN * SPAN..block.end).step_by(SPAN)
}

/// Tells ThreadSanitizer that this thread comes after all who have freed this memory.
pub(crate) fn acquire(block: Range<usize>) {
    if let Some(acquire) = hooks().acquire {
        spans(block).for_each(|span| acquire(span));
    }
}

/// The other half of [`acquire`].
pub(crate) fn release(block: Range<usize>) {
    if let Some(release) = hooks().release {
        spans(block).for_each(|span| release(span));
    }
}

/// Call it before a bare system call gives up addresses, and after one maps some. ThreadSanitizer sees neither, and would
/// take two uses of the same addresses for a race.
pub(super) fn order_bare_mappings() {
    static ORDER: AtomicUsize = AtomicUsize::new(0);
    if cfg!(instrumented) {
        ORDER.fetch_add(1, AcqRel);
    }
}

/// While it lives, ThreadSanitizer ignores this thread's accesses. It sees our calls of `memcpy`, but not the locks
/// around them.
pub(crate) struct Unobserved(Option<extern "C" fn(*const c_char, c_int)>);

impl Unobserved {
    pub(crate) fn begin() -> Self {
        let Hooks { acquire: Some(_), begin_ignoring: Some(begin), end_ignoring, .. } = hooks() else {
            return Self(None);
        };
        begin(c"".as_ptr(), 0);
        Self(end_ignoring)
    }
}

impl Drop for Unobserved {
    fn drop(&mut self) {
        if let Some(end) = self.0 {
            end(c"".as_ptr(), 0);
        }
    }
}
