//! Results on disk. A saved run has the form of the generated half of performance.md, so that the page can take some
//! sections from one machine and keep the rest from another.

use std::fs;
use std::path::Path;

use crate::{chart, sections};

const BEGIN: &str = "<!-- scripts/bench writes from here -->";
const END: &str = "<!-- to here -->";
const PART: &str = "<!-- section ";
const MACHINE: &str = "From here on, the figures are from ";
const CHART: &str = "<svg ";

/// One section's results.
pub struct Part {
    pub name: String,
    pub machine: String,
    /// Markdown, from the heading on.
    pub text: String,
    /// The chart of pinned memory, as SVG, from the section that draws it.
    pub chart: Option<String>,
}

/// The sections in order. Each names its machine unless that is the last one's.
fn markdown<'a>(parts: impl IntoIterator<Item = &'a Part>, with_charts: bool) -> String {
    let (mut page, mut last) = (String::new(), "");
    for Part { name, machine, text, chart } in parts {
        page += &format!("{PART}{name} -->\n");
        if std::mem::replace(&mut last, machine) != machine {
            page += &format!("{MACHINE}{machine}\n\n");
        }
        page +=
            &format!("{}\n\n{}", text.trim(), chart.as_deref().filter(|_| with_charts).unwrap_or_default());
    }
    page
}

fn load(file: &Path) -> Result<String, String> {
    fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))
}

fn store(file: &Path, text: &str) -> Result<(), String> {
    fs::write(file, text).map_err(|error| format!("cannot write {}: {error}", file.display()))
}

fn parse(text: &str) -> Option<Vec<Part>> {
    let mut machine = None;
    let part = |text: &str| {
        let (name, mut text) = text.split_once(" -->\n")?;
        if let Some((named, rest)) = text.strip_prefix(MACHINE).and_then(|text| text.split_once('\n')) {
            (machine, text) = (Some(named.to_owned()), rest);
        }
        let (text, chart) = text.split_at(text.find(CHART).unwrap_or(text.len()));
        let chart = (!chart.is_empty()).then(|| chart.into());
        Some(Part { name: name.into(), machine: machine.clone()?, text: text.into(), chart })
    };
    text.split(PART).skip(1).map(part).collect()
}

pub fn read(file: &Path) -> Result<Vec<Part>, String> {
    let parts = parse(&load(file)?).filter(|parts| !parts.is_empty());
    parts.ok_or_else(|| format!("{} has no results that --save wrote", file.display()))
}

pub fn save(file: &Path, parts: &[Part]) -> Result<(), String> {
    store(file, &markdown(parts, true))
}

/// Replaces the page's sections by those in `new`, and redraws the charts.
pub fn write(docs: &Path, new: &[Part]) -> Result<(), String> {
    let file = docs.join("performance.md");
    let (page, damaged) = (load(&file)?, || format!("{} has lost a mark of scripts/bench", file.display()));
    let (before, rest) = page.split_once(BEGIN).ok_or_else(damaged)?;
    let (old, after) = rest.split_once(END).ok_or_else(damaged)?;
    let old = parse(old).ok_or_else(damaged)?;
    let latest = |section: &sections::Section| old.iter().chain(new).rfind(|part| part.name == section.name);
    let parts = Vec::from_iter(sections::ALL.iter().filter_map(latest));

    store(&file, &format!("{before}{BEGIN}\n\n{}{END}{after}", markdown(parts.iter().copied(), false)))?;
    for chart in parts.iter().filter_map(|part| part.chart.as_ref()) {
        store(&docs.join("pinned.svg"), chart)?;
    }
    store(&docs.join("performance.svg"), &chart::draw(&Vec::from_iter(parts.iter().flat_map(|it| bars(it)))))
}

/// A bar for each row that has bold figures, of the greatest.
fn bars(part: &Part) -> impl Iterator<Item = chart::Bar<'_>> {
    part.text.lines().filter_map(|line| {
        let mut cells = line.strip_prefix("| ")?.split('|').map(str::trim);
        let name = cells.next()?;
        let ratios = cells.filter_map(|cell| cell.strip_prefix("**")?.strip_suffix("**")?.parse().ok());
        Some(chart::Bar { group: &part.name, name, ratio: ratios.reduce(f64::max)? })
    })
}

#[test]
fn a_page_that_is_read_and_written_again_stays_the_same() {
    let part = |(name, machine): (&str, &str)| Part {
        name: name.into(),
        machine: machine.into(),
        text: format!("### {name}"),
        chart: None,
    };
    let page = markdown(&[("a", "one"), ("b", "one"), ("c", "two")].map(part), false);
    let parts = parse(&page).unwrap();
    assert_eq!(Vec::from_iter(parts.iter().map(|part| &part.machine)), ["one", "one", "two"]);
    assert_eq!(markdown(&parts, false), page);
}
