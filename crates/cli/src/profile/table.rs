//! The summary as text: the answer in one line, the table, and how the top function was reached.

use std::time::SystemTime;

use rdma_heap::Size;
use rdma_heap_cli::BOLD;

use super::job::{Facts, Job};
use super::summary::{Caller, Function, Spread, Summary};
use super::timeline::{Figure, unix_seconds};
use super::words::{aligned, counted, duration, short, size};

const MOST_CALLERS: usize = 16;
const USUAL_RANKS: usize = 16;

pub(super) fn text(summary: &Summary, job: &Job, top: usize) -> String {
    let mut lines = vec![format!("{BOLD}{}{BOLD:#}", summary.title())];
    let shown = &summary.functions[..top.min(summary.functions.len())];
    if let Some(first) = shown.first() {
        lines
            .extend([vec![headline(summary, first)], summary.findings.clone(), vec![String::new()]].concat());
        lines.extend(table(summary, shown));
        lines.push(format!("\n{BOLD}The largest stack of {}{BOLD:#}", short(&first.function)));
        lines.extend(callers(&first.stack));
    } else {
        lines.push("No sampled block was live.".into());
        lines.extend(summary.findings.iter().cloned());
    }
    if !job.members.is_empty() {
        lines.extend(ranks(job, &summary.ranks, top.max(USUAL_RANKS)));
    }
    lines.push(String::new());
    if shown.iter().any(|function| function.in_unnamed_callee) {
        lines.push(
            "* Held by unnamed code that this function called. The library's debug symbols would name it."
                .into(),
        );
    }
    if shown.iter().any(|function| !function.in_unnamed_callee && !function.stack[0].is_named) {
        lines.push("FILE+0xADDRESS is code with no name. The file's debug symbols would name it.".into());
    }
    lines.push(sampling(summary));
    lines.extend(summary.notes.iter().cloned());
    lines.join("\n")
}

fn headline(summary: &Summary, first: &Function) -> String {
    let (name, bytes) = (short(&first.function), size(first.spread.max));
    let place = match summary.processes.len() {
        1 => format!(" of {}", size(summary.total.bytes)),
        _ if summary.is_job => format!(", on rank {}", holder(summary, &first.spread)),
        _ => format!(", in {}", holder(summary, &first.spread)),
    };
    let callees = if summary.cumulative { ", with its callees" } else { "" };
    format!("{name} in {} held the most{callees}: {bytes}{place}.", first.library)
}

/// When each rank peaked, and how it ended.
fn ranks(job: &Job, facts: &[Facts], count: usize) -> Vec<String> {
    let shown = job.extremes(count, |member| member.timeline.most(Figure::InUse));
    let has_gpus = facts.iter().any(|facts| facts.peak_gpu > 0);
    let first = if facts.iter().all(|facts| facts.rank.is_some()) { "rank" } else { "pid" };
    let mut rows = vec![Vec::from(
        [first, "peak", "at", "resident", "pinned", "on GPUs", "host", "end"].map(String::from),
    )];
    for facts in shown.iter().map(|&index| &facts[index]) {
        let who = facts.rank.filter(|_| first == "rank").unwrap_or(facts.pid);
        let [resident, pinned, gpu] = [facts.peak_resident, facts.peak_pinned, facts.peak_gpu].map(size);
        let (at, end) =
            (duration(facts.peak_seconds), format!("{} after {}", facts.fate(), duration(facts.seconds)));
        rows.push(vec![
            who.to_string(),
            size(facts.peak),
            at,
            resident,
            pinned,
            gpu,
            facts.host.clone(),
            end,
        ]);
    }
    if !has_gpus {
        rows.iter_mut().for_each(|row| drop(row.remove(5)));
    }
    let mut lines = aligned(&rows, rows[0].len() - 2);
    if shown.len() < facts.len() {
        lines.push(format!("  ({} more, between these; see --top)", facts.len() - shown.len()));
    }
    let since = duration(unix_seconds(SystemTime::now()) - job.started());
    [vec![format!("\n{BOLD}The run, which started {since} ago{BOLD:#}")], lines].concat()
}

/// Names the process that held the maximum.
fn holder(summary: &Summary, spread: &Spread) -> String {
    let process = &summary.processes[spread.max_process];
    match (process.rank, process.pid) {
        (Some(rank), _) if summary.is_job => rank.to_string(),
        (Some(rank), Some(pid)) => format!("rank {rank} pid {pid}"),
        (_, Some(pid)) => format!("pid {pid}"),
        _ => process.file.clone(),
    }
}

fn table(summary: &Summary, shown: &[Function]) -> Vec<String> {
    let is_one = summary.processes.len() == 1;
    let percent = |share: f64| format!("{:.1}%", share * 100.0);
    let row = |spread: &Spread, share: f64, library: &str, name: String| {
        let error = format!("±{:.0}%", spread.max_error as f64 * 100.0 / spread.max as f64);
        let mut cells = match is_one {
            true => vec![size(spread.bytes), error],
            false => {
                vec![size(spread.min), size(spread.mean), size(spread.max), error, holder(summary, spread)]
            }
        };
        cells.extend([percent(share), library.into(), name]);
        cells
    };
    let headings: &[&str] = match is_one {
        true => &["held", "error"],
        false => &["min", "mean", "max", "error", if summary.is_job { "on rank" } else { "in" }],
    };
    let mut rows = vec![Vec::from_iter(
        [headings, &["share", "library", "function"]].concat().into_iter().map(String::from),
    )];
    for function in shown {
        let name = short(&function.function) + if function.in_unnamed_callee { " *" } else { "" };
        rows.push(row(&function.spread, function.share, &function.library, name));
    }
    let rest = &summary.functions[shown.len()..];
    if !rest.is_empty() {
        let mean = rest.iter().fold(0, |sum: u64, function| sum.saturating_add(function.spread.mean));
        let mut cells = vec![String::new(); headings.len()];
        cells[usize::from(!is_one)] = size(mean);
        cells.push(percent(rest.iter().map(|function| function.share).sum()));
        if summary.cumulative {
            // The rows overlap, so they have no sum.
            cells.fill(String::new());
        }
        cells.extend([String::new(), format!("({} more; see --top)", rest.len())]);
        rows.push(cells);
    }
    rows.push(row(&summary.total, 1.0, "", "(total)".into()));
    let mut lines = aligned(&rows, headings.len() + 1);
    lines[0] = format!("{BOLD}{}{BOLD:#}", lines[0]);
    lines
}

/// The lines for a stack. Frames with no name are put together, as far as they are in one library.
fn callers(stack: &[Caller]) -> Vec<String> {
    let runs =
        stack.chunk_by(|inner, outer| !inner.is_named && !outer.is_named && inner.library == outer.library);
    let mut rows = Vec::new();
    for run in runs {
        let name = match run {
            [Caller { function, source: Some(source), .. }] => {
                format!("{} ({})", short(function), source.rsplit('/').next().unwrap_or(source))
            }
            [one] => short(&one.function),
            _ => format!("{} and {} more with no name", run[0].function, run.len() - 1),
        };
        rows.push(vec![run[0].library.clone(), name]);
        // What called `main` is the same in every program.
        if run[0].function == "main" {
            break;
        }
    }
    if rows.len() > MOST_CALLERS {
        let hidden = rows.split_off(MOST_CALLERS - 1).len();
        rows.push(vec![String::new(), format!("({hidden} more; see --svg)")]);
    }
    aligned(&rows, 0)
}

fn sampling(summary: &Summary) -> String {
    let rate = summary.processes.iter().map(|process| process.rate).max().unwrap_or_default();
    let samples = summary.total.samples;
    if rate <= 1 {
        return "Every block was counted.".into();
    }
    format!(
        "Estimated from {}, one in about every {}. A smaller RDMA_HEAP_PROFILE_RATE narrows the error.",
        counted(samples as usize, "sample"),
        Size(rate as usize)
    )
}
