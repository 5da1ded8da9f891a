//! Reading `RDMA_HEAP_*`, and putting right the settings that cannot be honoured.
//!
//! Reading never fails and never allocates: a bad value gets a notice, and the setting stays as it was.

use std::ffi::CStr;

use super::{Pages, Report, Settings};
use crate::os::notice::{self, Line, Topic};
use crate::size::{GIB, MIB, Size};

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
        apply: |settings, text| Ok(settings.initial(Size::parse(text)?.0)),
        show: |settings| settings.initial.map(|bytes| Size(bytes).to_string()),
    },
    Variable {
        name: "RDMA_HEAP_LIMIT",
        apply: |settings, text| Ok(settings.limit(region_size(text)?)),
        show: |settings| settings.limit.map(|bytes| Size(bytes).to_string()),
    },
    Variable {
        name: "RDMA_HEAP_LARGEST_REGION",
        apply: |settings, text| Ok(settings.largest_region(region_size(text)?)),
        show: |settings| Some(Size(settings.largest_region).to_string()),
    },
    Variable {
        name: "RDMA_HEAP_PAGES",
        apply: |settings, text| Ok(settings.pages(pages(text)?)),
        show: |settings| Some(settings.pages.to_string()),
    },
    Variable {
        name: "RDMA_HEAP_BASE",
        apply: |settings, text| Ok(settings.base(address(text)?)),
        show: |settings| settings.base.map(|base| format!("{base:#x}")),
    },
    Variable {
        name: "RDMA_HEAP_NUMA_NODE",
        apply: |settings, text| {
            Ok(settings.numa_node(text.parse().or(Err("is not a node's number, such as 0"))?))
        },
        show: |settings| settings.numa_node.map(|node| node.to_string()),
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
        apply: |settings, _| Ok(Settings { profile: true, ..settings }),
        show: |settings| {
            let folder = || String::from_utf8_lossy(value_of(PROFILE_VARIABLE).unwrap_or_default());
            settings.profile.then(|| format!("{:?}", folder()))
        },
    },
    Variable {
        name: "RDMA_HEAP_PROFILE_RATE",
        apply: |settings, text| match Size::parse(text)? {
            Size(0) => Err("is not 1 byte or more"),
            Size(profile_rate) => Ok(Settings { profile_rate, ..settings }),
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

/// A variable's value, to be used at once. `std::env` would allocate.
pub(crate) fn value_of(name: &CStr) -> Option<&[u8]> {
    // SAFETY: the name is terminated, and `getenv` gives null or a terminated string. That stays valid until the
    // environment changes, which callers of `set_var` must not let happen during a read.
    let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    // Job scripts pass an empty variable to mean one that is not set.
    value.map(|value| value.to_bytes().trim_ascii()).filter(|value| !value.is_empty())
}

const SMALLEST_REGION: usize = 2 * MIB;

fn region_size(text: &str) -> Result<usize, &'static str> {
    let Size(bytes) = Size::parse(text)?;
    if bytes < SMALLEST_REGION { Err("is less than the smallest region, 2M") } else { Ok(bytes) }
}

fn pages(text: &str) -> Result<Pages, &'static str> {
    let size = Size::parse(text).ok().map(|size| size.0);
    let matches = |pages: &Pages| {
        pages.name().eq_ignore_ascii_case(text) || size.is_some() && size == pages.hugetlb_size()
    };
    Pages::ALL.into_iter().find(matches).ok_or("is not one of auto, transparent, 2M, 1G and base")
}

fn address(text: &str) -> Result<usize, &'static str> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => usize::from_str_radix(digits, 16).ok(),
        None => Size::parse(text).ok().map(|size| size.0),
    }
    .ok_or("is not an address; write it like 0x200000000000 or 32T")
}

/// Reads yes or no in any of the usual spellings.
pub fn switch(text: &str) -> Option<bool> {
    let is_any = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let on = is_any(["1", "on", "yes", "true"]);
    (on || is_any(["0", "off", "no", "false"])).then_some(on)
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
        let applied =
            str::from_utf8(value).or(Err("is not text")).and_then(|text| (variable.apply)(self, text));
        applied.unwrap_or_else(|problem| {
            let (shown, cut) = value.split_at_checked(80).map_or((value, ""), |(start, _)| (start, "..."));
            post_notice(format_args!(
                "{}=\"{}{cut}\" {problem}. It is ignored.",
                variable.name,
                shown.escape_ascii()
            ));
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
