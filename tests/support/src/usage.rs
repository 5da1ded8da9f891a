//! The kernel's counts of what this process uses.

use crate::KIB;

/// The number in a line of `/proc/self/status`, in bytes if it is in kB.
pub fn status(label: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let text = status.lines().find_map(|line| line.strip_prefix(label)).unwrap_or("0").trim();
    text.strip_suffix(" kB")
        .map_or_else(|| text.parse().unwrap(), |number| number.parse::<usize>().unwrap() * KIB)
}

/// The kernel's count of this process's anonymous memory.
pub fn resident() -> usize {
    status("RssAnon:") + status("HugetlbPages:")
}

/// How many mappings this process has.
pub fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// The most that may be pinned, or with no device resident, for these live bytes and this largest block.
pub fn promised(first_region: usize, live: usize, largest: usize) -> usize {
    let cpus = std::thread::available_parallelism().unwrap().get();
    first_region + live * 3 / 2 + 2 * largest + ((16 + 4 * cpus) << 20)
}
