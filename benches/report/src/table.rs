//! Figures as Markdown. A figure in bold is our time over the best peer's, and the chart shows each.

use crate::run::{Race, Runs};

pub const MIB: f64 = (1 << 20) as f64;

pub fn table(columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: String = rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|---{}|\n{rows}", columns.join(" | "), "|--:".repeat(columns.len() - 1))
}

/// Three digits, or the whole number if it has more. A dash stands for a run that failed.
pub fn figure(value: f64) -> String {
    match value {
        _ if !value.is_finite() => "–".into(),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        0.001..0.1 => format!("{value:.3}"),
        _ => format!("{value:.2}"),
    }
}

pub fn bold(ratio: f64) -> String {
    format!("**{}**", figure(ratio))
}

/// A figure that comes from `runs`, with their spread.
pub fn with_spread(value: f64, runs: &Runs) -> String {
    figure(value) + &runs.spread().map(|spread| format!(" ±{:.0}%", 100.0 * spread)).unwrap_or_default()
}

/// The median in `unit`s of nanoseconds, its spread, and a mark if it was mostly on huge pages.
pub fn cell(runs: &Runs, unit: f64) -> String {
    let median = runs.median();
    with_spread(runs.time() / unit, runs) + if median.huge * 2.0 >= median.peak { " ᴴ" } else { "" }
}

/// A row for each race, whose title comes with the nanoseconds in its unit.
pub fn races(races: &[(&str, f64, Race)]) -> String {
    let Some((.., first)) = races.first() else { return String::new() };
    let names = first.ours.iter().chain(&first.peers).map(|runs| runs.name);
    let columns =
        Vec::from_iter([""].into_iter().chain(names).chain(["ours / best", "peak MiB, ours / best's"]));
    let row = |(title, unit, race): &(&str, f64, Race)| {
        let peak = |runs: &Runs| format!("{:.0}", runs.median().peak / MIB).replace("NaN", "–");
        let mut cells = vec![title.to_string()];
        cells.extend(race.ours.iter().chain(&race.peers).map(|runs| cell(runs, *unit)));
        cells.push(bold(race.ratio(0)));
        cells.push(format!("{} / {}", peak(&race.ours[0]), race.best().map(peak).unwrap_or_default()));
        cells
    };
    let mean = geometric_mean(races.iter().map(|(.., race)| race.ratio(0)));
    format!(
        "{}\nThe geometric mean of the ratios is {}.\n",
        table(&columns, races.iter().map(row)),
        figure(mean)
    )
}

pub fn geometric_mean(ratios: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = ratios.len() as f64;
    ratios.product::<f64>().powf(1.0 / count)
}
