//! `rdma-heap doctor`: whether RDMA works for this very process, and if not, what to change.
//!
//! The verdict comes from doing it: the heap is mapped and registered by the library's own code. The
//! other checks explain the result. Nothing outside this process is changed.

mod cgroup;
mod devices;
mod finding;
mod gpu;
mod memory;
mod self_test;
mod settings;
mod software;
mod ucx;

use std::process::ExitCode;

use finding::{Finding, Status};
use rdma_heap::Stats;
use rdma_heap::internal::system;
use rdma_heap_cli::{BOLD, flags, host, print};
use serde::Serialize;

use crate::installed;

const EXAMPLES: &str = "\
Examples:
  rdma-heap doctor                                  as a program with these settings would fare
  rdma-heap doctor --size 8G -d mlx5_0 -d mlx5_1    can 8 GiB be registered with both?
  srun -N 4 rdma-heap doctor --quiet || exit        inside a job, whose limits may differ

JSON fields:
  ok, host  whether the exit status is 0, and the machine's name
  checks[]  check, status (ok, note, warning or problem), cause (an ErrorKind, or null), summary,
            details[], fixes[]
  routes[]  for each device chosen: device, port, gid_index, numa_node
  stats     the heap's statistics while it was registered
A check is one of libibverbs, device, choice, fork, memlock, huge-pages, cgroup, settings, heap,
register, gpudirect, userfaultfd, mpi and libfabric, and may repeat.

Exit status: 0 if RDMA works as asked, 1 if not, 2 for a bad flag.";

/// Check that RDMA works for this process, and say what to change if not
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The heap to map and register [default: the first region that a program would get]
    #[arg(short, long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = flags::size)]
    size: Option<usize>,

    /// The pages, as for RDMA_HEAP_PAGES: auto, transparent, 2M, 1G or base
    #[arg(long, value_name = "KIND", value_parser = flags::setting("RDMA_HEAP_PAGES"))]
    pages: Option<String>,

    /// A device that must work. May be repeated [default: RDMA_HEAP_DEVICE, or the best with a port up]
    #[arg(short, long, value_name = "NAME")]
    device: Vec<String>,

    /// A GID that each such device must have [default: the most routable]
    #[arg(long, value_name = "INDEX")]
    gid_index: Option<u32>,

    /// A GPU whose memory each such device must be able to register, by its CUDA number. May be repeated
    #[arg(long, value_name = "N")]
    gpu: Vec<usize>,

    /// Register with relaxed ordering, which the newest mlx5 devices insist on
    #[arg(long)]
    relaxed_ordering: bool,

    /// Exit with 1 for a warning too
    #[arg(long)]
    strict: bool,

    /// Print only problems and warnings
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,

    /// Print one JSON object, on one line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    host: String,
    checks: Vec<Finding>,
    routes: Vec<devices::Chosen>,
    stats: Stats,
}

pub(crate) fn run(options: &Options) -> ExitCode {
    let report = examine(options);
    if options.json {
        print(serde_json::json!(report));
    } else if !options.quiet || report.count(Status::Warning) + report.count(Status::Problem) != 0 {
        print(report.text(if options.quiet { Status::Warning } else { Status::Ok }));
    }
    u8::from(!report.ok).into()
}

/// Runs every check.
fn examine(options: &Options) -> Report {
    // SAFETY: no other thread has been started.
    unsafe { settings::apply_flags(options) };
    // SAFETY: this is still the only thread.
    let profiles = unsafe { settings::take_profile_folder() };
    system::hush_notices();

    let (mut checks, routes) = devices::check(options);
    checks.extend(software::fork());
    checks.extend([memory::memlock(routes.len()), memory::huge_pages(), cgroup::check()]);
    let tested = self_test::SelfTest::run(options, &routes);
    checks.extend(settings::check(options, profiles.as_deref()));
    checks.extend(tested.findings);
    checks.extend(gpu::check(options, &routes));
    checks.extend([software::userfaultfd(), software::mpi(), software::libfabric(!routes.is_empty())]);

    let failing = if options.strict { Status::Warning } else { Status::Problem };
    let ok = checks.iter().all(|finding| finding.status < failing);
    Report { ok, host: host(), checks, routes, stats: tested.stats }
}

impl Report {
    fn count(&self, status: Status) -> usize {
        self.checks.iter().filter(|finding| finding.status == status).count()
    }

    /// The findings of at least this status, and the verdict.
    fn text(&self, least: Status) -> String {
        let width = terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0.into());
        let shown = self.checks.iter().filter(|finding| finding.status >= least);
        let findings: String = shown.map(|finding| finding.text(width)).collect();
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (host, warnings) = (&self.host, self.count(Status::Warning));
        let verdict = match (self.count(Status::Problem), warnings) {
            (0, 0) if installed::bw().is_ok() => {
                format!("RDMA works on {host}. To send data through it: rdma-heap bw")
            }
            (0, 0) => format!("RDMA works on {host}."),
            (0, _) => format!("RDMA works on {host}, with {}.", counted(warnings, "warning")),
            (problems, _) => {
                format!("RDMA will not work as asked on {host}: {}.", counted(problems, "problem"))
            }
        };
        format!("{findings}\n{BOLD}{verdict}{BOLD:#}")
    }
}
