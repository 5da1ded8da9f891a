//! Loading a device's library when it is first wanted, so that a program starts on a machine without it.
//!
//! A library is never unloaded. Its functions are looked up in the library itself, so they are the real
//! ones even where another library stands in front of them.

use std::ffi::{CStr, c_void};

use crate::error::{Error, ErrorKind};

pub(super) struct Loader {
    handle: *mut c_void,
    name: &'static str,
    install: &'static str,
}

impl Loader {
    /// Loads `file`. Errors call the library `name`, and give the sentence `install` as the fix.
    pub(super) fn open(file: &CStr, name: &'static str, install: &'static str) -> Result<Self, Error> {
        // SAFETY: the name is terminated, and these libraries' constructors ask nothing of us.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) };
        let this = Self { handle, name, install };
        if this.handle.is_null() { Err(this.unusable()) } else { Ok(this) }
    }

    /// Whether the process has `file` already. If so, it stays.
    pub(super) fn is_loaded(file: &CStr) -> bool {
        // SAFETY: the name is terminated, and nothing is loaded.
        !unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
    }

    /// Looks a function up.
    ///
    /// # Safety
    /// `F` is the pointer type of the function called `name`.
    pub(super) unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F, Error> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open, and the name is terminated.
        let address = unsafe { libc::dlsym(self.handle, name.as_ptr()) };
        if address.is_null() {
            return Err(self.unusable());
        }
        // SAFETY: the address is that of the function, `F` is its pointer type, and the library is never unloaded.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }

    /// Explains the loader's last failure on this thread.
    fn unusable(&self) -> Error {
        // SAFETY: `dlerror` gives null, or a string that lasts until this thread's next call to the loader.
        let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy()) };
        let (Self { name, install, .. }, reason) = (self, reason.unwrap_or_default());
        let text = format_args!(
            "{name} could not be loaded ({reason}). {install}. If it is in a folder of its own, add that to \
             LD_LIBRARY_PATH"
        );
        Error::new(ErrorKind::NoLibrary, text)
    }
}
