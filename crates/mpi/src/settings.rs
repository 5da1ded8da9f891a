//! What the user has asked of this library. The heap's own variables are read by the heap.
//!
//! Only [`json_file`] allocates, so `malloc` may ask the rest.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::internal::{self, Report, switch_variable, value_of};

/// Relaxed: it guards no data, and a thread that sees it late only gives no view.
static HEAP_IS_EXPOSED: AtomicBool = AtomicBool::new(false);

/// Gives views to the global pool and the local arenas too.
pub(crate) fn expose_heap() {
    HEAP_IS_EXPOSED.store(true, Relaxed);
}

pub(crate) fn is_heap_exposed() -> bool {
    HEAP_IS_EXPOSED.load(Relaxed)
}

/// Whether the library only counts, and serves nothing.
pub(crate) fn is_observing() -> bool {
    static ON: LazyLock<bool> =
        LazyLock::new(|| switch_variable(c"RDMA_HEAP_OBSERVE", "It is ignored.").unwrap_or(false));
    *ON
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Views {
    Off,
    Watched,
    /// The user answers for it that the program never drops or replaces pages of its blocks.
    Unwatched,
}

pub(crate) fn views() -> Views {
    const NAME: &CStr = c"RDMA_HEAP_VIEWS";
    static VIEWS: LazyLock<Views> = LazyLock::new(|| {
        if value_of(NAME).is_some_and(|text| text.eq_ignore_ascii_case(b"unwatched")) {
            Views::Unwatched
        } else if switch_variable(NAME, "Views are off.").unwrap_or(true) {
            Views::Watched
        } else {
            Views::Off
        }
    });
    *VIEWS
}

pub(crate) fn windows_are_on() -> bool {
    static ON: LazyLock<bool> = LazyLock::new(|| {
        !is_observing() && switch_variable(c"RDMA_HEAP_WINDOWS", "Windows are left to MPI.").unwrap_or(false)
    });
    *ON
}

/// The text that `RDMA_HEAP_REPORT` asks for. Observing implies the job's. The heap complains of a bad value.
pub(crate) fn report() -> Report {
    let text = value_of(c"RDMA_HEAP_REPORT").and_then(|text| str::from_utf8(text).ok());
    match text.map(|text| (internal::switch(text), text.eq_ignore_ascii_case("job"))) {
        Some((Some(true), _)) => Report::Process,
        Some((Some(false), _)) => Report::Off,
        Some((_, true)) => Report::Job,
        _ if is_observing() => Report::Job,
        _ => Report::Off,
    }
}

const JSON: &CStr = c"RDMA_HEAP_REPORT_JSON";

fn json_text() -> Option<&'static [u8]> {
    value_of(JSON).filter(|text| str::from_utf8(text).ok().and_then(internal::switch) != Some(false))
}

/// The file to which the report is added as a line of JSON.
pub(crate) fn json_file() -> Option<PathBuf> {
    json_text().map(|text| OsStr::from_bytes(text).into())
}

/// Whether any report is asked for, so that registrations are timed and traced to their buffers.
pub(crate) fn is_accounting() -> bool {
    static ON: LazyLock<bool> = LazyLock::new(|| report() != Report::Off || json_text().is_some());
    *ON
}
