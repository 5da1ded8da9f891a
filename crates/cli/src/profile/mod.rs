//! `rdma-heap profile`: which functions held the memory, from the files that the heap's profiler wrote.
//!
//! `choose` picks the files, `format` reads one, `stacks` gives their addresses names with the help of
//! `library`, and `summary` adds them up for `table` and `flame`. Whatever comes from a file passes through
//! `names::printable` before it is shown.

mod choose;
mod flame;
mod format;
mod library;
mod names;
mod stacks;
mod summary;
mod table;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueHint;
use rdma_heap_cli::{complain, print};
use serde_json::json;

use self::choose::Moment;
use self::stacks::Stacks;
use self::summary::Summary;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 64 rdma-heap run --malloc --profile heap ./solver
  rdma-heap profile heap                            who held the most, and on which rank?
  rdma-heap profile heap --at exit                  what was never freed?
  rdma-heap profile heap --rank 3 --svg rank3.svg   one rank, with a flame graph

Run it where the program and its libraries are, since the names come from those files.

Exit status: 0; or 1 if a file cannot be read or written, 2 for a bad flag.";

/// Show which functions held the memory, from the files of `run --profile`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// A folder of profiles, of which each rank's latest is taken; or files, which are all taken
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

    /// Write a flame graph too, to open in a browser
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> ExitCode {
    match report(options) {
        Ok(text) => {
            print(text);
            ExitCode::SUCCESS
        }
        Err(error) => {
            if options.json {
                print(json!({ "ok": false, "error": error }));
            }
            complain(error);
            ExitCode::FAILURE
        }
    }
}

fn report(options: &Options) -> Result<String, String> {
    let (mut stacks, mut notes) = (Stacks::default(), Vec::new());
    let (moment, processes) = choose::processes(options, &mut stacks, &mut notes)?;
    let named = stacks.name(&processes, &mut notes);
    let mut summary = Summary::new(moment, &processes, &named, notes);
    if let Some(path) = &options.svg {
        flame::write(path, &summary, &processes, &named)?;
    }
    if options.json {
        summary.functions.truncate(options.top.map_or(usize::MAX, NonZeroUsize::get));
        return serde_json::to_string(&summary).map_err(|error| error.to_string());
    }
    Ok(table::text(&summary, options.top.map_or(10, NonZeroUsize::get)))
}
