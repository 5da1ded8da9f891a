//! Asking the dynamic loader what we stand in front of, and who is calling.
//!
//! `RTLD_NEXT` would not do. It misses a library that was opened with `RTLD_LOCAL`, which is how
//! Python opens MPI and how UCX opens libibverbs.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

use rdma_heap::internal::loaded;

/// A number for the loaded object that holds `address`, which no other object has.
pub(crate) fn object_at(address: usize) -> Option<usize> {
    loaded::find(|object| object.holds(address).then_some(object.segments.as_ptr().addr()))
}

fn our_address() -> usize {
    (our_address as *const ()).addr()
}

/// `dlsym`, leaving no error behind for `dlerror`.
///
/// # Safety
/// `handle` is open, or `RTLD_DEFAULT`.
unsafe fn symbol(handle: *mut c_void, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: `dlsym` needs an open handle or `RTLD_DEFAULT`, which the caller gives, and a terminated name.
    let found = NonNull::new(unsafe { libc::dlsym(handle, name.as_ptr()) });
    if found.is_none() {
        // SAFETY: takes nothing. This keeps our failure from the program's next `dlerror`.
        unsafe { libc::dlerror() };
    }
    found
}

/// The definition that libraries bind to, if one is in the global scope.
pub(crate) fn global(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: `RTLD_DEFAULT` is always valid.
    unsafe { symbol(libc::RTLD_DEFAULT, name) }
}

/// Whether libraries bind to our definition of `name`.
pub(crate) fn binds_to_us(name: &CStr) -> bool {
    global(name).is_some_and(|found| object_at(found.addr().get()) == object_at(our_address()))
}

/// A shared library that now stays loaded for good.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    handle: NonNull<c_void>,
    object: usize,
}

// SAFETY: the loader is thread-safe, and the handle is never closed.
unsafe impl Send for Library {}
// SAFETY: a shared `Library` only passes its handle to `dlsym`, which is thread-safe.
unsafe impl Sync for Library {}

impl Library {
    /// The first library after us that defines `name` itself, or else the first before us.
    pub(crate) fn next_with(name: &CStr) -> Option<Self> {
        Self::all_with(name).next()
    }

    /// Every library that defines `name` itself: those after us, and then those before us.
    pub(crate) fn all_with(name: &CStr) -> impl Iterator<Item = Self> {
        let (mut before, mut after, mut past_us) = (Vec::new(), Vec::new(), false);
        loaded::find::<()>(|object| {
            let list = if past_us { &mut after } else { &mut before };
            if object.holds(our_address()) {
                past_us = true;
            } else if !object.path.is_empty() {
                list.push((CString::from(object.path), object.segments.as_ptr().addr()));
            }
            None
        });
        after.into_iter().chain(before).filter_map(move |(path, object)| {
            // SAFETY: the path is terminated, and `RTLD_NOLOAD` loads nothing.
            let handle =
                NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })?;
            let found = Some(Self { handle, object }).filter(|library| library.symbol(name).is_some());
            if found.is_none() {
                // SAFETY: this undoes our own `dlopen`.
                unsafe { libc::dlclose(handle.as_ptr()) };
            }
            found
        })
    }

    /// Whether its code or data is at `address`.
    pub(crate) fn holds(self, address: usize) -> bool {
        object_at(address) == Some(self.object)
    }

    /// Its own definition of `name`, or else that of a library which it depends on.
    pub(crate) fn symbol_or_inherited(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed while a `Library` has it.
        unsafe { symbol(self.handle.as_ptr(), name) }
    }

    /// Its own definition of `name`, never that of a library which it depends on.
    pub(crate) fn symbol(self, name: &CStr) -> Option<NonNull<c_void>> {
        let found = self.symbol_or_inherited(name)?;
        (object_at(found.addr().get()) == Some(self.object)).then_some(found)
    }

    /// Its own definition of `name`, as a function.
    ///
    /// # Safety
    /// `F` is the pointer type of the function called `name`.
    pub(crate) unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the address is that of the function, `F` is its pointer type, and the library stays loaded.
        self.symbol(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The function of this name and type that we stand in front of, if one is loaded.
macro_rules! next {
    ($name:expr, $type:ty) => {{
        static FOUND: std::sync::OnceLock<$type> = std::sync::OnceLock::new();
        FOUND.get().copied().or_else(|| {
            // SAFETY: each use gives the type that the function has in its header.
            let found = unsafe { $crate::loader::Library::next_with($name)?.function($name) }?;
            Some(*FOUND.get_or_init(|| found))
        })
    }};
}
pub(crate) use next;

/// Calls `each` with the return addresses on this thread's stack, from the innermost, until it returns `Some`.
pub(crate) fn find_caller<T>(mut each: impl FnMut(usize) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(usize) -> bool;
    // The unwinder that `std` links. Stable Rust has no other way to a return address.
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            each: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            _: *mut c_void,
        ) -> c_int;
        fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    }
    unsafe extern "C" fn trampoline(frame: *mut c_void, visit: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a frame, and the pointer that we gave it. Anything but zero ends the walk.
        unsafe { (*visit.cast::<Visit<'_>>())(_Unwind_GetIP(frame)).into() }
    }
    let mut found = None;
    let mut visit: Visit<'_> = &mut |address| {
        found = each(address);
        found.is_some()
    };
    // SAFETY: `visit` outlives the call.
    unsafe { _Unwind_Backtrace(trampoline, (&raw mut visit).cast()) };
    found
}

/// Whether this thread is inside the function that begins at `start`.
pub(crate) fn is_called_by(start: NonNull<c_void>) -> bool {
    unsafe extern "C" {
        fn _Unwind_FindEnclosingFunction(address: usize) -> *mut c_void;
    }
    // SAFETY: it only searches the unwinder's tables for the address.
    find_caller(|address| (unsafe { _Unwind_FindEnclosingFunction(address) } == start.as_ptr()).then_some(()))
        .is_some()
}

/// Calls `classify` with the name of the file whose code called into us. `None` if that code is in no file.
pub(crate) fn with_callers_file<T>(classify: impl Fn(&[u8]) -> T) -> Option<T> {
    let ours = object_at(our_address());
    let caller = find_caller(|address| (object_at(address) != ours).then_some(address))?;
    loaded::find(|object| {
        let name = object.path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
        object.holds(caller).then(|| classify(name))
    })
}
