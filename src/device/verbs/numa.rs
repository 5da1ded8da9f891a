//! How far each NUMA node is from the calling thread.
//!
//! This goes by the CPUs that the thread may run on, not the one that it happens to be on, so that a
//! program which is not bound gets the same answer every time.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;

use super::sysfs;

const NODES: &str = "/sys/devices/system/node";

/// For each node, the firmware's distance from the nearest of the thread's own nodes, which are at 10.
/// Empty where the kernel does not say.
pub(super) fn distances() -> BTreeMap<u32, u32> {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or_default();
    let mut nodes: Vec<u32> =
        sysfs::entries(NODES).iter().filter_map(|name| name.strip_prefix("node")?.parse().ok()).collect();
    nodes.sort_unstable();

    let read = |node, file| fs::read_to_string(format!("{NODES}/node{node}/{file}")).unwrap_or_default();
    let mut nearest = BTreeMap::new();
    for &own in nodes.iter().filter(|&&node| share_a_cpu(allowed, &read(node, "cpulist"))) {
        // The row has a column for each node that exists, and their numbers may have gaps.
        let row = read(own, "distance");
        for (&node, distance) in nodes.iter().zip(row.split_whitespace().map_while(|it| it.parse().ok())) {
            let least: &mut u32 = nearest.entry(node).or_insert(distance);
            *least = distance.min(*least);
        }
    }
    nearest
}

/// Each list is like `0-3,8`.
fn share_a_cpu(one: &str, other: &str) -> bool {
    ranges(one).any(|a| ranges(other).any(|b| a.start() <= b.end() && b.start() <= a.end()))
}

fn ranges(list: &str) -> impl Iterator<Item = RangeInclusive<u32>> {
    list.trim().split(',').filter_map(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    })
}

#[cfg(test)]
mod tests {
    use super::share_a_cpu;

    #[test]
    fn a_node_is_ours_by_any_one_cpu_and_never_without_cpus() {
        assert!(share_a_cpu("\t70\n", "0-15,64-79\n") && share_a_cpu("0-127", "16-31"));
        assert!(!share_a_cpu("16-63,80", "0-15,64-79") && !share_a_cpu("0-127", "\n"));
    }
}
