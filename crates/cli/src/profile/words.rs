//! Numbers, names and lists as people read them.

use std::collections::BTreeSet;

/// Templates make names that fill many lines. The JSON has them whole.
const LONGEST_NAME: usize = 100;
const MOST_LISTED: usize = 6;

pub(super) fn counted(count: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { ending })
}

/// The first few of these, in order and each once.
pub(super) fn some_of<T: Ord + ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items = BTreeSet::from_iter(items);
    let first = Vec::from_iter(items.iter().take(MOST_LISTED).map(T::to_string)).join(", ");
    if items.len() > MOST_LISTED { format!("{first} and others") } else { first }
}

pub(super) fn capital(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(characters).collect()
}

/// Makes a note of the first few files that could not be read, and counts the rest.
pub(super) fn note_failures(failures: &[String], notes: &mut Vec<String>) {
    let (first, rest) = failures.split_at(failures.len().min(3));
    notes.extend(first.iter().map(|failure| format!("Not read in full: {failure}.")));
    if !rest.is_empty() {
        notes.push(format!("Not read in full: {}.", counted(rest.len(), "more file")));
    }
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

pub(super) fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        0..10 => format!("{:.1} s", seconds.max(0.0)),
        10..120 => format!("{whole} s"),
        120..7200 => format!("{} min {} s", whole / 60, whole % 60),
        7200..172_800 => format!("{} h {} min", whole / 3600, whole / 60 % 60),
        _ => format!("{} d {} h", whole / 86_400, whole / 3600 % 24),
    }
}

/// Cuts the middle out of a long name. Both ends stay, since a method's own name comes last.
pub(super) fn short(name: &str) -> String {
    cut_to(name, LONGEST_NAME)
}

pub(super) fn cut_to(name: &str, width: usize) -> String {
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= width {
        return name.into();
    }
    let half = (width / 2).saturating_sub(2);
    let (start, end) = (&characters[..half], &characters[characters.len() - half..]);
    format!("{}...{}", String::from_iter(start), String::from_iter(end))
}

/// Lines the rows up in columns. The first `numbers` columns are set to the right.
pub(super) fn aligned(rows: &[Vec<String>], numbers: usize) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(|column| width(column).min(LONGEST_NAME)).collect();
    let cell = |(column, (text, &width)): (usize, (&String, &usize))| match column < numbers {
        true => format!("  {text:>width$}"),
        false => format!("  {text:width$}"),
    };
    let line = |row: &Vec<String>| row.iter().zip(&widths).enumerate().map(cell).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}
