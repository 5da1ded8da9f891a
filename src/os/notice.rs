//! Telling the user of a fallback or a mistake from where no error can be returned.
//!
//! A notice is one line on standard error. The first few are also kept for the statistics.

use std::ffi::CStr;
use std::fmt::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Text formatted on the stack, and cut short if need be.
pub(crate) struct Line {
    bytes: [u8; 640],
    len: usize,
}

impl Line {
    pub(crate) fn new(text: fmt::Arguments<'_>) -> Self {
        let mut line = Self { bytes: [0; _], len: 0 };
        _ = line.write_fmt(text);
        line
    }

    pub(crate) fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    pub(crate) fn as_str(&self) -> &str {
        self.as_c_str().to_str().unwrap_or_default()
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // The last byte stays zero.
        let text = text.get(..text.floor_char_boundary(self.bytes.len() - 1 - self.len)).ok_or(fmt::Error)?;
        self.bytes
            .get_mut(self.len..self.len + text.len())
            .ok_or(fmt::Error)?
            .copy_from_slice(text.as_bytes());
        self.len += text.len();
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Topic {
    /// Something that the user set is not in force.
    Setting,
    Other,
}

static KEPT: [OnceLock<(Topic, Line)>; 32] = [const { OnceLock::new() }; _];
/// Relaxed: it only deals out places in `KEPT`, whose cells publish their own contents.
static POSTED: AtomicUsize = AtomicUsize::new(0);
/// Set by a program that shows the kept notices itself, to keep them off standard error. Relaxed: it guards no data.
pub(crate) static HUSHED: AtomicBool = AtomicBool::new(false);

/// Prints a line on standard error, and keeps it if there is room.
#[cold]
pub(crate) fn post(topic: Topic, text: fmt::Arguments<'_>) {
    let line = Line::new(text);
    let parts = ["rdma-heap: ", line.as_str(), "\n"]
        .map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
    if !HUSHED.load(Relaxed) {
        // SAFETY: the kernel only reads the parts. One call keeps the lines of several ranks apart.
        super::cancel::put_off(|| unsafe {
            libc::writev(libc::STDERR_FILENO, parts.as_ptr(), parts.len() as i32)
        });
    }
    if let Some(slot) = KEPT.get(POSTED.fetch_add(1, Relaxed)) {
        _ = slot.set((topic, line));
    }
}

/// Ends the process, for a broken invariant of the allocator's. A panic would allocate and unwind.
#[cold]
#[inline(never)]
pub(crate) fn corrupt(what: &str) -> ! {
    HUSHED.store(false, Relaxed);
    post(Topic::Other, format_args!("the heap is corrupt: {what}. Look for a wrong free in the program."));
    std::process::abort()
}

/// The first notices that were posted, oldest first.
pub(crate) fn kept() -> impl Iterator<Item = (Topic, &'static str)> {
    KEPT.iter().filter_map(OnceLock::get).map(|(topic, line)| (*topic, line.as_str()))
}

/// Posts a notice the first time that this line of code is reached.
macro_rules! once {
    ($topic:ident, $($text:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            $crate::os::notice::post($crate::os::notice::Topic::$topic, format_args!($($text)*));
        }
    }};
}
pub(crate) use once;
