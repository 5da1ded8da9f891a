//! Reading `RDMA_HEAP_*`, and putting right the settings that cannot be honoured.
//!
//! Reading never fails and never allocates: a bad value gets a notice, and the setting stays as it was. Every
//! variable takes "off", which also undoes what the program chose in code.

use std::ffi::CStr;

use super::{Pages, Report, Settings};
use crate::os::notice::{self, Line, Topic};
use crate::size::{GIB, MIB, Size, is_any};

/// An environment variable of the heap's.
pub struct Variable {
    /// Its whole name.
    pub name: &'static str,
    /// Changes a setting, or says what is wrong in words that can follow `NAME=value`.
    pub apply: fn(Settings, &str) -> Result<Settings, &'static str>,
    /// The setting as the variable would spell it, if it is set.
    pub show: fn(&Settings) -> Option<String>,
}

/// Every variable that the heap reads.
pub const VARIABLES: [Variable; 11] = [
    Variable {
        name: "RDMA_HEAP_INITIAL",
        apply: |settings, text| Ok(Settings { initial: or_off(text, size)?, ..settings }),
        show: |settings| Some(shown(settings.initial.map(Size))),
    },
    Variable {
        name: "RDMA_HEAP_LIMIT",
        apply: |settings, text| Ok(Settings { limit: or_unlimited(text)?, ..settings }),
        show: |settings| Some(shown(settings.limit.map(Size))),
    },
    Variable {
        name: "RDMA_HEAP_LARGEST_REGION",
        apply: |settings, text| Ok(settings.largest_region(or_off(text, region_size)?.unwrap_or(GIB))),
        show: |settings| Some(Size(settings.largest_region).to_string()),
    },
    Variable {
        name: "RDMA_HEAP_PAGES",
        apply: |settings, text| Ok(settings.pages(pages(text)?)),
        show: |settings| Some(settings.pages.to_string()),
    },
    Variable {
        name: "RDMA_HEAP_BASE",
        apply: |settings, text| {
            Ok(Settings { base: or_off(text, address)?.filter(|&base| base != 0), ..settings })
        },
        show: |settings| Some(shown(settings.base.map(|base| format!("{base:#x}")))),
    },
    Variable {
        name: "RDMA_HEAP_NUMA_NODE",
        apply: |settings, text| {
            let node = |text: &str| text.parse().or(Err("is not a node's number, such as 0"));
            Ok(Settings { numa_node: or_off(text, node)?, ..settings })
        },
        show: |settings| Some(shown(settings.numa_node)),
    },
    Variable {
        name: "RDMA_HEAP_UPKEEP",
        apply: |settings, text| Ok(settings.upkeep(switch(text).ok_or("is not 0 or 1")?)),
        show: |settings| Some(u8::from(settings.upkeep).to_string()),
    },
    Variable {
        name: "RDMA_HEAP_REPORT",
        apply: |settings, text| Ok(Settings { report: report(text)?, ..settings }),
        show: |settings| Some(["0", "1", "job"][settings.report as usize].into()),
    },
    Variable {
        name: "RDMA_HEAP_PROFILE",
        apply: |settings, text| Ok(Settings { profile: switch(text) != Some(false), ..settings }),
        show: |settings| {
            let folder = || format!("{:?}", String::from_utf8_lossy(profile_folder()));
            Some(shown(settings.profile.then(folder)))
        },
    },
    Variable {
        name: "RDMA_HEAP_PROFILE_RATE",
        apply: |settings, text| match or_off(text, size)? {
            // Other profilers disagree on whether this means no block or every block.
            Some(0) => Err("is not 1 byte or more; write 1 to record every block, or off"),
            Some(profile_rate) => Ok(Settings { profile_rate, ..settings }),
            None => Ok(Settings { profile: false, ..settings }),
        },
        show: |settings| Some(Size(settings.profile_rate).to_string()),
    },
    Variable {
        name: "RDMA_HEAP_CHECK",
        apply: |settings, text| Ok(Settings { check: switch(text).ok_or("is not 0 or 1")?, ..settings }),
        show: |settings| Some(u8::from(settings.check).to_string()),
    },
];

pub(crate) const PROFILE_VARIABLE: &CStr = c"RDMA_HEAP_PROFILE";

/// The folder that `RDMA_HEAP_PROFILE` names. "On" names one of our choosing.
pub(crate) fn profile_folder() -> &'static [u8] {
    let value = value_of(PROFILE_VARIABLE).unwrap_or_default();
    if str::from_utf8(value).ok().and_then(switch) == Some(true) { b"heap-profiles" } else { value }
}

/// A value without the spaces and quotes around it. Docker's `--env-file` passes quotes on.
fn bare(value: &[u8]) -> &[u8] {
    match value.trim_ascii() {
        [b'"', inside @ .., b'"'] | [b'\'', inside @ .., b'\''] => inside.trim_ascii(),
        value => value,
    }
}

/// A variable's value, to be used at once. `std::env` would allocate.
pub fn value_of(name: &CStr) -> Option<&[u8]> {
    // SAFETY: the name is terminated, and `getenv` gives null or a terminated string. That stays valid until the
    // environment changes, which callers of `set_var` must not let happen during a read.
    let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    // Job scripts pass an empty variable to mean one that is not set.
    value.map(|value| bare(value.to_bytes())).filter(|value| !value.is_empty())
}

/// What a variable names, unless it leaves the choice to us. Whoever writes "0" or "none" does not want ours.
pub(crate) fn name_in(variable: &str) -> Option<String> {
    let variable = Line::new(format_args!("{variable}"));
    let name = String::from_utf8_lossy(value_of(variable.as_c_str())?);
    let name = name.trim();
    let is_left_to_us =
        is_any(name, &["", "auto"]) || !is_any(name, &["0", "none"]) && switch(name) == Some(false);
    (!is_left_to_us).then(|| name.into())
}

const SMALLEST_REGION: usize = 2 * MIB;

/// What `parse` makes of the text, or `None` if that is no value but a way to say "off".
fn or_off<T>(text: &str, parse: fn(&str) -> Result<T, &'static str>) -> Result<Option<T>, &'static str> {
    parse(text).map(Some).or_else(|problem| if switch(text) == Some(false) { Ok(None) } else { Err(problem) })
}

/// A limit may also be lifted in the words of `ulimit`, systemd and cgroups.
fn or_unlimited(text: &str) -> Result<Option<usize>, &'static str> {
    if is_any(text, &["unlimited", "infinity", "max"]) { Ok(None) } else { or_off(text, region_size) }
}

fn shown(value: Option<impl ToString>) -> String {
    value.map_or("off".into(), |value| value.to_string())
}

fn size(text: &str) -> Result<usize, &'static str> {
    Size::parse(text).map(|size| size.0)
}

fn region_size(text: &str) -> Result<usize, &'static str> {
    let bytes = size(text)?;
    if bytes < SMALLEST_REGION { Err("is less than the smallest region, 2M") } else { Ok(bytes) }
}

fn pages(text: &str) -> Result<Pages, &'static str> {
    if let Some(wants_huge_pages) = switch(text) {
        return Ok(if wants_huge_pages { Pages::Auto } else { Pages::Base });
    }
    let size = size(text).ok();
    let matches = |pages: &Pages| {
        pages.name().eq_ignore_ascii_case(text) || size.is_some() && size == pages.hugetlb_size()
    };
    Pages::ALL.into_iter().find(matches).ok_or("is not one of auto, transparent, 2M, 1G and base")
}

fn address(text: &str) -> Result<usize, &'static str> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None => size(text).ok(),
    }
    .ok_or("is not an address; write it like 0x200000000000 or 32T")
}

/// Reads yes or no in any of the usual spellings.
pub fn switch(text: &str) -> Option<bool> {
    const ON: [&str; 9] = ["1", "on", "yes", "y", "true", "t", "enable", "enabled", "always"];
    const OFF: [&str; 10] = ["0", "off", "no", "n", "false", "f", "disable", "disabled", "never", "none"];
    let text = str::from_utf8(bare(text.trim().as_bytes())).ok()?;
    let is_on = is_any(text, &ON);
    (is_on || is_any(text, &OFF)).then_some(is_on)
}

/// Reads a variable that is on or off, without allocating. `None` if it is not set.
///
/// A value that is neither counts as off, and gets a notice that ends in the sentence `when_off`.
pub fn switch_variable(name: &CStr, when_off: &str) -> Option<bool> {
    let value = value_of(name)?;
    let is_on = str::from_utf8(value).ok().and_then(switch);
    if is_on.is_none() {
        refuse(name.to_str().unwrap_or_default(), value, "is not 0 or 1", when_off);
    }
    Some(is_on == Some(true))
}

fn refuse(name: &str, value: &[u8], problem: &str, outcome: &str) {
    let (shown, cut) = value.split_at_checked(80).map_or((value, ""), |(start, _)| (start, "..."));
    post_notice(format_args!("{name}=\"{}{cut}\" {problem}. {outcome}", shown.escape_ascii()));
}

fn report(text: &str) -> Result<Report, &'static str> {
    match switch(text) {
        Some(on) => Ok(if on { Report::Process } else { Report::Off }),
        None if text.eq_ignore_ascii_case("job") => Ok(Report::Job),
        None => Err("is not 0, 1 or job"),
    }
}

impl Settings {
    /// These settings under the environment's, with a notice for each that has to be changed.
    pub(crate) fn resolve(self) -> Self {
        VARIABLES.iter().fold(self, Self::overridden_by).made_consistent()
    }

    /// These settings with one variable applied, if it is set and can be read.
    fn overridden_by(self, variable: &Variable) -> Self {
        let name = Line::new(format_args!("{}", variable.name));
        let Some(value) = value_of(name.as_c_str()) else { return self };
        let applied = match str::from_utf8(value) {
            Ok(text) => (variable.apply)(self, text.trim()),
            // A folder's name may have any bytes.
            Err(_) if name.as_c_str() == PROFILE_VARIABLE => Ok(Self { profile: true, ..self }),
            Err(_) => Err("is not text"),
        };
        applied.unwrap_or_else(|problem| {
            refuse(variable.name, value, problem, "It is ignored.");
            self
        })
    }

    /// These settings without the sizes that are too small, or that contradict each other.
    fn made_consistent(mut self) -> Self {
        if self.largest_region < SMALLEST_REGION {
            let largest = Size(self.largest_region);
            self.largest_region = GIB;
            post_notice(format_args!("LARGEST_REGION ({largest}) is less than 2 MiB. It is ignored."));
        }
        let page = self.pages.hugetlb_size().unwrap_or(SMALLEST_REGION);
        if let Some(limit) = self.limit.take_if(|limit| *limit < page) {
            post_notice(format_args!(
                "LIMIT ({}) is less than one page of {}. It is ignored.",
                Size(limit),
                Size(page)
            ));
        }
        if let (Some(initial), Some(limit)) = (self.initial, self.limit)
            && initial > limit
        {
            post_notice(format_args!(
                "INITIAL ({}) is above LIMIT ({}), and is cut to it.",
                Size(initial),
                Size(limit)
            ));
            self.initial = self.limit;
        }
        self
    }
}

fn post_notice(text: std::fmt::Arguments<'_>) {
    notice::post(Topic::Setting, text);
}
