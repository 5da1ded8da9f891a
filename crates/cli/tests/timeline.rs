//! `rdma-heap profile` and `top` on timelines that are made here, as if by processes on other nodes.

use std::fmt::Write;
use std::fs;
use std::process::{Command, Output};
use std::time::SystemTime;

use serde_json::{Value, json};
use temp_dir::TempDir;

const MIB: u64 = 1 << 20;

/// A process that ran for 100 s.
#[derive(Clone)]
struct Process {
    rank: Option<u32>,
    /// Its own, and its ancestors'.
    pids: Vec<u32>,
    program: &'static str,
    /// Seconds ago.
    started: f64,
    /// In MiB, at each second. Without it the process leaves only a heading.
    course: Option<fn(u64) -> u64>,
    /// The last lines of the timeline.
    ending: &'static str,
}

fn rank(rank: u32, pid: u32, started: f64) -> Process {
    Process {
        rank: Some(rank),
        pids: vec![pid],
        program: "solver",
        started,
        course: Some(|_| 100),
        ending: "exit 0\n",
    }
}

fn alone(program: &'static str, pids: &[u32], started: f64, course: fn(u64) -> u64) -> Process {
    Process { rank: None, pids: pids.into(), program, course: Some(course), ..rank(0, 0, started) }
}

struct Folder(TempDir);

impl Folder {
    fn of(processes: impl IntoIterator<Item = Process>) -> Self {
        let folder = Self(TempDir::new().unwrap());
        processes.into_iter().for_each(|process| folder.add(&process));
        folder
    }

    fn add(&self, process: &Process) {
        let Process { rank, pids, program, started, course, ending } = process;
        let name = format!("{}pid-{}", rank.map(|rank| format!("rank-{rank}.")).unwrap_or_default(), pids[0]);
        let started = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - started) * 1e6;
        let lineage = Vec::from_iter(pids.iter().map(|pid| format!("{pid}:7"))).join(" ");
        let mut text = format!(
            "rdma-heap timeline 1\nprocess boot/1 {lineage}\nstarted {started:.0}\nrate 1\njob 0 0\nhost node\n\
             program /gone/{program}\nheartbeat 5000\n"
        );
        if let Some(course) = course {
            for (second, mib) in (0..=100).map(|second| (second, course(second))) {
                writeln!(
                    text,
                    "at {second}000 {0} {0} 0 0 {1}",
                    mib * MIB,
                    1000u64.saturating_sub(mib) * MIB
                )
                .unwrap();
            }
            writeln!(text, "limit {}", 1000 * MIB).unwrap();
            let peak = (0..=100).map(course).max().unwrap() * MIB;
            // The smaller stack comes first, as the one that grew.
            self.profile(&format!("{name}.peak.heap"), program, [peak / 4, peak - peak / 4]);
        }
        fs::write(self.0.child(format!("{name}.timeline")), text + ending).unwrap();
    }

    fn profile(&self, name: &str, program: &str, [first, second]: [u64; 2]) {
        let text = format!(
            "heap profile: 2: {0} [2: {0}] @ heap_v2/1\n1: {first} [1: {first}] @ 0x1011\n1: {second} [1: {second}] @ 0x1021\n\n\
             MAPPED_LIBRARIES:\n1000-2000 r-xp 0 0:1 7 /gone/{program}\n2000-3000 rw-p 0 0:0 0 [stack]\n",
            first + second
        );
        fs::write(self.0.child(name), text).unwrap();
    }

    #[track_caller]
    fn said(&self, arguments: &str, status: i32, phrases: &[&str]) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-heap"));
        let Output { status: got, stdout, stderr } =
            command.args(arguments.split(' ')).current_dir(self.0.path()).env_clear().output().unwrap();
        let text = String::from_utf8([stdout, stderr].concat()).unwrap();
        assert!(
            got.code() == Some(status) && phrases.iter().all(|it| text.contains(it)),
            "{got}, for {phrases:?}:\n{text}"
        );
        text
    }

    #[track_caller]
    fn each(&self, arguments: &str, field: &str) -> Value {
        let json: Value = serde_json::from_str(&self.said(&format!("{arguments} --json"), 0, &[])).unwrap();
        json["ranks"].as_array().unwrap().iter().map(|rank| rank[field].clone()).collect()
    }
}

#[test]
fn a_run_that_left_only_its_name_is_never_replaced_by_an_earlier_one() {
    let folder = Folder::of([rank(0, 10, 900.0), Process { course: None, ending: "", ..rank(0, 20, 5.0) }]);
    folder.said("profile .", 1, &["the latest run (solver, rank 0, started 5.", "has not reached exit"]);
    folder.said("profile rank-0.pid-10.peak.heap", 0, &["held the most: 75.0 MiB"]);
}

#[test]
fn a_rank_of_an_earlier_run_never_fills_a_gap_in_the_latest() {
    let earlier = (0..4).map(|number| rank(number, 10 + number, 300.0 - f64::from(number)));
    let folder = Folder::of(earlier.chain([rank(2, 22, 190.0), rank(0, 20, 189.0)]));
    assert_eq!(folder.each("profile .", "pid"), json!([20, 22]));
    folder.said("profile .", 0, &["4 processes of other runs", "such as rank 1"]);
}

#[test]
fn jobs_that_ran_at_once_are_told_apart_by_their_launchers_names() {
    let of = |ending, process| Process { ending, ..process };
    let (one, other) = ("job a 2\nexit 0\n", "job b 2\nexit 0\n");
    let ranks = [
        of(one, rank(0, 10, 204.0)),
        of(other, rank(1, 21, 203.0)),
        of(one, rank(1, 11, 202.0)),
        of(other, rank(0, 20, 201.0)),
    ];
    assert_eq!(Folder::of(ranks).each("profile .", "pid"), json!([20, 21]));
}

#[test]
fn a_larger_program_of_an_earlier_launch_and_a_scripts_helpers_are_left_out() {
    let folder = Folder::of([
        alone("larger", &[1], 900.0, |_| 800),
        alone("bash", &[2], 700.0, |_| 1),
        alone("solver", &[3, 2], 600.0, |_| 500),
        alone("solver", &[4, 2], 400.0, |_| 50),
        alone("gzip", &[5, 99, 2], 200.0, |_| 5),
        alone("ls", &[6], 150.0, |_| 1),
    ]);
    assert_eq!(folder.each("profile .", "pid"), json!([4]));
    assert_eq!(folder.each("profile . --program larger", "pid"), json!([1]));
}

#[test]
fn a_program_that_called_exec_is_not_taken_for_dead() {
    let folder = Folder::of([alone("gzip", &[1], 400.0, |_| 5)]);
    for ending in ["timeline", "peak.heap"] {
        fs::rename(folder.0.child(format!("pid-1.{ending}")), folder.0.child(format!("pid-1-a.{ending}")))
            .unwrap();
    }
    folder.add(&Process { ending: "", ..alone("solver", &[1], 500.0, |_| 50) });
    assert_eq!(folder.each("profile .", "program"), json!(["solver"]));
    assert_eq!(folder.each("profile .", "state"), json!(["exited"]));
}

fn leaking_job(ranks: u32, started: f64) -> Folder {
    let course = |number| -> fn(u64) -> u64 {
        if number == 2 { |second| 100 + 8 * second + second / 2 } else { |second| 50 + second / 30 % 2 * 50 }
    };
    Folder::of((0..ranks).map(|number| Process {
        course: Some(course(number)),
        ending: "",
        ..rank(number, 10 + number, started)
    }))
}

#[test]
fn the_rank_that_ran_out_is_named_among_those_that_died_with_it() {
    let folder = leaking_job(4, 500.0);
    let phrases = [
        "Rank 2 died on node after 100 s. The last function to grow was solver+0x10.",
        "probably ran out of memory: its cgroup had 50.0 MiB left of 1000.0 MiB",
        "3 other ranks died too",
        "Rank 2 stands out: 950.0 MiB in use at its peak, against a median of 100.0 MiB",
    ];
    folder.said("profile .", 0, &phrases);
    assert_eq!(folder.each("profile .", "peak_seconds"), json!([30.0, 30.0, 99.0, 30.0]));
    folder.said("profile . --at exit", 1, &["never reached exit"]);
}

#[test]
fn the_chart_marks_one_rank_and_stays_small_for_many() {
    for (ranks, lines) in [(4, 4), (200, 1)] {
        let folder = leaking_job(ranks, 500.0);
        folder.add(&Process { program: "<b>&\x1b", ..rank(0, 10, 500.0) });
        folder.said("profile . --timeline chart.svg", 0, &[]);
        let chart = fs::read_to_string(folder.0.child("chart.svg")).unwrap();
        assert_eq!(chart.matches(" on node: at most").count(), 2 * lines);
        assert_eq!(chart.matches("stroke=\"#c62828\" stroke-width=\"2.5\"><title>rank 2 ").count(), 2);
        assert!(chart.len() < 64 << 10 && chart.contains("&lt;b&gt;&amp;\\u{1b}") && !chart.contains("<b>"));
        folder.said("profile . --timeline rank-0.pid-10.timeline", 1, &["the name of a profile"]);
    }
}

#[test]
fn top_shows_the_extremes_with_their_trend_and_what_holds_most_now() {
    let folder = leaking_job(40, 101.0);
    folder.profile("rank-2.pid-12.now.heap", "solver", [900 * MIB, MIB]);
    let text = folder.said("top . -n 3", 0, &["solver, 40 ranks: 40 running", "median", "Rank 2 stands out"]);
    let row = |rank| {
        text.lines()
            .map(|line| Vec::from_iter(line.split_whitespace()))
            .find(|row| row.first() == Some(&rank))
    };
    assert_eq!(row("2").unwrap(), ["2", "950M", "950M", "950M", "50M", "▁▂▃▄▅▆▇█", "+510M", "solver+0x10"]);
    assert_eq!((row("0").unwrap()[7], row("5")), ("solver+0x20", None));
    assert_eq!(folder.each("top .", "room").as_array().unwrap().len(), 40);
    Folder::of([]).said("top .", 1, &["has no job yet"]);
    folder.said("top missing --json", 1, &["\"ok\":false", "cannot read missing"]);
}

#[test]
fn a_rank_on_anothers_gpu_is_pointed_out() {
    let stray = "gpu 0 0 314572800 0\ngpu 1 5 2147483648 0\nexit 3\n";
    let folder = Folder::of([
        Process { ending: "gpu 0 5 2147483648 0\n", ..rank(0, 10, 200.0) },
        Process { ending: stray, ..rank(1, 11, 200.0) },
    ]);
    for command in ["profile .", "top ."] {
        folder.said(
            command,
            0,
            &["Rank 1 held 300.0 MiB on GPU 0, besides its own GPU 1.\n", "Rank 1 exited with status 3"],
        );
    }
}

#[test]
fn a_damaged_or_half_written_file_gets_a_note_and_the_rest_is_shown() {
    let folder = Folder::of([
        rank(0, 10, 200.0),
        Process { ending: "at 101000 99999999999", ..rank(1, 11, 200.0) },
        Process { ending: "\0\0\0\nat 1 2\nlater 1\nexit 0\n", ..rank(2, 12, 200.0) },
        rank(3, 13, 200.0),
    ]);
    fs::write(folder.0.child("rank-0.pid-10.peak.heap"), "heap profile: 2: 5 [2: 5] @ heap_v2/1\n1: 4")
        .unwrap();
    fs::write(folder.0.child("rank-3.pid-13.timeline"), "rdma-heap timeline 1\nproc").unwrap();
    let notes = [
        "solver, 3 ranks",
        "rank-0.pid-10.peak.heap:2: the file is cut short",
        "rank-1.pid-11.timeline: the last line is half written",
        "rank-2.pid-12.timeline:111: the line is damaged",
        "rank-3.pid-13.timeline: the file is cut short",
    ];
    folder.said("profile . --timeline chart.svg", 0, &notes);
    assert_eq!(folder.each("top .", "peak"), json!([100 * MIB, 100 * MIB, 100 * MIB]));
}
