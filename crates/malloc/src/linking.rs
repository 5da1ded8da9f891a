//! What the loader has bound, read without calling it.

/// The function that the rest of the process calls by this name, which is ours unless the program or an earlier
/// library defines it too. The compiler would take ours for granted, so the address is read from a relocation.
macro_rules! bound {
    ($function:ident: $type:ty) => {{
        static BOUND: $type = $function;
        // SAFETY: it is an initialised static, which only the loader has written.
        unsafe { (&raw const BOUND).read_volatile() }
    }};
}
pub(crate) use bound;

// Stable Rust has no weak symbols. Each sanitizer that has an allocator defines this one.
std::arch::global_asm!(
    ".weak __sanitizer_get_allocated_size",
    ".pushsection .data.rel.ro.rdma_heap_sanitizer, \"aw\"",
    ".balign 8",
    ".globl rdma_heap_sanitizer",
    ".hidden rdma_heap_sanitizer",
    "rdma_heap_sanitizer: .quad __sanitizer_get_allocated_size",
    ".popsection",
);

unsafe extern "C" {
    safe static rdma_heap_sanitizer: usize;
    /// The linker's names for where this library begins and ends.
    safe static __ehdr_start: [u8; 0];
    safe static _end: [u8; 0];
    static mut environ: *const *const u8;
}

pub(crate) fn has_sanitizer() -> bool {
    rdma_heap_sanitizer != 0
}

pub(crate) fn page_size() -> usize {
    // SAFETY: takes no pointer.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Whether libc has been given the environment. The loader and `.preinit_array` run before that.
pub(crate) fn has_environment() -> bool {
    // SAFETY: it is written as the program starts, and afterwards by calls that no other may race with.
    !unsafe { (&raw const environ).read() }.is_null()
}

// A program may export these names too, and we want our own.
std::arch::global_asm!(".hidden __ehdr_start", ".hidden _end");

/// Whether a function is in this library.
#[inline]
pub(crate) fn is_ours(function: *const ()) -> bool {
    (__ehdr_start.as_ptr().addr().._end.as_ptr().addr()).contains(&function.addr())
}
