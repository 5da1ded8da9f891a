//! Results on disk. A saved run has the form of the generated half of performance.md, so that the page can take some
//! sections from one machine and keep the rest from another.

use std::fs;
use std::path::Path;

use crate::{chart, sections, table};

const BEGIN: &str = "<!-- scripts/bench writes from here -->";
const END: &str = "<!-- to here -->";
const PART: &str = "<!-- section ";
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

impl Part {
    fn markdown(&self) -> String {
        format!("{PART}{}: {} -->\n{}\n\n", self.name, self.machine, self.text.trim())
    }

    fn parse(text: &str) -> Option<Self> {
        let (label, text) = text.split_once(" -->")?;
        let (name, machine) = label.split_once(": ")?;
        let (text, chart) = text.split_at(text.find(CHART).unwrap_or(text.len()));
        let chart = (!chart.is_empty()).then(|| chart.into());
        Some(Self { name: name.into(), machine: machine.into(), text: text.into(), chart })
    }
}

fn load(file: &Path) -> Result<String, String> {
    fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))
}

fn store(file: &Path, text: &str) -> Result<(), String> {
    fs::write(file, text).map_err(|error| format!("cannot write {}: {error}", file.display()))
}

fn parse(text: &str) -> Option<Vec<Part>> {
    text.split(PART).skip(1).map(Part::parse).collect()
}

pub fn read(file: &Path) -> Result<Vec<Part>, String> {
    let parts = parse(&load(file)?).filter(|parts| !parts.is_empty());
    parts.ok_or_else(|| format!("{} has no results that --save wrote", file.display()))
}

pub fn save(file: &Path, parts: &[Part]) -> Result<(), String> {
    let whole = |part: &Part| part.markdown() + part.chart.as_deref().unwrap_or_default();
    store(file, &String::from_iter(parts.iter().map(whole)))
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

    let text = String::from_iter(parts.iter().map(|part| part.markdown()));
    store(&file, &format!("{before}{BEGIN}\n\n{text}## Machines\n\n{}\n{END}{after}", machines(&parts)))?;
    for chart in parts.iter().filter_map(|part| part.chart.as_ref()) {
        store(&docs.join("pinned.svg"), chart)?;
    }
    store(&docs.join("performance.svg"), &chart::draw(&Vec::from_iter(parts.iter().flat_map(|it| bars(it)))))
}

fn machines(parts: &[&Part]) -> String {
    let mut rows: Vec<Vec<String>> = Vec::new();
    for Part { name, machine, .. } in parts {
        match rows.iter_mut().find(|row| row[0] == *machine) {
            Some(row) => row[1] += &format!(", `{name}`"),
            None => rows.push(vec![machine.clone(), format!("`{name}`")]),
        }
    }
    table::table(&["Measured on", "Sections"], rows)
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
