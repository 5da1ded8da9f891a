//! An error number that prints without allocating, which `io::Error` does not.

use std::ffi::CStr;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) i32);

impl Errno {
    /// This thread's `errno`.
    pub(crate) fn last() -> Self {
        Self(std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
    }

    /// Reads the status of a call that returns -1 and sets `errno`.
    pub(crate) fn check(status: impl Into<i64>) -> Result<(), Self> {
        if status.into() < 0 { Err(Self::last()) } else { Ok(()) }
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [0u8; 96];
        // SAFETY: `strerror_r` writes at most `text.len()` bytes.
        unsafe { libc::strerror_r(self.0, text.as_mut_ptr().cast(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).ok().and_then(|text| text.to_str().ok());
        write!(f, "{}, errno {}", text.unwrap_or("error"), self.0)
    }
}
