//! The `RDMA_HEAP_*` variables: those in force, those refused, and those that nothing reads.

use std::env;
use std::ffi::{OsStr, OsString};

use rdma_heap::internal::system::{self, DEVICE_VARIABLE};
use rdma_heap::internal::{VARIABLES, switch};

use super::Options;
use super::finding::{Finding, Status};

const PREFIX: &str = "RDMA_HEAP_";
const PROFILE_VARIABLE: &str = "RDMA_HEAP_PROFILE";
/// The switches that only the MPI library reads.
const MPI_SWITCHES: [&str; 3] = ["RDMA_HEAP_OBSERVE", "RDMA_HEAP_VIEWS", "RDMA_HEAP_WINDOWS"];

/// The reason, if this is the library's notice that it made a smaller first region. The self-test reports that.
pub(super) fn why_initial_failed(notice: &str) -> Option<&str> {
    Some(notice.strip_prefix("RDMA_HEAP_INITIAL=")?.split_once(" is ignored: ")?.1)
        .filter(|_| !notice.contains('"'))
}

/// Puts the flags in the environment, which is where the heap reads its settings.
///
/// # Safety
/// There is no other thread.
pub(super) unsafe fn apply_flags(options: &Options) {
    let size = options.size.map(|bytes| ("RDMA_HEAP_INITIAL", bytes.to_string()));
    let pages = options.pages.clone().map(|pages| ("RDMA_HEAP_PAGES", pages));
    for (name, value) in size.into_iter().chain(pages) {
        // SAFETY: with no other thread, nothing reads the environment meanwhile.
        unsafe { env::set_var(name, value) };
    }
}

/// Takes the variable out of the environment, or this process's profile would land among the program's.
///
/// # Safety
/// There is no other thread.
pub(super) unsafe fn take_profile_folder() -> Option<OsString> {
    let folder = env::var_os(PROFILE_VARIABLE).filter(|folder| !folder.is_empty());
    // SAFETY: with no other thread, nothing reads the environment meanwhile.
    unsafe { env::remove_var(PROFILE_VARIABLE) };
    folder
}

/// Checks the variables. Call it once the first region has been made, since placing that is part of honouring them.
pub(super) fn check(options: &Options, profiles: Option<&OsStr>) -> Vec<Finding> {
    let mut findings = vec![in_force(options, profiles)];
    let refused = system::setting_notices().into_iter().filter(|notice| why_initial_failed(notice).is_none());
    findings.extend(refused.map(|notice| Finding::new("settings", Status::Problem, notice)));

    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        let is_unwatched = name == "RDMA_HEAP_VIEWS" && value.trim().eq_ignore_ascii_case("unwatched");
        if MPI_SWITCHES.contains(&&*name)
            && !is_unwatched
            && !value.trim().is_empty()
            && switch(value.trim()).is_none()
        {
            findings.push(Finding::new(
                "settings",
                Status::Problem,
                format_args!("{name}={value:?} is not 0 or 1"),
            ));
        }
        findings.extend(misspelt(&name));
    }
    findings
}

/// Lists the variables that are set, as the heap understood them.
fn in_force(options: &Options, profiles: Option<&OsStr>) -> Finding {
    let settings = rdma_heap::settings().unwrap_or_default();
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let mut lines = Vec::new();
    for variable in VARIABLES.iter().filter(|variable| is_set(variable.name)) {
        let source = match variable.name {
            "RDMA_HEAP_INITIAL" if options.size.is_some() => ", from --size",
            "RDMA_HEAP_PAGES" if options.pages.is_some() => ", from --pages",
            _ => "",
        };
        lines.push(format!(
            "{} is {}{source}",
            variable.name,
            (variable.show)(&settings).unwrap_or("not in force".into())
        ));
    }
    for name in MPI_SWITCHES {
        let on = env::var(name).ok().and_then(|value| switch(value.trim()));
        lines.extend(on.map(|on| format!("{name} is {}", u8::from(on))));
    }
    lines.extend(profiles.map(|folder| match folder.to_str().and_then(switch) {
        Some(on) => format!("{PROFILE_VARIABLE} is {}", if on { "\"heap-profiles\"" } else { "off" }),
        None => format!("{PROFILE_VARIABLE} is {folder:?}"),
    }));
    lines.extend(system::named_device().map(|name| format!("{DEVICE_VARIABLE} is {name:?}")));
    let summary = if lines.is_empty() { "the defaults" } else { "the defaults, and as understood:" };
    lines.into_iter().fold(Finding::new("settings", Status::Ok, summary), Finding::detail)
}

/// A warning, if this variable looks like one of ours and is not. The slip may be in the prefix too, as in
/// `RDMAHEAP_LIMIT`.
fn misspelt(name: &str) -> Option<Finding> {
    let known = || {
        VARIABLES
            .iter()
            .map(|variable| variable.name)
            .chain(MPI_SWITCHES)
            .chain([DEVICE_VARIABLE, "RDMA_HEAP_REPORT_JSON"])
    };
    let upper = name.to_ascii_uppercase();
    let (distance, nearest) = known().map(|known| (strsim::osa_distance(&upper, known), known)).min()?;
    if name == nearest || distance > 2 && !upper.starts_with(PREFIX) {
        return None;
    }
    let finding =
        Finding::new("settings", Status::Warning, format_args!("nothing reads {}", name.escape_debug()));
    Some(match distance {
        0..=2 => finding.fix(format_args!("Did you mean {nearest}?")),
        _ => {
            let endings: Vec<_> = known().map(|known| &known[PREFIX.len()..]).collect();
            finding.fix(format_args!("After {PREFIX} comes one of {}", endings.join(", ")))
        }
    })
}
