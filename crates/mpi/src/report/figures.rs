//! One rank's figures, and how they are printed: as its own line, or in the job's table.

use std::fmt::Write;

use rdma_heap::Size;

#[derive(Clone, Copy)]
pub(super) enum Figure {
    Served,
    LeftToMpi,
    WindowsServed,
    WindowsLeft,
    InUse,
    PeakInUse,
    HugeShare,
    Made,
    Saved,
    Passed,
    OnDemand,
    PassedBytes,
    PeakPassedBytes,
    Packets,
    /// 1 if the flag is off and would help. These two are warnings, and have no row in the table.
    NeedsMalloc,
    NeedsWindows,
}

use Figure::*;

/// In the order of the enum.
const ROWS: [(Figure, &str); 16] = [
    (Served, "allocations served"),
    (LeftToMpi, "allocations left to MPI"),
    (WindowsServed, "windows served"),
    (WindowsLeft, "windows left to MPI"),
    (InUse, "in use"),
    (PeakInUse, "in use, peak"),
    (HugeShare, "on huge pages"),
    (Made, "registrations made"),
    (Saved, "registrations saved"),
    (Passed, "MPI's own registrations"),
    (OnDemand, "MPI's own, of the heap on demand"),
    (PassedBytes, "MPI's own, bytes"),
    (PeakPassedBytes, "MPI's own, peak"),
    (Packets, "packets on the node's RDMA ports"),
    (NeedsMalloc, ""),
    (NeedsWindows, ""),
];

/// Stands for a figure that could not be measured.
const UNKNOWN: u64 = u64::MAX;

const NO_ALLOCATION: &str = "no allocation reached the heap";
const NEEDS_MALLOC: &str = "buffers from malloc, new or Fortran's allocate pass the heap by: to serve them, use \
                            `rdma-heap run --malloc`";
const NEEDS_WINDOWS: &str = "MPI_Win_allocate passed the heap by: to serve it, use `rdma-heap run --windows` on every \
                             rank";
const ON_DEMAND: &str = "UCX registered the heap's buffers on demand, as it does by default on Grace, and so got no \
                         views: to have them, set UCX_REG_NONBLOCK_MEM_TYPES to cuda-managed or to nothing";
const NO_PORT: &str = "no RDMA port with counters was found";
const NO_PACKET: &str = "the RDMA ports' counters did not move: MPI used shared memory or TCP";

impl Figure {
    fn show(self, value: f64) -> String {
        match self {
            InUse | PeakInUse | PassedBytes | PeakPassedBytes => Size(value as usize).to_string(),
            HugeShare => format!("{value:.0}%"),
            _ if value.fract() == 0.0 => value.to_string(),
            _ => format!("{value:.1}"),
        }
    }
}

/// Plain numbers, so that they can be gathered.
#[derive(Clone, Copy)]
pub(super) struct Figures(pub(super) [u64; ROWS.len()]);

impl Figures {
    pub(super) fn new(measure: impl Fn(Figure) -> Option<u64>) -> Self {
        Self(ROWS.map(|(figure, _)| measure(figure).unwrap_or(UNKNOWN)))
    }

    fn get(&self, figure: Figure) -> Option<u64> {
        Some(self.0[figure as usize]).filter(|&value| value != UNKNOWN)
    }

    /// What the numbers alone might not make a reader notice.
    fn warnings(&self) -> [Option<&'static str>; 6] {
        [
            (self.get(PeakInUse) == Some(0)).then_some(NO_ALLOCATION),
            (self.get(NeedsMalloc) == Some(1)).then_some(NEEDS_MALLOC),
            (self.get(NeedsWindows) == Some(1)).then_some(NEEDS_WINDOWS),
            (self.get(OnDemand) > Some(0)).then_some(ON_DEMAND),
            self.get(Packets).is_none().then_some(NO_PORT),
            (self.get(Packets) == Some(0)).then_some(NO_PACKET),
        ]
    }

    pub(super) fn line(&self, rank: usize) -> String {
        let [
            served,
            left,
            windows,
            windows_left,
            in_use,
            peak,
            huge,
            made,
            saved,
            passed,
            _,
            bytes,
            most,
            packets,
            ..,
        ] = ROWS
            .map(|(figure, _)| self.get(figure).map(|value| figure.show(value as f64)).unwrap_or_default());
        let mut line = format!(
            "rdma-heap: rank {rank}: allocations {served} served, {left} left to MPI; in use {in_use}, peak {peak}"
        );
        if self.get(HugeShare).is_some() {
            _ = write!(line, ", {huge} on huge pages");
        }
        _ = write!(
            line,
            "; registrations {made} made, {saved} saved; MPI's own {passed}, now {bytes}, peak {most}"
        );
        if self.get(WindowsServed) > Some(0) || self.get(WindowsLeft) > Some(0) {
            _ = write!(line, "; windows {windows} served, {windows_left} left to MPI");
        }
        if self.get(Packets) > Some(0) {
            _ = write!(line, "; the RDMA ports moved {packets} packets");
        }
        self.warnings().iter().flatten().for_each(|warning| _ = write!(line, "; {warning}"));
        line + "\n"
    }
}

/// The ranks' figures in the order of their ranks. A rank that lacks a figure is left out of its row.
pub(super) fn table(ranks: &[[u64; ROWS.len()]]) -> String {
    let ranks: Vec<_> = ranks.iter().copied().map(Figures).collect();
    let row = |label: &str, [least, mean, most, rank]: [&str; 4]| {
        format!("{label:<34} {least:>14} {mean:>14} {most:>14} {rank:>8}\n")
    };
    let mut text =
        row(&format!("rdma-heap: job of {}", ranks.len()), ["minimum", "mean", "maximum", "on rank"]);
    for (figure, label) in ROWS.into_iter().filter(|(_, label)| !label.is_empty()) {
        let known =
            || ranks.iter().enumerate().filter_map(|(rank, figures)| Some((figures.get(figure)?, rank)));
        // Of equals, `max_by_key` takes the last, and we want the lowest rank.
        let cells = known().min().zip(known().rev().max_by_key(|&(value, _)| value)).map(|(least, most)| {
            let mean = known().map(|(value, _)| value as f64).sum::<f64>() / known().count() as f64;
            [figure.show(least.0 as f64), figure.show(mean), figure.show(most.0 as f64), most.1.to_string()]
        });
        text += &row(
            &format!("  {label}"),
            cells.as_ref().map_or(["-"; 4], |cells| cells.each_ref().map(String::as_str)),
        );
    }
    for warning in [NO_ALLOCATION, NEEDS_MALLOC, NEEDS_WINDOWS, ON_DEMAND, NO_PORT, NO_PACKET] {
        let count = ranks.iter().filter(|figures| figures.warnings().contains(&Some(warning))).count();
        if count != 0 {
            _ = writeln!(text, "  On {count} of {} ranks, {warning}.", ranks.len());
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(served: u64, packets: Option<u64>) -> Figures {
        Figures::new(|figure| match figure {
            Served => Some(served),
            PeakInUse => Some(served << 20),
            HugeShare => None,
            Packets => packets,
            _ => Some(0),
        })
    }

    #[test]
    fn the_table_names_the_first_rank_with_the_maximum_and_skips_the_unknown() {
        let text = table(&[rank(0, None).0, rank(4, Some(0)).0, rank(4, Some(9)).0]);
        let rows: Vec<_> =
            text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        for row in [
            "allocations served 0 2.7 4 1",
            "in use, peak 0 bytes 2.7 MiB 4 MiB 1",
            "on huge pages - - - -",
            "packets on the node's RDMA ports 0 4.5 9 2",
            &format!("On 1 of 3 ranks, {NO_ALLOCATION}."),
            &format!("On 1 of 3 ranks, {NO_PACKET}."),
        ] {
            assert!(rows.iter().any(|it| it == row), "{row}\n{text}");
        }
    }

    #[test]
    fn a_line_warns_of_still_ports_and_of_no_allocation() {
        let (busy, idle) = (rank(4, Some(9)).line(1), rank(0, Some(0)).line(2));
        assert!(busy.contains("moved 9 packets") && !busy.contains(NO_ALLOCATION), "{busy}");
        assert!(idle.contains(NO_PACKET) && idle.contains(NO_ALLOCATION), "{idle}");
    }
}
