//! `rdma-heap run`: becoming a program, with the MPI library or the `malloc` library preloaded.
//!
//! The program takes this process's place, so its rank, signals and exit status are its own.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

use clap::ValueHint;
use rdma_heap::Size;
use rdma_heap::internal::views;
use rdma_heap_cli::flags::setting;
use rdma_heap_cli::{complain, warn};

use crate::installed;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 64 rdma-heap run --observe ./solver input.dat
  mpiexec -n 64 rdma-heap run ./solver input.dat
  mpiexec -n 64 rdma-heap run --malloc python3 solver.py
  srun rdma-heap run --limit 4G --pages 2M --report ./solver
  mpiexec -n 64 rdma-heap run --malloc --profile heap ./solver && rdma-heap profile heap

Each flag but --malloc and --library sets the RDMA_HEAP_ variable of the same name. All that follows
PROGRAM is the program's.

Exit status: the program's; or 2 for a bad flag, 125 if the library cannot be preloaded as asked,
126 if the program cannot be run, 127 if it is not found.";

/// Run an MPI program, unchanged, with MPI_Alloc_mem served from the registered heap
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// Serve nothing and change nothing. At the end, say what the job registered and what each flag would save.
    /// Every rank needs this
    #[arg(long, conflicts_with_all = ["malloc", "windows", "initial", "limit", "pages", "profile"])]
    observe: bool,

    /// Serve malloc, new and allocate from the heap too. This exposes the heap to the job's other ranks: the
    /// key that MPI sends for one message lets them read and write the blocks around it, whatever those hold
    #[arg(long)]
    malloc: bool,

    /// Serve MPI_Win_allocate from the heap, and let windows share registrations, so that the NIC no longer
    /// refuses an access beyond a window. Every rank needs this
    #[arg(long)]
    windows: bool,

    /// Memory to take at the start
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = setting("RDMA_HEAP_INITIAL"))]
    initial: Option<String>,

    /// The most memory that each rank may take
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = setting("RDMA_HEAP_LIMIT"))]
    limit: Option<String>,

    /// The pages: auto, transparent, 2M, 1G or base
    #[arg(long, value_name = "KIND", value_parser = setting("RDMA_HEAP_PAGES"))]
    pages: Option<String>,

    /// Report at the end: for each rank, or with --report=job for the whole job
    #[arg(long, value_name = "job", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(value_parser = setting("RDMA_HEAP_REPORT"))]
    report: Option<String>,

    /// Add the job's report to this file, as one line of JSON. Every rank needs this
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    report_json: Option<PathBuf>,

    /// Write heap profiles into this folder, for `rdma-heap profile`. Use it with --malloc
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    profile: Option<PathBuf>,

    /// The library to preload [default: librdma_heap_mpi.so, or librdma_heap_malloc.so with --malloc or
    /// --observe, beside this command or in ../lib]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Becomes the program. It returns only if it cannot.
pub(crate) fn run(options: &Options) -> ExitCode {
    let program = &options.command[0];
    let mut command = Command::new(program);
    command.args(&options.command[1..]);
    for (name, value) in [
        ("RDMA_HEAP_INITIAL", &options.initial),
        ("RDMA_HEAP_LIMIT", &options.limit),
        ("RDMA_HEAP_PAGES", &options.pages),
        ("RDMA_HEAP_REPORT", &options.report),
    ] {
        if let Some(value) = value {
            command.env(name, value);
        }
    }
    if options.windows {
        command.env("RDMA_HEAP_WINDOWS", "1");
    }
    if options.observe {
        // A site that observes every job has turned the text off.
        command
            .env("RDMA_HEAP_OBSERVE", "1")
            .env("RDMA_HEAP_REPORT", options.report.as_deref().unwrap_or("job"));
    } else {
        // A site may observe every job, and the user has asked for more.
        command.env_remove("RDMA_HEAP_OBSERVE");
    }
    if let Some(file) = &options.report_json {
        command.env("RDMA_HEAP_REPORT_JSON", std::path::absolute(file).as_ref().unwrap_or(file));
    }
    let preloaded = preloaded(options);
    let prepared = library(options).and_then(|library| preload(&mut command, preloaded, &library));
    if let Err(error) = prepared.and_then(|()| let_ucx_use_hugetlb(&mut command, options)) {
        complain(error);
        return 125.into();
    }
    if let Some(folder) = &options.profile {
        command.env("RDMA_HEAP_PROFILE", profile_folder(folder, options));
    }
    command.env("ASAN_OPTIONS", sanitizer_options());
    let error = command.exec();
    let is_here = !program.as_bytes().contains(&b'/') && Path::new(program).is_file();
    let missing = error.kind() == io::ErrorKind::NotFound;
    let hint = match missing {
        true if is_here => ". It is in this folder: put ./ before its name",
        true if options.report.is_some() && program == "job" => ". Write --report=job, with the =",
        _ => "",
    };
    complain(format_args!("cannot run {program:?}: {error}{hint}"));
    if missing { 127 } else { 126 }.into()
}

/// Keeps UCX from hiding its queues from children, if `malloc` is to be on hugetlb pages.
///
/// Before 1.22, UCX takes its queues for mlx5 from `malloc` and calls `MADV_DONTFORK` on them, which the kernel refuses
/// for part of such a page. Where a fork leaves pinned pages with the parent, nothing needs to be hidden.
fn let_ucx_use_hugetlb(command: &mut Command, options: &Options) -> Result<(), String> {
    const VARIABLE: &str = "UCX_IB_FORK_INIT";
    let pages = options.pages.clone().or_else(|| env::var("RDMA_HEAP_PAGES").ok()).unwrap_or_default();
    // Only the hugetlb kinds are named by their size.
    if !options.malloc || Size::parse(pages.trim()).is_err() {
        return Ok(());
    }
    let chosen = env::var(VARIABLE).unwrap_or_default();
    let fix = match chosen.trim().to_ascii_lowercase().as_str() {
        "n" | "no" | "off" | "0" => return Ok(()),
        "" if views::forks_keep_pins() => {
            command.env(VARIABLE, "n");
            return Ok(());
        }
        "" => "set UCX_IB_FORK_INIT=n if the program never forks",
        _ => "unset UCX_IB_FORK_INIT",
    };
    Err(format!(
        "with --malloc on pages of {pages:?}, UCX could not make its queues on an mlx5 NIC. Use --pages transparent, \
         or {fix}"
    ))
}

/// Makes the folder, and returns its whole path, since a script may change its own before it starts the program.
/// Trouble is told now and not after a long job, but it does not stop the program.
fn profile_folder(folder: &Path, options: &Options) -> PathBuf {
    // These are what MPICH, Open MPI and Slurm set. One line is enough for a job.
    let rank = ["PMIX_RANK", "PMI_RANK", "SLURM_PROCID"].into_iter().find_map(env::var_os);
    if !options.malloc && options.library.is_none() && rank.is_none_or(|rank| rank == "0") {
        warn(
            "without --malloc, a profile shows little: only MPI_Alloc_mem, and what the program asks of the heap \
             itself. Add --malloc to see malloc, new and allocate",
        );
    }
    let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
    if let Err(error) = std::fs::create_dir_all(&folder) {
        warn(format_args!("cannot make the folder {folder:?} for the profiles: {error}"));
    }
    folder
}

/// The library to preload.
///
/// It is the whole path, since the program may change its folder and start others. The file is checked here because
/// the loader would pass over a bad one and run the program without it.
fn library(options: &Options) -> Result<PathBuf, String> {
    let installed =
        if options.malloc || options.observe { installed::malloc_library } else { installed::mpi_library };
    let path = options.library.clone().map_or_else(installed, Ok)?;
    let check = || {
        let mut magic = [0; 4];
        _ = io::Read::read(&mut std::fs::File::open(&path)?, &mut magic)?;
        if magic != *b"\x7fELF" {
            return Err(io::Error::other("it is not a library"));
        }
        std::path::absolute(&path)
    };
    check().map_err(|error| format!("cannot preload {path:?}: {error}"))
}

/// What stays of `LD_PRELOAD`. The `malloc` library holds the MPI library, and a copy of that in front of it
/// would take MPI's calls to a second heap. One that a site has preloaded to observe must not begin to serve.
fn preloaded(options: &Options) -> OsString {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let unwanted = if options.malloc || options.observe {
        "librdma_heap_mpi.so"
    } else if env::var_os("RDMA_HEAP_OBSERVE").is_some() {
        "librdma_heap_malloc.so"
    } else {
        return list;
    };
    let is_unwanted = |entry: &[u8]| {
        entry.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(unwanted.as_bytes()))
    };
    let entries = list.as_bytes().split(|byte| b" :".contains(byte));
    let kept: Vec<_> = entries.filter(|entry| !entry.is_empty() && !is_unwanted(entry)).collect();
    OsStr::from_bytes(&kept.join(&b':')).into()
}

/// Sets the variables that make the loader preload `library`, after those that are `preloaded` already.
///
/// The loader splits `LD_PRELOAD` at spaces and colons and `LD_LIBRARY_PATH` at colons and semicolons,
/// expands `$LIB` and the like in both, and has no way to quote.
fn preload(command: &mut Command, preloaded: OsString, library: &Path) -> Result<(), String> {
    let lacks = |text: &OsStr, bytes: &[u8]| !text.as_bytes().iter().any(|byte| bytes.contains(byte));
    match (library.parent(), library.file_name()) {
        _ if lacks(library.as_ref(), b" :$") => append(command, "LD_PRELOAD", preloaded, library.as_ref()),
        (Some(folder), Some(name)) if lacks(folder.as_ref(), b":;$") && lacks(name, b" :$") => {
            let searched = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
            append(command, "LD_LIBRARY_PATH", searched, folder.as_ref());
            append(command, "LD_PRELOAD", preloaded, name);
        }
        _ => {
            return Err(format!(
                "the loader cannot take the path {library:?}. Move the library to a plainer one"
            ));
        }
    }
    Ok(())
}

/// The value for `ASAN_OPTIONS`.
///
/// AddressSanitizer stops a program unless its own library is the first one loaded, which any preload spoils.
/// That check guards its `malloc`, which both our libraries leave to it. It is turned off for every program, since
/// this one may be a script that starts the sanitized one. The user's own options follow, and so win.
fn sanitizer_options() -> OsString {
    const UNCHECKED: &str = "verify_asan_link_order=0";
    let theirs = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    if theirs.as_bytes().starts_with(UNCHECKED.as_bytes()) {
        return theirs;
    }
    let mut options = OsString::from(UNCHECKED);
    if !theirs.is_empty() {
        options.push(":");
        options.push(theirs);
    }
    options
}

/// Sets `variable` to `list` and `entry`, unless that is in the list already.
///
/// Ours goes last, so that a sanitizer or a profiler that the user has preloaded stays in front of it.
fn append(command: &mut Command, variable: &str, mut list: OsString, entry: &OsStr) {
    if !env::split_paths(&list).any(|present| present == entry) {
        if !list.is_empty() {
            list.push(":");
        }
        list.push(entry);
    }
    command.env(variable, list);
}
