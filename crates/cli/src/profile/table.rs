//! The summary as text: the answer in one line, the table, and how the top function was reached.

use rdma_heap::Size;
use rdma_heap_cli::BOLD;

use super::choose::counted;
use super::summary::{Caller, Function, Spread, Summary};

/// Templates make names that fill many lines. The JSON has them whole.
const LONGEST_NAME: usize = 100;
const MOST_CALLERS: usize = 16;

pub(super) fn text(summary: &Summary, top: usize) -> String {
    let mut lines = vec![format!("{BOLD}{}{BOLD:#}", summary.title())];
    let shown = &summary.functions[..top.min(summary.functions.len())];
    if let Some(first) = shown.first() {
        lines.extend([headline(summary, first), String::new()]);
        lines.extend(table(summary, shown));
        lines.push(format!("\n{BOLD}The largest stack of {}{BOLD:#}", short(&first.function)));
        lines.extend(callers(&first.stack));
    } else {
        lines.push("No sampled block was live.".into());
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
    format!("{name} in {} held the most: {bytes}{place}.", first.library)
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
        let share = rest.iter().map(|function| function.share).sum();
        cells.extend([percent(share), String::new(), format!("({} more; see --top)", rest.len())]);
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

/// Lines the rows up in columns. The first `numbers` columns are set to the right.
fn aligned(rows: &[Vec<String>], numbers: usize) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(|column| width(column).min(LONGEST_NAME)).collect();
    let cell = |(column, (text, &width)): (usize, (&String, &usize))| match column < numbers {
        true => format!("  {text:>width$}"),
        false => format!("  {text:width$}"),
    };
    let line = |row: &Vec<String>| row.iter().zip(&widths).enumerate().map(cell).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}

/// Cuts the middle out of a long name. Both ends stay, since a method's own name comes last.
fn short(name: &str) -> String {
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= LONGEST_NAME {
        return name.into();
    }
    let half = LONGEST_NAME / 2 - 2;
    let (start, end) = (&characters[..half], &characters[characters.len() - half..]);
    format!("{}...{}", String::from_iter(start), String::from_iter(end))
}

/// A size with one decimal, so that a column lines up and an estimate does not look exact.
pub(super) fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(bits, _)| bytes >> bits != 0) {
        Some((bits, unit)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << bits) as f64),
        None if bytes == 0 => "0".into(),
        None => format!("{bytes} B"),
    }
}
