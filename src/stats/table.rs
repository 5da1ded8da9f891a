//! The statistics as a table.
//!
//! It is also printed from an exit hook, so it never panics. Names are users' text, and are escaped:
//! none can start a line of its own or send the terminal a command.

use std::fmt::{self, Display, Formatter};

use super::Stats;
use crate::gauge::Usage;
use crate::settings::Pages;
use crate::size::Size;

const BAR: usize = 16;
/// A longer name pushes its own row to the right, and no other.
const WIDEST_NAME: usize = 26;

/// A table of the heap, with a bar for each arena and the bytes that each device pins. It is for
/// people, and its layout may change.
impl Display for Stats {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names = self.arenas.iter().map(|it| &it.name).chain(self.devices.iter().map(|it| &it.name));
        let widths = names.map(|name| name.escape_debug().count()).filter(|&width| width <= WIDEST_NAME);
        let columns = Columns { names: widths.fold("huge pages".len(), usize::max) };

        headline(self, f)?;
        columns.heading(f, "heap", "now")?;
        columns.row(f, "in use", self.in_use)?;
        columns.row(f, "committed", self.committed)?;
        if let Some(huge) = self.huge {
            columns.row(f, "huge pages", huge)?;
        }
        columns.row(f, "registered", self.registered)?;

        if !self.arenas.is_empty() {
            columns.heading(f, "arena", "in use")?;
            write!(f, " {:>10} {:>8}  # in use, + peak", "limit", "refused")?;
        }
        for arena in &self.arenas {
            columns.row(f, &arena.name, arena.in_use)?;
            let limit = arena.limit.map_or("none".into(), |limit| Size(limit).to_string());
            write!(f, " {limit:>10} {:>8}  {}", arena.refusals, bar(arena.in_use, arena.limit))?;
        }

        if !self.devices.is_empty() {
            columns.heading(f, "device", "pinned")?;
            write!(
                f,
                " {:>14} {:>10} {:>10} {:>5} {:>10}",
                "registrations", "ever made", "live", "full", "sparse"
            )?;
        }
        for device in &self.devices {
            columns.row(f, &device.name, device.registered)?;
            write!(f, " {:>14} {:>10}", device.registrations, device.registrations_made)?;
            let full = (device.live as u128 * 100).checked_div(device.registered.current as u128);
            let full = full.map_or("-".into(), |percent| format!("{percent}%"));
            write!(f, " {:>10} {full:>5} {:>10}", Size(device.live), Size(device.sparse))?;
        }

        if !self.notices.is_empty() {
            f.write_str("\n")?;
        }
        self.notices
            .iter()
            .try_for_each(|notice| write!(f, "\nnotice: {}", notice.replace(char::is_control, " ")))
    }
}

fn headline(stats: &Stats, f: &mut Formatter<'_>) -> fmt::Result {
    let plural = |count| if count == 1 { "" } else { "s" };
    match stats.pages {
        None => write!(f, "rdma-heap: no first region")?,
        Some(Pages::Transparent) => write!(f, "rdma-heap: on transparent huge pages")?,
        Some(pages) => write!(f, "rdma-heap: on {pages} pages")?,
    }
    if let Some(limit) = stats.limit {
        write!(f, "; limit {}", Size(limit))?;
    }
    write!(f, "; {} registration{} made", stats.registrations_made, plural(stats.registrations_made))?;
    if stats.registrations_failed != 0 {
        write!(f, ", {} failed", stats.registrations_failed)?;
    }
    Ok(())
}

/// The three columns that every section starts with.
struct Columns {
    /// The width of the first.
    names: usize,
}

impl Columns {
    fn heading(&self, f: &mut Formatter<'_>, section: &str, current: &str) -> fmt::Result {
        write!(f, "\n\n{section:0$}   {current:>12} {1:>12}", self.names, "peak")
    }

    fn row(&self, f: &mut Formatter<'_>, name: &str, usage: Usage) -> fmt::Result {
        let name = name.escape_debug().to_string();
        write!(f, "\n  {name:0$} {1:>12} {2:>12}", self.names, Size(usage.current), Size(usage.peak))
    }
}

/// A bar as long as the limit. With no limit it is as long as the peak, and its end is left open.
fn bar(usage: Usage, limit: Option<usize>) -> String {
    let whole = limit.unwrap_or(usage.peak);
    // Only nothing looks empty, and only the whole looks full.
    let cells = |bytes: usize| match bytes {
        0 => 0,
        _ if bytes >= whole => BAR,
        _ => ((bytes as u128 * BAR as u128 / whole as u128) as usize).max(1),
    };
    let (now, peak) = (cells(usage.current), cells(usage.peak));
    let (used, reached, rest) = ("#".repeat(now), "+".repeat(peak.saturating_sub(now)), BAR - peak.max(now));
    format!("[{used}{reached}{}{}", ".".repeat(rest), if limit.is_some() { ']' } else { '>' })
}
