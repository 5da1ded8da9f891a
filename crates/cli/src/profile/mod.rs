//! `rdma-heap profile`: which functions held the memory, from the files that the heap's profiler wrote.
//!
//! `top` shows the same files while the job runs. Whatever comes from a file passes through `names::printable` before
//! it is shown.

// Text.
mod names;
mod words;

// Reading files, and naming their code.
mod folder;
mod format;
mod library;
mod stacks;
mod timeline;
mod wrappers;

// Choosing a run, and adding it up.
mod choose;
mod job;
mod runs;
mod summary;
mod undated;

// Showing it.
mod chart;
mod flame;
mod table;
pub(crate) mod top;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueHint;
use rdma_heap_cli::{complain, print};
use serde_json::json;

use self::choose::Moment;
use self::stacks::{Shelf, Stacks};
use self::summary::Summary;
use self::wrappers::Overrides;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 64 rdma-heap run --malloc --profile heap ./solver
  rdma-heap profile heap                            who held the most, and on which rank?
  rdma-heap profile heap --at exit                  what was never freed?
  rdma-heap profile heap --rank 3 --svg rank3.svg   one rank, with a flame graph
  rdma-heap profile heap --timeline time.svg        a step, a leak or an imbalance?
  rdma-heap profile heap --skip 'Vec*,libblas*'     count these for their callers

Run it where the program and its libraries are, since the names come from those files.

JSON fields, with sizes in bytes:
  ok, findings[], notes[], ranks[], outlier
                  as `rdma-heap top --help` lists them
  at, cumulative  the flags
  processes[]     file, program, rank, pid, rate, bytes, grew
  total           bytes, samples, min, mean, max, max_error, max_rank,
                  max_process (an index into processes)
  functions[]     those of total, and function, library, share, in_unnamed_callee,
                  stack[] (function, library, source; innermost first)

Exit status: 0; or 1 if a file cannot be read or written, 2 for a bad flag.";

/// Show which functions held the memory, from the files of `run --profile`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// A folder of profiles, of which the latest run is taken; or files, which are all taken
    #[arg(value_name = "PATH", required = true, value_hint = ValueHint::AnyPath)]
    paths: Vec<PathBuf>,

    /// The moment to show [default: peak]
    #[arg(long, value_name = "MOMENT")]
    at: Option<Moment>,

    /// Show only this rank
    #[arg(long)]
    rank: Option<u32>,

    /// Show only the program whose file has this name [default: on each rank, the one that held the most]
    #[arg(long, value_name = "NAME")]
    program: Option<String>,

    /// How many functions to list [default: 10, or all with --json]
    #[arg(short = 'n', long, value_name = "COUNT")]
    top: Option<NonZeroUsize>,

    /// Count for each function what its callees hold too
    #[arg(long, visible_alias = "cum")]
    cumulative: bool,

    #[command(flatten)]
    wrappers: Overrides,

    /// Write a chart of the ranks' memory over time too, as SVG
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,

    /// Write a flame graph too, to open in a browser
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> ExitCode {
    finish(report(options), options.json)
}

fn finish(outcome: Result<String, String>, is_json: bool) -> ExitCode {
    match outcome {
        Ok(text) => {
            print(text);
            ExitCode::SUCCESS
        }
        Err(error) => {
            if is_json {
                print(json!({ "ok": false, "error": error }));
            }
            complain(error);
            ExitCode::FAILURE
        }
    }
}

fn report(options: &Options) -> Result<String, String> {
    let (mut stacks, mut notes) = (Stacks::default(), Vec::new());
    let chosen = choose::processes(options, &mut stacks, &mut notes)?;
    let mut named = stacks.name(&chosen.processes, &mut Shelf::new(), &mut notes);
    options.wrappers.see_through(&mut named, &chosen.processes, &mut notes);
    let mut summary = Summary::new(&chosen, &named, options.cumulative, notes);
    if let Some(path) = &options.svg {
        flame::write(path, &summary, &chosen.processes, &named)?;
    }
    if let Some(path) = &options.timeline {
        chart::write(path, &chosen.job, &summary.findings)?;
    }
    if options.json {
        summary.functions.truncate(options.top.map_or(usize::MAX, NonZeroUsize::get));
        return serde_json::to_string(&summary).map_err(|error| error.to_string());
    }
    Ok(table::text(&summary, &chosen.job, options.top.map_or(10, NonZeroUsize::get)))
}
