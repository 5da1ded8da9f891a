//! C code that is compiled when a test first needs it, so that the workspace builds with cargo alone.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::process::{Command, Stdio};

/// A shared library, loaded for good.
pub struct Native(usize);

impl Native {
    /// Compiles `source` with `cc`, and loads the result.
    pub fn compile(name: &str, source: &str, flags: &[&str]) -> Self {
        let path = std::env::temp_dir().join(format!("rdma-heap-{}-{name}.so", std::process::id()));
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-xc", "-", "-o"]).arg(&path).args(flags);
        let mut cc = cc.stdin(Stdio::piped()).spawn().expect("a C compiler");
        cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(
            cc.wait().unwrap().success(),
            "{name} did not compile; scripts/checks/native installs what it needs"
        );
        let file = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the name is terminated.
        let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW) };
        std::fs::remove_file(path).unwrap();
        assert!(!handle.is_null(), "{name} did not load");
        Self(handle.expose_provenance())
    }

    /// The address of a function or a variable.
    ///
    /// # Safety
    /// `T` is the type of a pointer to the symbol.
    pub unsafe fn symbol<T: Copy>(&self, name: &CStr) -> T {
        // SAFETY: the library is loaded, the name is terminated, and `T` is a pointer to the symbol, as this requires.
        unsafe {
            let address = libc::dlsym(std::ptr::with_exposed_provenance_mut(self.0), name.as_ptr());
            assert!(!address.is_null(), "{name:?} is missing");
            std::mem::transmute_copy(&address)
        }
    }
}
