//! The doctor's self-test: mapping the heap's first region, and registering it with every chosen device at once.

use std::path::Path;

use rdma_heap::Size;
use rdma_heap::internal::{self, VARIABLES, system};
use rdma_heap::{Pages, Stats, Verbs};

use super::cgroup::Groups;
use super::devices::Chosen;
use super::finding::{Finding, Status};
use super::{Options, settings};

const ASK_FOR_LESS: &str = "Ask for a smaller heap";

pub(super) struct SelfTest {
    pub(super) findings: Vec<Finding>,
    /// The heap's statistics while the devices were attached.
    pub(super) stats: Stats,
}

impl SelfTest {
    pub(super) fn run(options: &Options, devices: &[Chosen]) -> Self {
        // The findings say all that the table would.
        internal::take_over_report();
        let (size, pages) = match map() {
            Ok(region) => region,
            Err(finding) => return Self { findings: vec![*finding], stats: rdma_heap::stats() },
        };
        let (mut registrations, mut attached) = (Vec::new(), Vec::new());
        let ordered = if options.relaxed_ordering { Verbs::with_relaxed_ordering } else { Ok };
        for Chosen { device, numa_node, .. } in devices {
            registrations.push(match Verbs::open(device).and_then(ordered).and_then(rdma_heap::attach) {
                Ok(nic) => {
                    attached.push(nic);
                    placement(registered(device, size), *numa_node)
                }
                Err(error) => Finding::from_error("register", &error),
            });
        }
        let stats = rdma_heap::measure_stats();
        let mut findings = vec![mapped(size, pages, &stats, options)];
        findings.extend(registrations);
        for nic in attached {
            if let Err(error) = nic.detach() {
                findings.push(Finding::from_error("register", &error));
            }
        }
        Self { findings, stats }
    }
}

/// Makes the first region and faults it in.
fn map() -> Result<(usize, Pages), Box<Finding>> {
    let (size, pages) =
        system::first_region().map_err(|error| with_other_pages(Finding::from_error("heap", &error)))?;
    if let Some(why) = system::setting_notices().into_iter().find_map(settings::why_initial_failed) {
        return Err(with_other_pages(Finding::from_message("heap", Status::Problem, why))
            .first_fix(ASK_FOR_LESS)
            .into());
    }
    // Touching more than there is would bring the kernel's OOM killer, perhaps onto another process.
    if !is_hugetlb(pages) {
        let machine = system::memory_available().map(|bytes| (bytes, "this machine has free".into()));
        let group =
            Groups::own().limit("memory").map(|it| (it.bytes, format!("{} allows", it.file.display())));
        if let Some((room, whose)) = machine.into_iter().chain(group).min().filter(|(room, _)| size >= *room)
        {
            let summary = format!(
                "{} do not fit in the {} that {whose}, so they were not tried",
                Size(size),
                Size(room)
            );
            return Err(Finding::new("heap", Status::Problem, summary)
                .fix(ASK_FOR_LESS)
                .fix("Give the job more memory")
                .into());
        }
    }
    system::fault_in_first_region().map_err(|error| Finding::from_error("heap", &error))?;
    Ok((size, pages))
}

fn is_hugetlb(pages: Pages) -> bool {
    matches!(pages, Pages::Huge2M | Pages::Huge1G)
}

/// A setting as its variable would spell it.
fn setting(name: &str) -> Option<String> {
    (VARIABLES.iter().find(|variable| variable.name == name)?.show)(&rdma_heap::settings().ok()?)
}

/// Adds the advice to try other pages, if hugetlb pages were asked for.
fn with_other_pages(finding: Finding) -> Finding {
    match setting("RDMA_HEAP_PAGES").as_deref() {
        Some("2M" | "1G") => finding.first_fix("RDMA_HEAP_PAGES=auto takes the best pages that there are"),
        _ => finding,
    }
}

/// Describes the region that was mapped, and warns of pages that are second best.
fn mapped(size: usize, pages: Pages, stats: &Stats, options: &Options) -> Finding {
    let huge = stats.huge.map(|huge| huge.current);
    let kind = if pages == Pages::Transparent { "transparent huge".into() } else { pages.to_string() };
    let counted = huge.map_or(String::new(), |huge| format!("; the kernel counts {} as huge", Size(huge)));
    let mut finding =
        Finding::new("heap", Status::Ok, format_args!("mapped {} on {kind} pages{counted}", Size(size)));
    if options.size.is_none() {
        finding = finding.detail("that is its first region; --size tries as much as your program needs");
    }
    let settings = system::setting_notices();
    // Warnings about `fork` and the choice of a device are the business of those checks.
    let is_anothers = |notice: &str| notice.contains("on fork") || notice.contains("software device");
    let fallbacks = stats.notices.iter().filter(|it| !settings.contains(&it.as_str()) && !is_anothers(it));
    finding = fallbacks.fold(finding, |finding, notice| finding.at_least(Status::Warning).detail(notice));
    if pages != Pages::Transparent && setting("RDMA_HEAP_PAGES").is_some_and(|asked| asked == "auto") {
        finding = finding
            .fix(format_args!("RDMA_HEAP_PAGES={pages} accepts these pages"))
            .fix("Turn transparent huge pages on, as the huge-pages check says");
    }
    if is_hugetlb(pages) {
        finding = finding.detail("on hugetlb pages, fork fails unless the pool can hold a second copy");
    }
    // A region is not rounded up to huge pages that are larger than 2 MiB.
    let possible = system::transparent_page_size().map_or(0, |page| size / page * page);
    if pages == Pages::Transparent && huge.is_some_and(|huge| huge < possible) {
        finding = finding
            .at_least(Status::Warning)
            .detail(
                "the rest is on base pages, which are slower to pin and to reach: free memory is fragmented",
            )
            .fix("RDMA_HEAP_PAGES=2M, if the hugetlb pool has room")
            .fix("As root: `echo 1 > /proc/sys/vm/compact_memory`");
    }
    finding
}

fn registered(device: &str, size: usize) -> Finding {
    let pinned = system::pinned()
        .map_or(String::new(), |bytes| format!("; the kernel counts {} as pinned", Size(bytes)));
    Finding::new("register", Status::Ok, format_args!("{device} registered {}{pinned}", Size(size)))
}

/// Adds where the heap is, compared with the device's NUMA `node`, on a machine that has several.
fn placement(finding: Finding, node: Option<u32>) -> Finding {
    let Some(node) = node.filter(|_| Path::new("/sys/devices/system/node/node1").exists()) else {
        return finding;
    };
    let fix = format!("RDMA_HEAP_NUMA_NODE={node} puts the heap beside the device");
    match setting("RDMA_HEAP_NUMA_NODE") {
        None => finding.detail(fix),
        Some(ours) if ours == node.to_string() => finding,
        Some(ours) => {
            finding.at_least(Status::Warning).detail(format_args!("the heap is on NUMA node {ours}")).fix(fix)
        }
    }
}
