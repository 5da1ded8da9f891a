//! The workloads, on the `rdma_heap_alloc` and `rdma_heap_free` of a preloaded library.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_void;
use std::mem::transmute;
use std::sync::LazyLock;

type Alloc = unsafe extern "C" fn(usize, usize) -> *mut u8;
type Free = unsafe extern "C" fn(*mut u8);

static CALLS: LazyLock<(Alloc, Free)> = LazyLock::new(|| {
    // SAFETY: the names are C strings.
    let calls = [c"rdma_heap_alloc", c"rdma_heap_free"]
        .map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    if calls.iter().any(|call| call.is_null()) {
        eprintln!("c-calls: preload librdma_heap_malloc.so");
        std::process::abort();
    }
    // SAFETY: rdma_heap.h gives them these types.
    unsafe { (transmute::<*mut c_void, Alloc>(calls[0]), transmute::<*mut c_void, Free>(calls[1])) }
});

struct Calls;

// SAFETY: the calls keep the same contract. An alignment of 0 asks for 16.
unsafe impl GlobalAlloc for Calls {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let is_usual = layout.align() <= 16;
        // SAFETY: it takes any arguments.
        unsafe { CALLS.0(layout.size(), if is_usual { 0 } else { layout.align() }) }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from `alloc`, and the caller is done with it.
        unsafe { CALLS.1(block) }
    }
}

#[global_allocator]
static ALLOCATOR: Calls = Calls;

fn main() {
    workloads::main();
}
