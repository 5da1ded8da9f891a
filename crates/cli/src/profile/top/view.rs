//! The lines that `top` shows. The usual columns fit a terminal of 80.

use std::time::SystemTime;

use rdma_heap_cli::{BAD, BOLD};

use super::super::job::Job;
use super::super::timeline::{Figure, State, unix_seconds};
use super::super::words::{aligned, cut_to, duration, short};
use super::Row;

/// The title, the headings, the row of medians, and two empty lines.
pub(super) const FIXED_LINES: usize = 5;
const NARROWEST_NAME: usize = 12;
/// Before this age, a rate would only be that of the program's start.
const SETTLING_SECONDS: f64 = 10.0;

/// Such as "412M" or "1.5G", as the variables take a size.
fn size(bytes: u64) -> String {
    let units = [(40, 'T'), (30, 'G'), (20, 'M'), (10, 'K')];
    let scaled = units.map(|(bits, unit)| (bytes as f64 / (1u64 << bits) as f64, unit));
    match scaled.into_iter().find(|(number, _)| *number >= 0.98) {
        Some((number, unit)) => format!("{number:.*}{unit}", usize::from(number < 9.95)),
        None => bytes.to_string(),
    }
}

/// Bars from the lowest value up. A change of under a tenth does not fill them, so that noise looks level.
fn bars(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let (least, most) =
        values.iter().fold((f64::MAX, 1.0), |(least, most), &it| (it.min(least), it.max(most)));
    let range = (most - least).max(most / 10.0);
    values.iter().map(|value| BARS[((value - least) / range * 7.0).round() as usize]).collect()
}

fn trend(row: &Row) -> String {
    let a_minute = row.bytes_per_second * 60.0;
    let change = match a_minute.abs() as u64 {
        _ if row.facts.state != State::Running => row.facts.fate(),
        _ if row.facts.seconds < SETTLING_SECONDS => "new".into(),
        bytes if bytes <= row.facts.resident.max(row.facts.in_use) / 100 => "level".into(),
        bytes => format!("{}{}", if a_minute < 0.0 { '-' } else { '+' }, size(bytes)),
    };
    format!("{} {change:>6}", bars(&row.trend))
}

fn title(job: &Job) -> String {
    let states = [
        (State::Running, "running"),
        (State::Exited, "exited"),
        (State::Died, "died"),
        (State::Unknown, "with no word"),
    ];
    let counts = states.iter().filter(|(state, _)| job.count(*state) > 0).map(|(state, word)| {
        match job.members.len() {
            1 => word.to_string(),
            _ => format!("{} {word}", job.count(*state)),
        }
    });
    let since = unix_seconds(SystemTime::now()) - job.started();
    format!(
        "{BOLD}{}{BOLD:#}: {}. Started {} ago.",
        job.title(),
        Vec::from_iter(counts).join(", "),
        duration(since)
    )
}

pub(super) fn table(job: &Job, rows: &[Row], width: usize) -> Vec<String> {
    let any = |figure| job.members.iter().any(|member| member.timeline.most(figure) > 0);
    let median = |figure: Figure| {
        let mut all =
            Vec::from_iter(job.members.iter().map(|member| member.timeline.last().bytes[figure as usize]));
        size(*all.select_nth_unstable(job.members.len() / 2).1)
    };
    // Each column has its heading, a cell for each row, and one for the medians.
    let column = |heading: &str, cell: &dyn Fn(&Row) -> String, last: String| {
        Vec::from_iter([heading.into()].into_iter().chain(rows.iter().map(cell)).chain([last]))
    };
    let first = if rows[0].facts.rank.is_some() { "rank" } else { "pid" };
    let is_all = rows.len() == job.members.len();
    let mut columns = vec![
        column(
            first,
            &|row| row.facts.rank.unwrap_or(row.facts.pid).to_string(),
            if is_all { "" } else { "median" }.into(),
        ),
        column("in use", &|row| size(row.facts.in_use), median(Figure::InUse)),
        column("peak", &|row| size(row.facts.peak), String::new()),
        column("resident", &|row| size(row.facts.resident), median(Figure::Resident)),
    ];
    if any(Figure::Pinned) {
        columns.push(column("pinned", &|row| size(row.facts.pinned), median(Figure::Pinned)));
    }
    columns.push(column("room", &|row| row.facts.room.map_or("-".into(), size), String::new()));
    if any(Figure::Gpu) {
        columns.push(column("gpu", &|row| size(row.facts.gpu), median(Figure::Gpu)));
        columns.push(column("peak", &|row| size(row.facts.peak_gpu), String::new()));
    }
    let numbers = columns.len();
    columns.push(column("trend     a min", &trend, String::new()));
    let used = |columns: &[Vec<String>]| -> usize {
        columns.iter().map(|cells| 2 + cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0)).sum()
    };
    if job.members.iter().any(|member| member.timeline.host != job.members[0].timeline.host) {
        columns.push(column(
            "host",
            &|row| row.facts.host.split('.').next().unwrap_or_default().into(),
            String::new(),
        ));
        // The function matters more.
        columns.truncate(columns.len() - usize::from(used(&columns) + NARROWEST_NAME > width));
    }
    let left = width.saturating_sub(used(&columns)).max(NARROWEST_NAME);
    let function = |row: &Row| cut_to(&short(row.function.as_deref().unwrap_or("-")), left);
    columns.push(column("holds most", &function, format!("of all {}", job.members.len())));

    let count = 1 + rows.len() + usize::from(!is_all);
    let cells =
        Vec::from_iter((0..count).map(|at| Vec::from_iter(columns.iter().map(|cells| cells[at].clone()))));
    let mut lines = Vec::from_iter(
        aligned(&cells, numbers).into_iter().map(|line| String::from_iter(line.chars().skip(2).take(width))),
    );
    lines[0] = format!("{BOLD}{}{BOLD:#}", lines[0]);
    for (line, row) in lines[1..].iter_mut().zip(rows) {
        if row.facts.state == State::Died || job.outlier.is_some_and(|outlier| outlier.index == row.index) {
            *line = format!("{BAD}{line}{BAD:#}");
        }
    }
    [vec![title(job), String::new()], lines].concat()
}

/// What goes below the table.
pub(super) fn remarks(job: &Job, notes: &[String], width: usize) -> Vec<String> {
    let sentences = [job.findings(None), notes.to_vec()].concat();
    let lines = sentences.iter().flat_map(|sentence| textwrap::wrap(sentence, width.clamp(20, 1000)));
    sentences.first().map(|_| String::new()).into_iter().chain(lines.map(String::from)).collect()
}
