//! The `rdma-heap` command as a user meets it, on any machine. What needs a device is tested in the
//! guest, by `crates/bw/tests`.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

const BUILT: &str = env!("CARGO_BIN_EXE_rdma-heap");

fn command(program: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program.as_ref());
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin");
    command
}

/// The exit status, and all that was printed.
fn said(command: &mut Command) -> (i32, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says(command: &mut Command, status: i32, phrase: &str) {
    let (code, text) = said(command);
    assert!(
        code == status && text.contains(phrase),
        "wanted {status} and {phrase:?}, got {code} and:\n{text}"
    );
}

fn doctor(arguments: &[&str]) -> Command {
    command(BUILT, &[&["doctor"], arguments].concat())
}

fn report(doctor: &mut Command) -> Value {
    let output = doctor.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some((report["ok"] != true).into()));
    report
}

/// The text of the findings of one check that have one status.
fn found(report: &Value, check: &str, status: &str) -> String {
    let findings = report["checks"].as_array().unwrap().iter();
    findings.filter(|it| it["check"] == check && it["status"] == status).map(Value::to_string).collect()
}

/// The command under a prefix. In place of the MPI library is one that any program can preload.
struct Prefix {
    folder: PathBuf,
    program: PathBuf,
    library: PathBuf,
}

impl Prefix {
    fn named(name: &str) -> Self {
        let unique = format!("{}-{:?}-{name}", std::process::id(), std::thread::current().id());
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).canonicalize().unwrap().join(unique);
        let (program, library) = (root.join("bin/rdma-heap"), root.join("lib/librdma_heap_mpi.so"));
        ["bin", "lib"].iter().for_each(|name| fs::create_dir_all(root.join(name)).unwrap());
        // A copy could still be open for writing in another test's child, and so refuse to run.
        fs::hard_link(BUILT, &program).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        fs::copy(maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap(), &library).unwrap();
        Self { folder: root, program, library }
    }

    fn run(&self, arguments: &[&str]) -> Command {
        command(&self.program, &[&["run"], arguments].concat())
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}

#[test]
fn every_spelling_of_a_size_agrees_in_flags_and_variables() {
    for size in ["2M", "2m", "2MB", "2Mi", "2MiB", "2 MiB", "2097152"] {
        let report = report(doctor(&["--size", size]).env("RDMA_HEAP_LIMIT", size));
        assert_eq!(report["stats"]["limit"], 2 << 20, "{size}");
        assert_eq!(report["stats"]["committed"]["current"], 2 << 20, "{size}");
    }
}

#[test]
fn a_bad_size_is_refused_by_name_and_value() {
    for size in ["-1", "2X", "1,5G", "99999999999999999999G"] {
        for (subcommand, flag) in [("doctor", "--size"), ("bw", "--size"), ("run", "--limit")] {
            assert_says(&mut command(BUILT, &[subcommand, flag, size]), 2, &format!("'{size}' for '{flag} "));
        }
        let report = report(doctor(&["--size=2M"]).env("RDMA_HEAP_LIMIT", size));
        assert!(
            found(&report, "settings", "problem").contains(&format!("RDMA_HEAP_LIMIT=\\\"{size}\\\" is "))
        );
    }
}

#[test]
fn a_misspelt_variable_is_flagged_and_a_real_one_is_not() {
    let variables =
        ["RDMA_HEAP_LIMT", "RDMAHEAP_PAGES", "RDMA_HEAP_COLOUR\x1b[2J", "RDMA_HEAP_VIEWS", "RDMAV_FORK_SAFE"];
    let warnings =
        found(&report(doctor(&["--size=2M"]).envs(variables.map(|name| (name, "1")))), "settings", "warning");
    for phrase in
        ["mean RDMA_HEAP_LIMIT?", "mean RDMA_HEAP_PAGES?", r"COLOUR\\u{1b}", "one of INITIAL, LIMIT"]
    {
        assert!(warnings.contains(phrase), "{phrase} is not in {warnings}");
    }
    assert_eq!(warnings.matches("nothing reads").count(), 3);
}

#[test]
fn with_transparent_huge_pages_off_the_fallback_is_reported_and_a_demand_for_them_fails() {
    let without = |arguments| {
        let mut doctor = doctor(arguments);
        // SAFETY: one system call, which takes no pointer.
        unsafe {
            doctor.pre_exec(|| Ok(_ = libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize)))
        };
        report(&mut doctor)
    };
    assert!(found(&without(&["--size=2M"]), "heap", "warning").contains("off for this process"));
    assert!(found(&without(&["--pages=transparent"]), "heap", "problem").contains("off for this process"));
}

#[test]
fn a_heap_larger_than_the_machine_is_a_problem_and_is_never_touched() {
    let report = report(&mut doctor(&["--size", "64T"]));
    assert!(found(&report, "heap", "problem").contains("64 TiB"), "{report}");
    assert_eq!(report["stats"]["registrations_made"], 0);
}

#[test]
fn a_libibverbs_that_will_not_load_is_diagnosed() {
    let folder = temp_dir::TempDir::new().unwrap();
    fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let report = report(doctor(&["--size=2M"]).env("LD_LIBRARY_PATH", folder.path()));
    assert!(found(&report, "libibverbs", "problem").contains("NoLibrary"));
}

#[test]
fn output_that_is_not_for_a_terminal_has_no_colour() {
    let (status, text) = said(&mut doctor(&["--size=2M", "--device=\x1b[31mnone"]));
    assert!(status == 1 && text.contains("PROBLEM") && !text.contains('\x1b'), "{text}");
    assert_says(doctor(&["--size=2M"]).env("CLICOLOR_FORCE", "1").arg("--device=none"), 1, "\x1b[");
}

#[test]
fn run_adds_to_the_preloads_once_and_turns_flags_into_settings() {
    let prefix = Prefix::named("plain");
    let (program, library) = (prefix.program.to_str().unwrap(), prefix.library.display());
    let mut twice = prefix.run(&["--limit", "2 GiB", "--pages=base", "--report", program, "run", "env"]);
    let (status, text) = said(twice.env("LD_PRELOAD", "libm.so.6").env("RDMA_HEAP_LIMIT", "4M"));
    let preload = format!("LD_PRELOAD=libm.so.6:{library}");
    for line in [&preload, "RDMA_HEAP_LIMIT=2 GiB", "RDMA_HEAP_PAGES=base", "RDMA_HEAP_REPORT=1"] {
        assert!(status == 0 && text.lines().any(|set| set == line), "{line} is not in:\n{text}");
    }
    assert_says(&mut prefix.run(&["--report=job", "env"]), 0, "RDMA_HEAP_REPORT=job\n");
}

#[test]
fn run_keeps_ucx_from_hiding_part_of_a_hugetlb_page_or_refuses() {
    let prefix = Prefix::named("plain");
    let library = prefix.library.to_str().unwrap();
    let run = |pages| prefix.run(&["--malloc", "--library", library, "--pages", pages, "env"]);
    assert_says(&mut run("2M"), 0, "UCX_IB_FORK_INIT=n\n");
    assert_says(run("2M").env("UCX_IB_FORK_INIT", "try"), 125, "unset UCX_IB_FORK_INIT");
    assert!(!said(&mut run("transparent")).1.contains("UCX_IB_FORK_INIT"));
}

#[test]
fn run_does_not_make_a_sites_observer_serve_malloc() {
    let prefix = Prefix::named("plain");
    let mut run = prefix.run(&["env"]);
    let (_, text) = said(run.env("LD_PRELOAD", "/site/librdma_heap_malloc.so").env("RDMA_HEAP_OBSERVE", "1"));
    let preload = format!("LD_PRELOAD={}", prefix.library.display());
    assert!(text.lines().any(|line| line == preload) && !text.contains("RDMA_HEAP_OBSERVE"), "{text}");
    assert_says(&mut prefix.run(&["--observe", "--malloc", "env"]), 2, "cannot be used with");
}

#[test]
fn run_turns_off_only_the_sanitizers_check_of_order_and_lets_the_users_options_win() {
    let prefix = Prefix::named("plain");
    assert_says(&mut prefix.run(&["env"]), 0, "ASAN_OPTIONS=verify_asan_link_order=0\n");
    let mut twice = prefix.run(&[prefix.program.to_str().unwrap(), "run", "env"]);
    twice.env("ASAN_OPTIONS", "log_path='a b'");
    assert_says(&mut twice, 0, "ASAN_OPTIONS=verify_asan_link_order=0:log_path='a b'\n");
}

#[test]
fn the_device_variable_is_known_and_a_slip_in_it_is_flagged() {
    let report = report(doctor(&["--size=2M"]).env("RDMA_HEAP_DEVICE", "none").env("RDMA_HEAP_DEVICES", "1"));
    assert!(found(&report, "settings", "ok").contains(r#"RDMA_HEAP_DEVICE is \"none\""#), "{report}");
    let warnings = found(&report, "settings", "warning");
    assert!(warnings.matches("nothing reads").count() == 1 && warnings.contains("mean RDMA_HEAP_DEVICE?"));
    assert_eq!(report["ok"], false);
}

#[test]
fn run_leaves_the_program_its_arguments_status_and_signals() {
    let prefix = Prefix::named("plain");
    let arguments = ["printf", "<%s>", "--limit", "--help", "--", "$HOME; x", ""];
    assert_says(&mut prefix.run(&arguments), 0, "<--limit><--help><--><$HOME; x><>");
    assert_says(&mut prefix.run(&["sh", "-c", "exit 7"]), 7, "");
    assert_eq!(prefix.run(&["sh", "-c", "kill $$"]).status().unwrap().signal(), Some(libc::SIGTERM));
    assert_says(&mut prefix.run(&["no-such-program"]), 127, "cannot run \"no-such-program\"");
    assert_says(&mut prefix.run(&["--report", "job", "true"]), 127, "--report=job");
    assert_says(&mut prefix.run(&["/dev/null"]), 126, "Permission denied");
}

#[test]
fn run_never_starts_a_program_without_the_library() {
    let spaced = Prefix::named("with space");
    assert_says(&mut spaced.run(&["cat", "/proc/self/maps"]), 0, spaced.library.to_str().unwrap());
    assert_says(&mut Prefix::named("with:colon").run(&["true"]), 125, "Move the library");
    fs::write(&spaced.library, "text").unwrap();
    assert_says(&mut spaced.run(&["true"]), 125, "it is not a library");
    fs::remove_file(&spaced.library).unwrap();
    assert_says(&mut spaced.run(&["true"]), 125, "cargo build --release -p rdma-heap-mpi");
}

#[test]
fn bw_explains_itself_where_it_is_not_installed() {
    let prefix = Prefix::named("plain");
    assert_says(&mut command(&prefix.program, &["bw", "--help"]), 0, "--compare");
    assert_says(
        &mut command(&prefix.program, &["bw", "--listen=::1", "--compare"]),
        2,
        "cannot be used with",
    );
    assert_says(&mut command(&prefix.program, &["bw", "--json"]), 127, "\"ok\":false");
}

#[test]
fn completions_cover_every_subcommand() {
    for (shell, flag) in [("bash", "--peer-device"), ("zsh", "--strict"), ("fish", "-l report")] {
        assert_says(&mut command(BUILT, &["completions", shell]), 0, flag);
    }
}

#[test]
fn malloc_takes_the_place_of_an_inherited_mpi_library_and_keeps_other_preloads() {
    let prefix = Prefix::named("malloc");
    let [malloc, other] =
        ["librdma_heap_malloc.so", "other.so"].map(|name| prefix.library.with_file_name(name));
    assert_says(&mut prefix.run(&["--malloc", "true"]), 125, "-p rdma-heap-malloc");
    for copy in [&malloc, &other] {
        fs::copy(&prefix.library, copy).unwrap();
    }
    let mut run = prefix.run(&["--malloc", "printenv", "LD_PRELOAD"]);
    run.env("LD_PRELOAD", format!("{} {}", prefix.library.display(), other.display()));
    assert_eq!(said(&mut run), (0, format!("{}:{}\n", other.display(), malloc.display())));
    assert_says(&mut prefix.run(&["--help"]), 0, "exposes");
}

#[test]
fn windows_are_served_only_when_asked_for_and_doctor_knows_the_variable() {
    let prefix = Prefix::named("windows");
    assert_eq!(said(&mut prefix.run(&["--windows", "printenv", "RDMA_HEAP_WINDOWS"])), (0, "1\n".into()));
    assert_eq!(said(&mut prefix.run(&["printenv", "RDMA_HEAP_WINDOWS"])), (1, String::new()));
    let report = report(doctor(&["--size=2M"]).env("RDMA_HEAP_WINDOWS", "1"));
    assert!(found(&report, "settings", "ok").contains("RDMA_HEAP_WINDOWS is 1"));
    assert_eq!(found(&report, "settings", "warning"), "");
}

#[test]
fn run_makes_the_profiles_folder_passes_its_whole_path_and_says_once_that_malloc_is_needed() {
    let prefix = Prefix::named("profile");
    let run = |arguments: &[&str]| {
        let mut run = prefix.run(&[arguments, &["printenv", "RDMA_HEAP_PROFILE"]].concat());
        run.current_dir(&prefix.folder);
        run
    };
    let folder = prefix.folder.join("runs/a b");
    let only_the_path = (0, format!("{}\n", folder.display()));
    assert_says(&mut run(&["--profile", "runs/a b"]), 0, "Add --malloc");
    assert!(folder.is_dir());
    assert_eq!(said(run(&["--profile", "runs/a b"]).env("PMI_RANK", "1")), only_the_path);
    fs::copy(&prefix.library, prefix.library.with_file_name("librdma_heap_malloc.so")).unwrap();
    assert_eq!(said(&mut run(&["--malloc", "--profile", "runs/a b"])), only_the_path);
    assert_says(&mut run(&["--malloc", "--profile", "bin/rdma-heap/heap"]), 0, "cannot make the folder");
}

#[test]
fn doctor_knows_the_variables_of_profiles_and_checks() {
    let folder = temp_dir::TempDir::new().unwrap();
    let mut doctor = doctor(&["--size=2M"]);
    doctor
        .env("RDMA_HEAP_PROFILE", folder.path())
        .env("RDMA_HEAP_PROFILE_RATE", "64k")
        .env("RDMA_HEAP_CHECK", "1");
    let report = report(&mut doctor);
    for phrase in ["RDMA_HEAP_PROFILE is ", "RDMA_HEAP_PROFILE_RATE is 64 KiB", "RDMA_HEAP_CHECK is 1"] {
        assert!(found(&report, "settings", "ok").contains(phrase), "{phrase} is not in {report}");
    }
    assert_eq!(found(&report, "settings", "warning"), "");
    // It would pass for a profile of the user's program.
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
