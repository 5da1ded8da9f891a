//! The report as people read it: a line for a rank, or tables for a job.

use std::fmt::Write;

use rdma_heap::Size;

use super::figures::{Cost, Figures, Job, ORIGIN_NAMES, UNKNOWN};
use crate::ledger::{Account, Origin};

type Warning = (&'static str, fn(&Figures) -> bool);

/// What the numbers alone might not make a reader notice.
const WARNINGS: [Warning; 3] = [
    (
        "UCX registered the heap's buffers on demand, as it does by default on Grace, and so got no views: to have \
         them, set UCX_REG_NONBLOCK_MEM_TYPES to cuda-managed or to nothing",
        |rank| rank.on_demand != 0,
    ),
    ("no RDMA port with counters was found", |rank| rank.packets == UNKNOWN),
    ("the RDMA ports' counters did not move: MPI used shared memory or TCP", |rank| rank.packets == 0),
];
const NO_ALLOCATION: Warning = ("no allocation reached the heap", |rank| rank.peak_in_use == 0);

fn warnings(job: &Job<'_>) -> impl Iterator<Item = Warning> {
    job.flags.map(|_| NO_ALLOCATION).into_iter().chain(WARNINGS)
}

fn time(nanos: u64) -> String {
    match nanos as f64 / 1e6 {
        millis @ ..1000.0 => format!("{millis:.1} ms"),
        millis => format!("{:.1} s", millis / 1000.0),
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn size(bytes: u64) -> Size {
    Size(bytes as usize)
}

/// The advice as the middle of a sentence.
fn advice(job: &Job<'_>) -> Option<String> {
    let (choice, flags) = job.advice()?;
    let Cost { count, share, .. } = job.saving(choice);
    Some(format!(
        "`{}` would save about {count} registrations, and {} of the time after start-up",
        flags.command(),
        percent(share)
    ))
}

/// Points out the first rank that held memory on a second GPU, which is often a context made before `cudaSetDevice`.
fn stray_gpu(job: &Job<'_>) -> Option<String> {
    let mut ranks = job.ranks.iter().filter(|it| it.stray_gpu.peak != 0);
    let Figures { rank, gpu, stray_gpu: stray, .. } = ranks.next()?;
    let others = match ranks.count() {
        0 => String::new(),
        count => format!(", and {count} more did the like"),
    };
    let (bytes, index, own) = (size(stray.peak), stray.index, gpu.index);
    Some(format!("rank {rank} held {bytes} on GPU {index}, besides its own GPU {own}{others}"))
}

/// The line of a job's only rank.
pub(super) fn line(job: &Job<'_>) -> String {
    let it = &job.ranks[0];
    let (account, pools) = (&it.account, it.account.by_origin[Origin::Pools as usize].count);
    let mut line = format!(
        "rdma-heap: rank {}: allocations {} served, {} left to MPI",
        it.rank, it.served, it.left_to_mpi
    );
    if it.malloc_blocks != 0 {
        _ = write!(line, ", and {} large blocks of malloc", it.malloc_blocks);
    }
    _ = write!(line, "; in use {}, peak {}", size(it.in_use), size(it.peak_in_use));
    if it.huge_percent != UNKNOWN {
        _ = write!(line, ", {}% on huge pages", it.huge_percent);
    }
    let cost = job.cost(Account::registered, Account::run_nanos);
    _ = write!(
        line,
        "; registrations {} made, {} saved; MPI's own {}, {pools} of them for its pools; registering took {}, {} of \
         the run; peak {} pinned, {} resident",
        it.made,
        it.saved,
        it.passed,
        time(cost.nanos),
        percent(cost.share),
        size(account.peak_pinned),
        size(account.peak_resident)
    );
    if it.gpu.peak != 0 {
        _ = write!(line, ", {} on GPU {}", size(it.gpu.peak), it.gpu.index);
    }
    if it.windows_served + it.windows_left != 0 {
        _ = write!(line, "; windows {} served, {} left to MPI", it.windows_served, it.windows_left);
    }
    if !matches!(it.packets, 0 | UNKNOWN) {
        _ = write!(line, "; the RDMA ports moved {} packets", it.packets);
    }
    let warnings = warnings(job).filter(|(_, applies)| applies(it)).map(|(text, _)| text.into());
    warnings.chain(stray_gpu(job)).chain(advice(job)).for_each(|remark| _ = write!(line, "; {remark}"));
    line + "\n"
}

/// What was registered and what each flag would save, then each figure's spread over the ranks, then the advice.
pub(super) fn tables(job: &Job<'_>) -> String {
    let who = match job.ranks {
        [only] if only.rank != 0 => format!("rank {}", only.rank),
        ranks => format!("job of {}", ranks.len()),
    };
    let how = job.flags.map_or("observed only", |flags| flags.command());
    let mut text = format!("rdma-heap: {who}, {}, {how}\n", time(job.most(Account::run_nanos)));
    registrations(job, &mut text);
    spreads(job, &mut text);
    for (warning, applies) in warnings(job) {
        let count = job.ranks.iter().filter(|rank| applies(rank)).count();
        if count != 0 {
            _ = writeln!(text, "  On {count} of {} ranks, {warning}.", job.ranks.len());
        }
    }
    stray_gpu(job).inspect(|remark| _ = writeln!(text, "  Note that {remark}."));
    text + &format!("  {}.\n", advice(job).unwrap_or_else(|| no_advice(job)))
}

/// A run that sent nothing over RDMA says nothing of one that does.
fn no_advice(job: &Job<'_>) -> String {
    let subject = if job.flags.is_some() { "No other flag" } else { "No flag" };
    let was_silent = job.ranks.iter().all(|rank| matches!(rank.packets, 0 | UNKNOWN));
    let hint =
        if was_silent { ". No RDMA traffic was seen, so try a run across nodes that have a NIC" } else { "" };
    format!("{subject} would save anything that matters{hint}")
}

fn row(text: &mut String, label: &str, cells: &[String]) {
    _ = write!(text, "  {label:<34}");
    cells.iter().for_each(|cell| _ = write!(text, " {cell:>11}"));
    text.push('\n');
}

fn registrations(job: &Job<'_>, text: &mut String) {
    let cells = |cost: Cost| [cost.count.to_string(), time(cost.nanos), percent(cost.share)];
    row(text, "Registrations", &["count", "time", "of the run"].map(String::from));
    row(text, "  in all", &cells(job.cost(Account::registered, Account::run_nanos)));
    row(text, "  at start-up", &cells(job.cost(|it| it.start_up, Account::run_nanos)));
    row(text, "  in the steady state", &cells(job.cost(|it| it.steady, Account::run_nanos)));
    for (origin, _, name) in ORIGIN_NAMES {
        let cost = job.cost(|it| it.by_origin[origin as usize], Account::run_nanos);
        if cost.count != 0 {
            row(text, &format!("  for {name}"), &cells(cost));
        }
    }
    if job.choices().next().is_some() {
        row(text, "Forecast", &["count", "time saved"].map(String::from));
    }
    for (choice, flags) in job.choices() {
        let saved = job.most(|it| it.saved[choice].nanos);
        row(text, &format!("  {}", flags.command()), &[job.forecast(choice).to_string(), time(saved)]);
    }
}

type Spread = (&'static str, fn(&Figures) -> u64, fn(f64) -> String);

fn spreads(job: &Job<'_>, text: &mut String) {
    let bytes = |value: f64| size(value as u64).to_string();
    let number = |value: f64| if value.fract() == 0.0 { value.to_string() } else { format!("{value:.1}") };
    let always: [Spread; 5] = [
        ("peak pinned", |it| it.account.peak_pinned, bytes),
        ("peak resident", |it| it.account.peak_resident, bytes),
        ("peak on its GPU", |it| if it.gpu.peak == 0 { UNKNOWN } else { it.gpu.peak }, bytes),
        ("time deregistering", |it| it.account.deregistering_nanos, |nanos| time(nanos as u64)),
        ("packets on the node's RDMA ports", |it| it.packets, number),
    ];
    let when_serving: [Spread; 9] = [
        ("allocations served", |it| it.served, number),
        ("allocations left to MPI", |it| it.left_to_mpi, number),
        ("large blocks of malloc", |it| it.malloc_blocks, number),
        ("windows served", |it| it.windows_served, number),
        ("windows left to MPI", |it| it.windows_left, number),
        ("in use, peak", |it| it.peak_in_use, bytes),
        ("on huge pages", |it| it.huge_percent, |value| format!("{value:.0}%")),
        ("registrations saved", |it| it.saved, number),
        ("of the heap on demand", |it| it.on_demand, number),
    ];
    row(text, "Each rank", &["minimum", "mean", "maximum", "on rank"].map(String::from));
    for (label, figure, show) in
        always.into_iter().chain(when_serving.into_iter().filter(|_| job.flags.is_some()))
    {
        // A rank that lacks a figure is left out of its row.
        let known =
            || job.ranks.iter().map(|it| (figure(it), it.rank)).filter(|&(value, _)| value != UNKNOWN);
        // Of equals, `max_by_key` takes the last, and we want the lowest rank.
        if let Some((least, most)) = known().min().zip(known().rev().max_by_key(|&(value, _)| value)) {
            let mean = known().map(|(value, _)| value as f64).sum::<f64>() / known().count() as f64;
            let cells = [show(least.0 as f64), show(mean), show(most.0 as f64), most.1.to_string()];
            row(text, &format!("  {label}"), &cells);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Flags;

    fn rank(rank: u64, served: u64, packets: u64) -> Figures {
        Figures {
            rank,
            served,
            peak_in_use: served << 20,
            huge_percent: UNKNOWN,
            packets,
            ..Figures::default()
        }
    }

    #[test]
    fn the_table_names_the_first_rank_with_the_maximum_and_skips_the_unknown() {
        let ranks = [rank(0, 0, UNKNOWN), rank(1, 4, 0), rank(2, 4, 9)];
        let text = tables(&Job { ranks: &ranks, flags: Some(Flags::ALL[0]) });
        let rows: Vec<_> =
            text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
        for row in [
            "allocations served 0 2.7 4 1",
            "in use, peak 0 bytes 2.7 MiB 4 MiB 1",
            "packets on the node's RDMA ports 0 4.5 9 2",
            "On 1 of 3 ranks, no allocation reached the heap.",
            "No other flag would save anything that matters.",
        ] {
            assert!(rows.iter().any(|it| it == row), "{row}\n{text}");
        }
        assert!(!text.contains("huge pages"), "{text}");
    }

    #[test]
    fn the_verdict_says_when_it_rests_on_no_rdma_traffic() {
        for (packets, is_said) in [([0, UNKNOWN], true), ([UNKNOWN, UNKNOWN], true), ([0, 9], false)] {
            let ranks = [rank(0, 1, packets[0]), rank(1, 1, packets[1])];
            let verdict = no_advice(&Job { ranks: &ranks, flags: None });
            assert_eq!(verdict.contains("try a run across nodes"), is_said, "{verdict}");
        }
    }

    #[test]
    fn a_line_warns_of_still_ports_and_of_no_allocation() {
        let [busy, idle] =
            [rank(1, 4, 9), rank(2, 0, 0)].map(|it| line(&Job { ranks: &[it], flags: Some(Flags::ALL[0]) }));
        assert!(busy.contains("moved 9 packets") && !busy.contains(NO_ALLOCATION.0), "{busy}");
        assert!(idle.contains("did not move") && idle.contains(NO_ALLOCATION.0), "{idle}");
    }
}
