//! One rank's figures, and what they come to over a job.

use crate::ledger::{Account, Flags, ORIGINS, Origin, Tally};

/// Stands for a figure that could not be measured.
pub(super) const UNKNOWN: u64 = u64::MAX;

/// A flag pays if it saves some rank this many registrations, and this share of its time after start-up.
const LEAST_SAVED: u64 = 10;
const LEAST_SHARE: f64 = 0.01;

/// Integers alone, so that they can be gathered.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Figures {
    pub(super) rank: u64,
    pub(super) node: u64,
    /// 1 if `--windows` would leave a window to MPI when all its ranks are on one node.
    pub(super) shares_memory: u64,
    pub(super) served: u64,
    pub(super) left_to_mpi: u64,
    pub(super) malloc_blocks: u64,
    pub(super) windows_served: u64,
    pub(super) windows_left: u64,
    pub(super) in_use: u64,
    pub(super) peak_in_use: u64,
    pub(super) huge_percent: u64,
    pub(super) made: u64,
    pub(super) saved: u64,
    pub(super) passed: u64,
    pub(super) on_demand: u64,
    pub(super) packets: u64,
    /// The GPU on which it held the most, and the other one on which it held the most.
    pub(super) gpu: GpuUse,
    pub(super) stray_gpu: GpuUse,
    pub(super) account: Account,
}

/// A rank's peak on one GPU. It is 0 if there is none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct GpuUse {
    pub(super) index: u64,
    pub(super) peak: u64,
}

/// Each origin, with its name in JSON and in text.
pub(super) const ORIGIN_NAMES: [(Origin, &str, &str); ORIGINS] = [
    (Origin::Pools, "mpi_pools", "MPI's own pools"),
    (Origin::Malloc, "malloc", "malloc"),
    (Origin::AllocMem, "mpi_alloc_mem", "MPI_Alloc_mem"),
    (Origin::Windows, "windows", "windows"),
    (Origin::Static, "static", "static data"),
    (Origin::Gpu, "gpu", "a GPU"),
    (Origin::Other, "other", "stacks, mmap and the rest"),
    (Origin::Heap, "heap", "the heap, shared by views"),
];

impl Account {
    pub(super) fn run_nanos(&self) -> u64 {
        self.start_up_nanos + self.steady_nanos
    }

    pub(super) fn registered(&self) -> Tally {
        let mut all = self.start_up;
        all += self.steady;
        all
    }
}

/// Registrations over a job. The ranks wait for each other, so the time is that of the rank that spent the most.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    pub(super) count: u64,
    pub(super) nanos: u64,
    /// Of the span of time that it was measured against.
    pub(super) share: f64,
}

/// The ranks that a report is about: all of a job's, or one.
pub(super) struct Job<'a> {
    pub(super) ranks: &'a [Figures],
    /// `None` if the library only observed.
    pub(super) flags: Option<Flags>,
}

impl Job<'_> {
    pub(super) fn most(&self, figure: impl Fn(&Account) -> u64) -> u64 {
        self.ranks.iter().map(|rank| figure(&rank.account)).max().unwrap_or(0)
    }

    pub(super) fn cost(&self, tally: impl Fn(&Account) -> Tally, span: impl Fn(&Account) -> u64) -> Cost {
        let accounts = || self.ranks.iter().map(|rank| &rank.account);
        let share = |account| tally(account).nanos as f64 / span(account).max(1) as f64;
        Cost {
            count: accounts().map(|account| tally(account).count).sum(),
            nanos: self.most(|account| tally(account).nanos),
            share: accounts().map(share).fold(0.0, f64::max),
        }
    }

    /// The sets of flags that could be added, each with its place in [`Flags::ALL`].
    pub(super) fn choices(&self) -> impl Iterator<Item = (usize, Flags)> {
        let keeps_windows = self.ranks.len() > 1
            && self.ranks.iter().all(|rank| rank.shares_memory != 0 && rank.node == self.ranks[0].node);
        let is_new = |flags: Flags| self.flags.is_none_or(|now| flags != now && flags.contains(now));
        Flags::ALL
            .into_iter()
            .enumerate()
            .filter(move |&(_, flags)| is_new(flags) && !(flags.windows && keeps_windows))
    }

    /// What a choice would save after start-up.
    pub(super) fn saving(&self, choice: usize) -> Cost {
        self.cost(|account| account.saved_steadily[choice], |account| account.steady_nanos)
    }

    /// The registrations that the job would make with a choice.
    pub(super) fn forecast(&self, choice: usize) -> u64 {
        self.ranks.iter().map(|rank| rank.account.registered().count - rank.account.saved[choice].count).sum()
    }

    /// The flags that would pay, if any. Each flag has its costs, so one is added only if it pays by itself.
    pub(super) fn advice(&self) -> Option<(usize, Flags)> {
        let pays_over = |choice: usize, before: Option<usize>| {
            self.ranks.iter().map(|rank| &rank.account).any(|account| {
                let now = account.saved_steadily[choice];
                let before = before.map_or_else(Tally::default, |before| account.saved_steadily[before]);
                now.count >= before.count + LEAST_SAVED
                    && now.nanos.saturating_sub(before.nanos) as f64
                        >= LEAST_SHARE * account.steady_nanos as f64
            })
        };
        self.choices().fold(None, |best, choice| {
            if pays_over(choice.0, best.map(|(index, _)| index)) { Some(choice) } else { best }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank that ran for a second, and would save these registrations, of `micros` each, with each set of flags.
    fn rank(saved: [u64; 4], micros: u64) -> Figures {
        let saved_steadily = saved.map(|count| Tally { count, nanos: count * micros * 1000 });
        let account = Account { steady_nanos: 1_000_000_000, saved_steadily, ..Account::default() };
        Figures { account, ..Figures::default() }
    }

    fn advice(ranks: &[Figures], flags: Option<Flags>) -> Option<&'static str> {
        Job { ranks, flags }.advice().map(|(_, flags)| flags.command())
    }

    #[test]
    fn a_flag_is_advised_only_if_it_pays_by_itself() {
        assert_eq!(advice(&[rank([0, 500, 0, 500], 10)], None), None);
        assert_eq!(advice(&[rank([0, 3, 0, 3], 100_000)], None), None);
        assert_eq!(advice(&[rank([500, 505, 500, 505], 100)], None), Some("rdma-heap run"));
        assert_eq!(
            advice(&[rank([0; 4], 0), rank([0, 500, 2, 502], 100)], None),
            Some("rdma-heap run --malloc")
        );
        assert_eq!(advice(&[rank([0, 2, 500, 502], 100)], None), Some("rdma-heap run --windows"));
        assert_eq!(advice(&[rank([0, 500, 300, 800], 100)], None), Some("rdma-heap run --malloc --windows"));
        assert_eq!(
            advice(&[rank([0, 500, 0, 500], 100)], Some(Flags::ALL[2])),
            Some("rdma-heap run --malloc --windows")
        );
    }

    #[test]
    fn windows_are_not_advised_where_they_would_be_left_to_mpi() {
        let on = |node| Figures { node, shares_memory: 1, ..rank([0, 0, 500, 500], 100) };
        assert_eq!(advice(&[on(1), on(1)], None), None);
        assert_eq!(advice(&[on(1), on(2)], None), Some("rdma-heap run --windows"));
    }
}
