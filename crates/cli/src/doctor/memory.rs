//! How much memory may be pinned, and which huge pages are to be had.

use std::{env, fs};

use rdma_heap::Size;
use rdma_heap::internal::system;

use super::finding::{Finding, Status};
use super::ucx;

/// Below this, a limit is a distribution's default and not somebody's choice.
const AMPLE_MEMLOCK: usize = 1 << 30;

/// Checks the limit on pinned memory, against which this many devices will count.
pub(super) fn memlock(devices: usize) -> Finding {
    let Some((soft, hard)) = system::memlock() else {
        return Finding::new("memlock", Status::Ok, "this process may pin any amount");
    };
    let hard_text = if hard == usize::MAX { "unlimited".into() } else { Size(hard).to_string() };
    let summary = format!("this process may pin {} (hard limit: {hard_text})", Size(soft));
    let mut finding =
        Finding::new("memlock", if soft < AMPLE_MEMLOCK { Status::Warning } else { Status::Ok }, summary);
    if let Some(why) = ucx::why_it_pins_twice() {
        let left = Size(soft / 2 / devices.max(1));
        finding = finding
            .detail(format_args!("{why}, UCX pins each buffer twice, which leaves an MPI on it {left}"))
            .fix(ucx::FIX);
    }
    if devices > 1 {
        let each = Size(soft / devices);
        finding = finding.detail(format_args!(
            "each device counts the same memory again, which leaves {each} for {devices}"
        ));
    }
    if soft >= AMPLE_MEMLOCK {
        return finding;
    }
    finding = finding.detail("past that, allocation still works but registration fails");
    if hard > soft {
        finding = finding.fix("`ulimit -l hard` needs no root");
    } else {
        finding = finding.fix("With no root: keep the heap under it, which RDMA_HEAP_LIMIT enforces");
    }
    if env::var_os("SLURM_JOB_ID").is_some() {
        // A job has slurmd's hard limit, and by default the soft limit of the shell that submitted it.
        finding = finding.fix(
            "As root, for Slurm's jobs: LimitMEMLOCK=infinity for slurmd, and \
             PropagateResourceLimitsExcept=MEMLOCK in slurm.conf",
        );
    } else if hard < AMPLE_MEMLOCK {
        finding = finding.fix(
            "As root: `* - memlock unlimited` in /etc/security/limits.conf, and log in again. \
             `rdma-heap doctor --size 1G` gives the fix for systemd, Docker and Slurm",
        );
    }
    finding
}

/// Lists the huge pages that the kernel offers. Whether the heap really gets them is for the self-test to find.
pub(super) fn huge_pages() -> Finding {
    let finding = match system::transparent_page_size() {
        Ok(size) => Finding::new("huge-pages", Status::Ok, format_args!("transparent, of {}", Size(size))),
        Err(why) => Finding::new("huge-pages", Status::Note, format_args!("no transparent ones: {why}")),
    };
    let folders = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let mut sizes: Vec<usize> = folders
        .filter_map(|it| {
            it.file_name().to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()
        })
        .collect();
    sizes.sort_unstable();
    let pool = |page| Some(format!("{} of {}", system::hugetlb_available(page)?, Size(page)));
    match sizes.into_iter().filter_map(|kibibytes| pool(kibibytes << 10)).collect::<Vec<_>>() {
        pools if pools.is_empty() => finding.detail("this kernel has no hugetlb pool"),
        pools => finding.detail(format_args!("free in the hugetlb pools: {}", pools.join(", "))),
    }
}
