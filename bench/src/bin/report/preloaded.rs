//! Each `malloc`, preloaded into programs that were built without it.

use std::process::Command;

use crate::measure::{Race, Runner, built, command};
use crate::sections::{FIVE, mean_and_worst, race_table, verdict};

const PEERS: [&str; 4] = ["glibc", "mimalloc", "jemalloc", "tcmalloc"];

/// Ours, and then the peers' in their order.
fn libraries() -> [String; 5] {
    let ours = built("malloc/lib/librdma_heap_malloc.so").display().to_string();
    let all =
        [&ours, "", "libmimalloc.so.2", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"].map(String::from);
    for library in all.iter().filter(|library| !library.is_empty()) {
        let mut probe = command("release", "glibc", &["once"]);
        let trace = probe.env("LD_PRELOAD", library).env("LD_DEBUG", "bindings").output().unwrap().stderr;
        let binds = |line: &str| line.contains(&format!("{library} [0]: normal symbol `malloc'"));
        assert!(String::from_utf8_lossy(&trace).lines().any(binds), "{library} does not replace malloc");
    }
    all
}

fn race(runner: &Runner, command: impl Fn(&String) -> Command) -> Race {
    let mut peers = runner.interleave(libraries().iter().map(command).collect());
    Race { ours: peers.remove(0), peers }
}

pub fn micro(runner: &mut Runner) -> String {
    let races = FIVE.map(|(name, workload)| {
        let preloaded = |library: &String| {
            let mut command = command("lto", "glibc", &[workload]);
            command.env("LD_PRELOAD", library);
            command
        };
        (name, 1.0, race(runner, preloaded))
    });
    let table = race_table("Preloaded: ns for one `malloc` and `free`", PEERS, &races);
    format!("{table}\nGeometric mean {}.\n", verdict(mean_and_worst(&races).0, 0.85))
}

pub fn programs(runner: &mut Runner) -> String {
    let script = |name| format!("{}/scripts/{name}", env!("CARGO_MANIFEST_DIR"));
    let [python, perl, lua, sql, jq] =
        ["records.py", "words.pl", "tables.lua", "orders.sql", "groups.jq"].map(script);
    let (own, read_sql) = (built("workloads").display().to_string(), format!(".read '{sql}'"));
    let programs: [(_, &[&str]); 8] = [
        ("Python, with `PYTHONMALLOC=malloc`", &["env", "PYTHONMALLOC=malloc", "/usr/bin/python3", &python]),
        ("Perl", &["perl", &perl]),
        ("Lua", &["lua5.4", &lua]),
        ("SQLite", &["sqlite3", ":memory:", &read_sql]),
        ("jq", &["jq", "-n", "-f", &jq]),
        ("C: a hash table of growing strings", &[&own, "table"]),
        ("C: threads that work in shifts", &[&own, "shifts"]),
        ("C: a solver's temporary arrays", &[&own, "arrays"]),
    ];
    let races = programs.map(|(name, words)| {
        let usual =
            String::from_utf8(Command::new(words[0]).args(&words[1..]).output().unwrap().stdout).unwrap();
        (
            name,
            1e6,
            race(runner, |library| command("release", "timed", &[&[&usual[..], library], words].concat())),
        )
    });
    let (mean, worst) = mean_and_worst(&races);
    let over_glibc =
        races.iter().map(|(.., race)| race.ours.time() / race.peers[0].time()).fold(0.0, f64::max);
    format!(
        "{}\nGeometric mean {}; worst {}; worst over glibc {}.\n",
        race_table("Programs with `malloc` preloaded: ms", PEERS, &races),
        verdict(mean, 0.97),
        verdict(worst, 1.05),
        verdict(over_glibc, 1.0)
    )
}
