//! The `rdma-heap` command.
//!
//! It links no RDMA library, and its own memory is not the heap's, so it starts on any machine and
//! under any settings, however wrong.

mod doctor;
mod installed;
mod profile;
mod run;

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::{CommandFactory, Parser};
use rdma_heap::internal::system;
use rdma_heap_cli::{bw, print};

const EXAMPLES: &str = "\
Examples:
  rdma-heap doctor                      will RDMA work here, and if not, what do I change?
  rdma-heap bw --compare                is it really RDMA, and what does the heap gain?
  mpiexec -n 64 rdma-heap run ./solver  MPI_Alloc_mem from the registered heap
  rdma-heap run --malloc ./solver       and malloc, new and allocate too
  rdma-heap profile heap                who held the memory, after run --malloc --profile heap
  rdma-heap top heap                    the same job's ranks while it runs";

/// Check a machine for RDMA, prove the path, and run MPI programs on a heap that is registered once
#[derive(Parser)]
#[command(name = "rdma-heap", version, after_help = EXAMPLES, max_term_width = 110)]
enum Cli {
    Doctor(doctor::Options),
    #[command(version = None)]
    Bw(bw::Options),
    Run(run::Options),
    Profile(profile::Options),
    Top(profile::top::Options),
    /// Print a shell's completions
    #[command(after_help = "Example:\n  source <(rdma-heap completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    match Cli::parse() {
        Cli::Doctor(options) => doctor::run(&options),
        Cli::Bw(options) => start_bw(&options),
        Cli::Run(options) => run::run(&options),
        Cli::Profile(options) => profile::run(&options),
        Cli::Top(options) => profile::top::run(&options),
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rdma-heap", &mut script);
            print(String::from_utf8_lossy(&script));
            ExitCode::SUCCESS
        }
    }
}

/// Becomes `rdma-heap-bw`, with the same flags. It returns only if it cannot.
fn start_bw(options: &bw::Options) -> ExitCode {
    let program = match installed::bw() {
        Ok(program) => program,
        Err(error) => return options.fail(error, 127),
    };
    // The loader's own complaint would not say what to install.
    if let Err(error) = system::library() {
        return options.fail(error, 1);
    }
    let error = Command::new(&program).args(env::args_os().skip(2)).exec();
    options.fail(format_args!("cannot run {program:?}: {error}"), 127)
}
