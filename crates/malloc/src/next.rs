//! The allocator that we stand in front of, which is usually glibc's.
//!
//! It gets back the pointers that are its own, and serves the calls that come while there is no heap.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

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
    };
}

functions! {
    MALLOC c"malloc" fn malloc(size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    CALLOC c"calloc" fn calloc(count: usize, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    MEMALIGN c"memalign" fn memalign(align: usize, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    REALLOC c"realloc" fn realloc(block: *mut c_void, size: usize) -> *mut c_void, or errno::no_block(libc::ENOMEM);
    FREE c"free" fn free(block: *mut c_void);
    USABLE_SIZE c"malloc_usable_size" fn usable_size(block: *mut c_void) -> usize, or 0;
}
