//! The allocator that we stand in front of, which is usually glibc's.
//!
//! It gets back the pointers that are its own, and serves the calls that come while there is no heap. Each call goes to
//! the function of the same name: MVAPICH2 checks that all of its own are reached, or else turns its cache off.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use rdma_heap_mpi::for_malloc::{self, LARGEST_SMALL};

use crate::errno;

/// A function of the next allocator's, looked up when it is first needed.
struct Function {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Function {
    const fn named(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Its address. `None` from inside the look-up: before glibc 2.34, `dlsym` calls `calloc`, and copes with a
    /// refusal.
    fn find(&self) -> Option<NonNull<c_void>> {
        thread_local! {
            static IS_LOOKING: Cell<bool> = const { Cell::new(false) };
        }
        // Relaxed: the code was there before any thread ran.
        if self.address.load(Relaxed).is_null() && !IS_LOOKING.get() {
            IS_LOOKING.set(true);
            // SAFETY: the name is terminated.
            self.address.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) }, Relaxed);
            IS_LOOKING.set(false);
        }
        NonNull::new(self.address.load(Relaxed))
    }
}

macro_rules! functions {
    ($($static:ident $text:literal fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty, or $missing:expr)?;)*) => {
        $(
            static $static: Function = Function::named($text);

            /// # Safety
            /// Any pointer is null or a live block of that allocator's. One that is freed or moved is not used again.
            pub(crate) unsafe fn $name($($parameter: $type),*) $(-> $result)? {
                let Some(found) = $static.find() else { return $($missing)? };
                type Real = unsafe extern "C" fn($($type),*) $(-> $result)?;
                // SAFETY: this is its type in the C headers, and the caller meets its conditions.
                unsafe { std::mem::transmute::<NonNull<c_void>, Real>(found)($($parameter),*) }
            }
        )*

        /// Looks them all up now, since a later `dlsym` would take the loader's lock and clear `dlerror`.
        pub(crate) fn find_all() {
            $($static.find();)*
        }

        /// Says where a function is, which `dlsym` will no longer find.
        pub(crate) fn set(name: &CStr, address: usize) {
            for function in [$(&$static),*].into_iter().filter(|function| function.name == name) {
                function.address.store(ptr::with_exposed_provenance_mut(address), Relaxed);
            }
        }
    };
}

functions! {
    MALLOC c"malloc" fn real_malloc(size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    CALLOC c"calloc" fn real_calloc(count: usize, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    MEMALIGN c"memalign" fn real_memalign(align: usize, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    REALLOC c"realloc" fn real_realloc(block: *mut c_void, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    FREE c"free" fn real_free(block: *mut c_void);
    ALIGNED_ALLOC c"aligned_alloc" fn aligned_alloc(align: usize, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    POSIX_MEMALIGN c"posix_memalign" fn posix_memalign(result: *mut *mut c_void, align: usize, size: usize) -> c_int, or libc::ENOMEM;
    VALLOC c"valloc" fn valloc(size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    PVALLOC c"pvalloc" fn pvalloc(size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    USABLE_SIZE c"malloc_usable_size" fn usable_size(block: *mut c_void) -> usize, or 0;
    MALLOPT c"mallopt" fn mallopt(setting: c_int, value: c_int) -> c_int, or 0;
    TRIM c"malloc_trim" fn trim(pad: usize) -> c_int, or 0;
    STATS c"malloc_stats" fn stats();
    INFO c"malloc_info" fn info(options: c_int, stream: *mut libc::FILE) -> c_int, or -1;
    MALLINFO c"mallinfo" fn mallinfo() -> Info<c_int>, or Info::default();
    MALLINFO2 c"mallinfo2" fn mallinfo2() -> Info<usize>, or Info::default();
}

/// `struct mallinfo` and `struct mallinfo2`, which differ only in the type of their fields.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Info<T> {
    pub(crate) arena: T,
    pub(crate) about_chunks: [T; 6],
    pub(crate) uordblks: T,
    pub(crate) fordblks: T,
    pub(crate) keepcost: T,
}

/// Whether the report is told of large blocks. Relaxed: it is set before the program has a second thread.
static IS_TRACKING: AtomicBool = AtomicBool::new(false);

pub(crate) fn track_blocks() {
    IS_TRACKING.store(true, Relaxed);
}

/// Passes a new block on, after telling the report of it.
pub(crate) fn tracked(block: *mut c_void, size: usize) -> *mut c_void {
    if size > LARGEST_SMALL && !block.is_null() && IS_TRACKING.load(Relaxed) {
        errno::preserved(|| for_malloc::note_block(block, size));
    }
    block
}

/// Tells the report that a block is about to go. Returns its size, if that may have been noted.
///
/// # Safety
/// It is null, or a live block of the next allocator's.
unsafe fn untrack(block: *mut c_void) -> usize {
    // SAFETY: it is that allocator's block.
    let size = if IS_TRACKING.load(Relaxed) { unsafe { usable_size(block) } } else { 0 };
    if size > LARGEST_SMALL {
        for_malloc::forget_block(block);
    }
    size
}

/// # Safety
/// None: it is `unsafe` as the others are.
pub(crate) unsafe fn malloc(size: usize) -> *mut c_void {
    // SAFETY: it takes no pointer.
    tracked(unsafe { real_malloc(size) }, size)
}

/// # Safety
/// None: it is `unsafe` as the others are.
pub(crate) unsafe fn calloc(count: usize, size: usize) -> *mut c_void {
    // SAFETY: it takes no pointer.
    tracked(unsafe { real_calloc(count, size) }, count.saturating_mul(size))
}

/// # Safety
/// None: it is `unsafe` as the others are.
pub(crate) unsafe fn memalign(align: usize, size: usize) -> *mut c_void {
    // SAFETY: it takes no pointer.
    tracked(unsafe { real_memalign(align, size) }, size)
}

/// # Safety
/// It is a live block of the next allocator's, and only the result is used after a success.
pub(crate) unsafe fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the caller's conditions are those of both.
    let (old_size, moved) = unsafe { (untrack(block), real_realloc(block, size)) };
    if moved.is_null() && size != 0 {
        tracked(block, old_size);
    }
    tracked(moved, size)
}

/// # Safety
/// It is a live block of the next allocator's, which is not used again.
pub(crate) unsafe fn free(block: *mut c_void) {
    // SAFETY: the caller's conditions are those of both.
    unsafe {
        untrack(block);
        real_free(block);
    }
}
