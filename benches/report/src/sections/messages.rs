//! Messages on one thread and on many.

use super::{Outcome, text};
use crate::run::{Contender, Pace, Race, Runner, cores, global_allocators};
use crate::table::{bold, figure, table, with_spread};

/// A title, the words of the load, and the fewest threads that can run it.
const LOADS: [(&str, &str, usize); 4] = [
    ("32 KiB to 1 MiB, kept", "kept medium", 1),
    ("1 to 8 MiB, kept", "kept large", 1),
    ("32 KiB to 1 MiB, passed on", "passed medium", 2),
    ("1 to 8 MiB, passed on", "passed large", 2),
];

const PLACES: [&str; 3] = ["default", "preallocated", "arena"];

/// The start of a command for each of `PLACES`.
fn places(program: &str, threads: usize) -> [String; 3] {
    let size = 64 + 96 * threads;
    [
        format!("{program} heap"),
        format!("RDMA_HEAP_INITIAL={size}M RDMA_HEAP_LIMIT={size}M {program} heap"),
        format!("{program} arena"),
    ]
}

fn peers(runner: &Runner) -> Result<Vec<Contender>, String> {
    let mut peers = global_allocators("rust").split_off(1);
    for name in ["mimalloc-2", "tcmalloc"] {
        peers.extend(runner.preload(name)?.into_iter().map(|(name, start)| (name, start + " rust/glibc")));
    }
    Ok(peers)
}

pub fn rates(runner: &Runner) -> Outcome {
    let (peers, most) = (peers(runner)?, cores().max(2));
    let counts =
        Vec::from_iter((0..).map(|power| 1 << power).take_while(|&count| count < most).chain([most]));
    let mut rows = Vec::new();
    for (title, load, fewest) in LOADS.into_iter().filter(|(_, load, _)| runner.wants(load)) {
        let race = |&threads: &usize| {
            let names = ["rdma-heap", "rdma-heap, preallocated", "rdma-heap, arena"];
            let mut contenders = Vec::from_iter(names.into_iter().zip(places("rust/registered", threads)));
            // The peers run only at the two ends, which halves the time.
            if threads == fewest || threads == most {
                contenders.extend_from_slice(&peers);
            }
            (threads, runner.race(&contenders, &format!("messages {load} {threads}"), Pace::Alone))
        };
        let races = Vec::from_iter(counts.iter().filter(|&&threads| threads >= fewest).map(race));
        rows.extend(rows_of(title, &races, counts.len() - races.len()));
    }
    let counts = Vec::from_iter(counts.iter().map(usize::to_string));
    let mut columns = Vec::from_iter([""].into_iter().chain(counts.iter().map(String::as_str)));
    columns.extend(["a further core adds", "our time / best, on the fewest", "on the most"]);
    text(table(&columns, rows))
}

/// The rows of one load, which has no race for the first `blanks` counts of threads.
fn rows_of(title: &str, races: &[(usize, Race)], blanks: usize) -> Vec<Vec<String>> {
    let ((fewest, first), (most, last)) = (&races[0], &races[races.len() - 1]);
    let gain = |time_on_fewest: f64, time_on_most: f64| {
        figure((time_on_fewest / time_on_most - 1.0) * *fewest as f64 / (most - fewest) as f64)
    };
    let row = |name: &str, cells: Vec<String>, end: [String; 3]| {
        [vec![format!("{title}: {name}")], vec![String::new(); blanks], cells, end.into()].concat()
    };
    let ours = PLACES.iter().enumerate().map(|(at, place)| {
        let cells = races.iter().map(|(_, race)| with_spread(1e3 / race.ours[at].time(), &race.ours[at]));
        let gain = gain(first.ours[at].time(), last.ours[at].time());
        row(place, cells.collect(), [gain, bold(first.ratio(at)), bold(last.ratio(at))])
    });
    let best = |race: &Race| race.best().map(|best| format!("{} ({})", figure(1e3 / best.time()), best.name));
    let cells = races.iter().map(|(_, race)| best(race).unwrap_or_default());
    // One peer's gain, and not that from one peer's figure to another's.
    let its_gain = last.best().and_then(|best| {
        Some(gain(first.peers.iter().find(|peer| peer.name == best.name)?.time(), best.time()))
    });
    let peer =
        row("best peer", cells.collect(), [its_gain.unwrap_or_default(), String::new(), String::new()]);
    ours.chain([peer]).collect()
}

pub fn locks(runner: &Runner) -> Outcome {
    const THREADS: usize = 64;
    let small =
        [("8 bytes to 2 KiB, kept", "kept small", 1), ("8 bytes to 2 KiB, passed on", "passed small", 2)];
    let rows =
        small.into_iter().chain(LOADS).filter(|(_, load, _)| runner.wants(load)).map(|(title, load, _)| {
            // Half the threads' room is enough, since so many are never all at their peaks.
            let cells = places("rust/locks", THREADS / 2).map(|start| {
                let output = runner.noting(runner.output_within(60, &format!("{start} {load} {THREADS}")));
                let counts = output.iter().flat_map(|it| it.stdout.split_whitespace());
                Vec::from_iter(counts.map(|count| figure(count.parse().unwrap()))).join(" / ")
            });
            [&[title.into()], &cells[..]].concat()
        });
    text(table(&[&[""], &PLACES[..]].concat(), rows))
}
