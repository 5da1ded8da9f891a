//! `rdma-heap profile` on files that are made here, whose programs do not exist. Real programs, their symbols
//! and `pprof` are in `scripts/checks/profile`.

use std::fs::{self, File};
use std::process::{Command, Output};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use temp_dir::TempDir;

/// As the first release with profiles wrote it, but for its paths. Every release must open it: never change it.
const SAMPLE: &str = include_str!("samples/first-format.heap");

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.child(name), text).unwrap();
    }

    /// An unsampled profile, with a function for each number of bytes. The pid sets where everything is mapped.
    fn process(&self, name: &str, program: &str, second: u64, held: &[u64]) {
        let pid: u64 = name.split_once("pid-").unwrap().1.split('.').next().unwrap().parse().unwrap();
        let (base, count, total) = (pid << 20, held.len(), held.iter().sum::<u64>());
        let mut text = format!("heap profile: {count}: {total} [{count}: {total}] @ heap_v2/1\n");
        for (index, bytes) in (1..).zip(held) {
            text += &format!("1: {bytes} [1: {bytes}] @ {:#x}\n", base + index * 16 + 1);
        }
        let (end, top) = (base + 4096, base + 8192);
        text += &format!("\nMAPPED_LIBRARIES:\n{base:x}-{end:x} r-xp 00000000 00:01 7 /gone/{program}\n");
        text += &format!("{end:x}-{top:x} rw-p 00000000 00:00 0 [stack]\n");
        self.write(name, text);
        self.date(name, second);
    }

    fn date(&self, name: &str, second: u64) {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30 | second);
        File::open(self.0.child(name)).unwrap().set_modified(time).unwrap();
    }

    /// The exit status, and all that was printed.
    fn said(&self, arguments: &[&str]) -> (i32, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-heap"));
        // With colour on, nothing strips the escapes from the output.
        command
            .arg("profile")
            .args(arguments)
            .current_dir(self.0.path())
            .env_clear()
            .env("CLICOLOR_FORCE", "1");
        let Output { status, stdout, stderr } = command.output().unwrap();
        (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
    }

    #[track_caller]
    fn assert_says(&self, arguments: &[&str], status: i32, phrase: &str) {
        let (code, text) = self.said(arguments);
        assert!(
            code == status && text.contains(phrase),
            "wanted {status} and {phrase:?}, got {code} and:\n{text}"
        );
    }

    #[track_caller]
    fn json(&self, arguments: &[&str]) -> Value {
        let (status, text) = self.said(&[arguments, &["--json"]].concat());
        assert_eq!(status, 0, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    fn pids(&self, arguments: &[&str]) -> Value {
        each(&self.json(arguments)["processes"], "pid")
    }
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn the_first_format_opens_with_the_figures_of_pprof_however_it_was_saved() {
    let folder = Folder::new();
    for text in [SAMPLE.into(), SAMPLE.replace('\n', " \r\n"), format!("\u{feff}{}", SAMPLE.trim_end())] {
        folder.write("saved.heap", text);
        let report = folder.json(&["saved.heap"]);
        assert_eq!(each(&report["functions"], "bytes"), json!([419840133, 311218076, 216476376, 104857600]));
        assert_eq!(report["functions"][0]["function"], "split+0x128c");
        assert_eq!(report["processes"][0]["program"], "split");
    }
    folder.assert_says(&["saved.heap"], 0, "/opt/example/split gives no names, since it has gone");
    // 800 small blocks were sampled, and one over the root of that is 3.5%.
    folder.assert_says(&["saved.heap"], 0, "400.4 MiB    ±4%   39.9%");
}

#[test]
fn a_file_that_is_cut_short_is_refused_at_its_last_line() {
    let folder = Folder::new();
    let whole = SAMPLE.find("[stack]").unwrap() + "[stack]".len();
    for length in (SAMPLE.find('\n').unwrap()..whole).step_by(61).chain([whole - 1]) {
        folder.write("cut.heap", &SAMPLE[..length]);
        let line = SAMPLE[..length].trim_end().lines().count();
        folder.assert_says(&["cut.heap"], 1, &format!("cut.heap:{line}: the file is cut short"));
    }
}

#[test]
fn damage_is_told_by_file_line_and_cause() {
    let folder = Folder::new();
    let utf16: Vec<_> = format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let changed = |from: &str, to: &str| SAMPLE.replacen(from, to, 1).into_bytes();
    for (text, error) in [
        (Vec::new(), "1: the file is empty"),
        (utf16, "1: the file was saved as UTF-16"),
        (SAMPLE.replace('\n', "\r").into(), "1: the lines end in carriage returns"),
        (b"\x1f\x8b\x08".into(), "1: the file is compressed"),
        (b"\x1b[2J".into(), r#"1: this is not a sampled heap profile: it begins "\u{1b}[2J""#),
        (changed("\n800: 819200", "\n800: 819201"), "1: the file is damaged"),
        (changed("\n800:", "\n-800:"), "3: \"-800:"),
        (changed("\n800:", "\n0:"), "3: the stack is damaged"),
        (changed(": 819200", ": 9223372036854775807"), "3: the stack is damaged"),
        (changed(" 0x55daff65d28d", &" 0x10".repeat(2000)), "3: the stack has more than 1024 frames"),
        (changed("LIBRARIES:\n", "LIBRARIES:\nwhat\n"), "9: \"what\" is not a line of a memory map"),
        (
            changed("LIBRARIES:\n", &format!("LIBRARIES:\n1-2 r-xp 0 0:0 0 /{}\n", "n".repeat(2000))),
            "9: \"1-2 r-xp",
        ),
        (
            changed("LIBRARIES:\n", &format!("LIBRARIES:\n1-2 r-xp 0 0:0 0 {}\n", "/n".repeat(9000))),
            "9: \"1-2 r-xp",
        ),
    ] {
        folder.write("pid-1.peak.heap", text);
        folder.assert_says(&["."], 1, &format!("./pid-1.peak.heap:{error}"));
    }
    folder.assert_says(&[".", "--json"], 1, "\"ok\":false");
}

#[test]
fn oversized_and_endless_input_is_refused() {
    let folder = Folder::new();
    File::create(folder.0.child("huge.heap")).unwrap().set_len(1 << 36).unwrap();
    folder.assert_says(&["huge.heap"], 1, "a profile is at most 1 GiB");
    folder.assert_says(&["/dev/zero"], 1, "this is not a sampled heap profile");
}

#[test]
fn ranks_are_added_up_by_function_though_their_addresses_differ() {
    let folder = Folder::new();
    folder.process("rank-0.pid-5.peak.heap", "solver", 0, &[100]);
    folder.process("rank-1.pid-6.peak.heap", "solver", 0, &[200]);
    folder.process("rank-2.pid-7.peak.heap", "solver", 0, &[300, 30]);
    folder.process("rank-3.pid-8.peak.heap", "solver", 0, &[200, 570]);
    let report = folder.json(&["."]);
    for (field, values) in
        [("min", [0, 100]), ("mean", [150, 200]), ("max", [570, 300]), ("max_rank", [3, 2])]
    {
        assert_eq!(each(&report["functions"], field), json!(values), "{field}");
    }
    assert_eq!((&report["total"]["bytes"], &report["total"]["max"]), (&json!(1400), &json!(770)));
    folder.assert_says(&["."], 0, "solver+0x20 in solver held the most: 570 B, on rank 3.");
    folder.assert_says(&[".", "--top=1"], 0, "(1 more; see --top)");
    assert_eq!(folder.pids(&[".", "--rank=2"]), json!([7]));
    folder.assert_says(&[".", "--rank=4"], 1, "no profile of rank 4");
    fs::remove_file(folder.0.child("rank-1.pid-6.peak.heap")).unwrap();
    folder.assert_says(&["."], 0, "such as rank 1");
}

#[test]
fn wrappers_launchers_and_unfinished_files_are_left_out_at_both_moments() {
    let folder = Folder::new();
    for (moment, held) in [("peak", 900), ("exit", 1)] {
        folder.process(&format!("rank-0.pid-2.{moment}.heap"), "solver", 1, &[held]);
        folder.process(&format!("rank-0.pid-1.{moment}.heap"), "bash", 2, &[50]);
        folder.process(&format!("pid-9.{moment}.heap"), "mpiexec", 3, &[70]);
    }
    folder.write("rank-1.pid-3.peak.heap.3-0.part", "heap prof");
    assert_eq!(folder.json(&["."])["total"]["bytes"], 900);
    assert_eq!(folder.json(&[".", "--at=exit"])["total"]["bytes"], 1);
    assert_eq!(folder.json(&["rank-0.pid-2.exit.heap"])["at"], "exit");
    assert_eq!(folder.pids(&[".", "--program=mpiexec"]), json!([9]));
    let named = ["rank-0.pid-1.exit.heap", "rank-0.pid-1.peak.heap", "rank-0.pid-2.peak.heap"];
    assert_eq!(folder.pids(&[&named[..], &["rank-1.pid-3.peak.heap.3-0.part"]].concat()), json!([1, 2]));
    folder.assert_says(&["."], 0, "2 smaller profiles, of bash, mpiexec");
    folder.assert_says(&["."], 0, "1 unfinished file");
    folder.assert_says(&[".", "--program=other"], 1, "only of bash, mpiexec, solver");
}

#[test]
fn an_earlier_run_is_left_out_even_if_it_was_larger_and_had_more_ranks() {
    let folder = Folder::new();
    for rank in 0..4 {
        folder.process(&format!("rank-{rank}.pid-9{rank}.peak.heap"), "solver", rank, &[900]);
    }
    for rank in 0..2 {
        folder.process(&format!("rank-{rank}.pid-1{rank}.peak.heap"), "solver", 60 + rank, &[5]);
    }
    assert_eq!(folder.pids(&["."]), json!([10, 11]));
    folder.assert_says(&["."], 0, "4 older profiles");
}

#[test]
fn a_forked_child_is_no_sign_of_an_earlier_run() {
    let folder = Folder::new();
    folder.process("rank-0.pid-1.peak.heap", "solver", 60, &[5]);
    folder.process("rank-1.pid-2.peak.heap", "solver", 50, &[5]);
    fs::copy(folder.0.child("rank-0.pid-1.peak.heap"), folder.0.child("rank-0.pid-3.peak.heap")).unwrap();
    folder.date("rank-0.pid-3.peak.heap", 55);
    assert_eq!(folder.pids(&["."]), json!([1, 2]));
}

#[test]
fn a_folder_with_nothing_to_show_says_what_to_do() {
    let folder = Folder::new();
    folder.assert_says(&["."], 1, "run --malloc --profile");
    folder.assert_says(&["missing"], 1, "cannot read missing");
    folder.write("step-7.heap", SAMPLE);
    folder.assert_says(&["."], 1, "such as ./step-7.heap, give its name");
    folder.assert_says(&["step-7.heap", "--svg", "step-7.heap"], 1, "the name of a profile");
    folder.assert_says(&["step-7.heap", "--svg", "/dev/full"], 1, "No space left");
    folder.process("pid-1.peak.heap", "solver", 0, &[]);
    folder.assert_says(&["."], 0, "No sampled block was live");
    folder.assert_says(&[".", "--at=exit"], 1, "no profile at exit");
}

#[test]
fn names_stay_text_in_the_table_the_json_and_the_graph() {
    let folder = Folder::new();
    folder.process("pid-1.peak.heap", "# <script>&a;b\x1b[2J\u{9b}\u{202e} 7", 0, &[100]);
    let shown = r"# <script>&a;b\u{1b}[2J\u{9b}\u{202e} 7";
    assert_eq!(folder.json(&["."])["functions"][0]["library"], shown);
    let (_, table) = folder.said(&[".", "--svg=graph.svg"]);
    let graph = fs::read_to_string(folder.0.child("graph.svg")).unwrap();
    for text in [&table, &graph] {
        assert!(!text.contains("\x1b[2J") && !text.contains(['\u{9b}', '\u{202e}']), "{text}");
    }
    assert!(table.contains(shown) && !graph.contains("<script>&"));
    let frames: Vec<_> = graph.split("<title>").skip(1).map(|rest| rest.split('<').next().unwrap()).collect();
    assert_eq!(frames.len(), 2, "{frames:?}");
    assert!(frames.iter().any(|it| it.contains("&lt;script&gt;&amp;a") && it.contains(" 7+0x10 (100 bytes")));
}

#[test]
fn a_library_that_is_no_longer_one_gives_no_names() {
    let folder = Folder::new();
    let library = folder.0.child("solver");
    folder.write("solver", "text");
    for (path, why) in [
        (library.to_str().unwrap(), "it is not a program or a library"),
        (folder.0.path().to_str().unwrap(), "it is not a file"),
        ("/gone/solver (deleted)", "replaced while the program ran"),
    ] {
        folder.write("a.heap", SAMPLE.replace("/opt/example/split", path));
        folder.assert_says(&["a.heap"], 0, why);
    }
}
