//! Lanes: further homes for large blocks, so that threads which ask for many do not queue for one lock.
//!
//! Threads count their *trips*: the requests for extents that their caches could not serve. Ten times a second, one
//! of them adds those up. The heap is *crowded* if, beside the busiest thread, the others make ten trips in each
//! millisecond. The first remedy is to let threads keep [repeats](super::repeats), and the second is to spread them
//! over lanes. A lane has no slabs, and little slack: once the crowd has gone, it empties as its blocks are
//! replaced.
//!
//! Everything here is Relaxed. It only chooses between pools, any of which would be right.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::cache::Cache;
use super::{Global, Home};
use crate::os::{RelaxedUsize, UPKEEP, Zeroable, clock};
use crate::pool::{Fit, UNIT};
use crate::size::MIB;

/// The lanes of one home, which is itself the first of them.
pub(super) const MOST_LANES: usize = 8;

/// In place of a count: there is one lane, and there will never be more.
const FORBIDDEN: usize = 0;

/// Larger blocks take so long to use that their lock cannot be busy.
const LARGEST_UNITS: usize = 16 * MIB / UNIT;

const PERIOD_MS: u64 = 100;

/// While there is one lane, a thread looks at the clock on one in this many trips.
const TRIPS_PER_LOOK: usize = 256;

/// In trips for each millisecond. They are far apart, since a change of lanes moves the program to other memory.
const CROWDED: usize = 10;
const CALM: usize = 1;

/// Memory that a lane moves to must be registered afresh, which pays only where this many CPUs would share a lock.
const CPUS_PER_REGISTERED_LANE: usize = 4;

/// A lane that loses half of what it has, and at least this much, has the lanes counted afresh at once.
const LEAST_WATCHED: usize = 8 * MIB;

/// With no upkeep thread, repeats are swept this long after they were kept.
const REPEATS_STAY_MS: u64 = 1000;

/// After this long without a crowd, threads stop keeping them.
const CROWD_MEMORY_MS: u64 = 10_000;

/// One thread's trips.
pub(super) struct Trips {
    made: RelaxedUsize,
    /// What `made` was at the end of the last period.
    counted: RelaxedUsize,
    /// The largest request of this period, in units.
    largest: RelaxedUsize,
}

// SAFETY: every field is an atomic integer.
unsafe impl Zeroable for Trips {}

/// The trips of all threads in one period.
#[derive(Clone, Copy, Default)]
struct Traffic {
    threads: usize,
    /// For each millisecond, leaving out the busiest thread's.
    rate: usize,
    /// In bytes.
    largest: usize,
}

/// How many lanes are in use, and what decides that.
pub(super) struct Lanes {
    /// A power of two, or [`FORBIDDEN`].
    count: AtomicUsize,
    pub(super) cpus: AtomicUsize,
    period_began: AtomicU64,
    /// The largest request of the last period, in bytes.
    largest: AtomicUsize,
    /// When the heap was last crowded, or 0 if that was long ago.
    crowded_at: AtomicU64,
    /// When repeats that no upkeep thread looks after are to be swept, or 0.
    repeats_due: AtomicU64,
}

impl Lanes {
    /// `are_allowed` is false for a heap that must stay in one piece.
    pub(super) fn new(are_allowed: bool, cpus: usize) -> Self {
        Self {
            count: if are_allowed { 1 } else { FORBIDDEN }.into(),
            cpus: cpus.into(),
            period_began: 0.into(),
            largest: 0.into(),
            crowded_at: 0.into(),
            repeats_due: 0.into(),
        }
    }

    #[inline]
    fn count(&self) -> usize {
        self.count.load(Relaxed).max(1)
    }

    #[inline]
    pub(super) fn is_in_use(&self, lane: usize) -> bool {
        lane < self.count()
    }

    /// Whether the heap has been crowded lately.
    #[inline]
    pub(super) fn was_crowded(&self) -> bool {
        self.crowded_at.load(Relaxed) != 0
    }

    /// Whether frees must go on looking at the clock, for the sake of repeats.
    pub(super) fn needs_alarm(&self) -> bool {
        self.repeats_due.load(Relaxed) != 0
    }

    /// The number of lanes for this traffic, when each home has `live` bytes.
    fn count_for(&self, traffic: Traffic, live: usize, is_registered: bool) -> usize {
        let now = self.count();
        // What a further lane may hold beyond its live blocks: room for their swings, or one small registration.
        let cost = (8 * traffic.largest).max(if is_registered { 16 * MIB } else { 8 * MIB });
        let most =
            if is_registered { self.cpus.load(Relaxed) / CPUS_PER_REGISTERED_LANE } else { MOST_LANES };
        let within = |bytes: usize| 1 << (1 + bytes / cost).min(most).clamp(1, MOST_LANES).ilog2();
        let affordable = 8 * MIB + live / 8;
        let kept = now.min(within(affordable / 2 * 3));
        match traffic.rate {
            ..CALM => 1,
            CALM..CROWDED => kept,
            CROWDED.. => kept.max(within(affordable).min((2 * traffic.threads).next_power_of_two())),
        }
    }
}

impl Global {
    /// Counts a trip of the thread that has this cache and this home, and returns its lane. Call it with no lock held.
    #[inline]
    pub(super) fn lane_for(&'static self, home: &'static Home, cache: &Cache, fit: Fit) -> &'static Home {
        if fit.units > LARGEST_UNITS {
            return home;
        }
        let Trips { made, largest, .. } = &cache.trips;
        made.set(made.get().wrapping_add(1));
        largest.set(largest.get().max(fit.units));
        if self.lanes.is_in_use(1) || made.get().is_multiple_of(TRIPS_PER_LOOK) {
            self.choose_lane(home, cache)
        } else {
            home
        }
    }

    #[inline(never)]
    fn choose_lane(&'static self, home: &'static Home, cache: &Cache) -> &'static Home {
        let (began, now) = (self.lanes.period_began.load(Relaxed), clock::millis());
        if now >= began + PERIOD_MS
            && self.lanes.period_began.compare_exchange(began, now, Relaxed, Relaxed).is_ok()
        {
            self.end_period(now, now - began);
        }
        let choose = || self.lane_of(home, cache.shard() & (self.lanes.count() - 1));
        let lane = choose();
        if lane.pool.taken() >= lane.least_taken.get() {
            return lane;
        }
        // A peak is ending, and its survivors should not be spread over more lanes than they can pay for.
        self.set_lanes_for(Traffic { threads: 0, rate: CALM, largest: self.lanes.largest.load(Relaxed) });
        choose()
    }

    #[cold]
    fn end_period(&'static self, now: u64, millis: u64) {
        let traffic = self.collect_trips(millis);
        let was_crowded = self.lanes.was_crowded();
        if traffic.rate >= CROWDED {
            self.lanes.crowded_at.store(now, Relaxed);
        }
        // Lanes are for a crowd that repeats have not dispersed.
        if self.lanes.is_in_use(1) || was_crowded && traffic.rate >= CROWDED {
            self.lanes.largest.store(traffic.largest, Relaxed);
            self.set_lanes_for(traffic);
        }
    }

    #[cold]
    fn set_lanes_for(&'static self, traffic: Traffic) {
        let live = self.homes().map(|home| home.pool.handed_out()).sum::<usize>() / self.slab_homes().count();
        let is_registered = self.zones().any(|zone| zone.lock().is_registered());
        self.set_lanes(self.lanes.count_for(traffic, live, is_registered));
    }

    fn collect_trips(&self, millis: u64) -> Traffic {
        let (mut traffic, mut total, mut busiest) = (Traffic::default(), 0usize, 0);
        for Trips { made, counted, largest } in self.threads.all().map(|cache| &cache.trips) {
            // If this thread has been held up for a whole period, another may have counted past it.
            let made = made.get();
            let trips = made.saturating_sub(counted.get());
            if trips != 0 {
                counted.set(made);
                (total, busiest) = (total.saturating_add(trips), busiest.max(trips));
                traffic.threads += 1;
                traffic.largest = traffic.largest.max(largest.get() * UNIT);
                largest.set(0);
            }
        }
        Traffic { rate: (total - busiest) / millis as usize, ..traffic }
    }

    fn set_lanes(&'static self, count: usize) {
        let change = |before| (before != FORBIDDEN).then_some(count);
        let Ok(before) = self.lanes.count.fetch_update(Relaxed, Relaxed, change) else { return };
        let count = self.lanes.count();
        for home in self.homes() {
            home.pool.count_loosely(home.lane != 0 && home.lane < count);
            let half = home.pool.taken() / 2;
            home.least_taken.set(if count > 1 && half >= LEAST_WATCHED { half } else { 0 });
        }
        if count < before {
            // The caches may have blocks of the lanes that have ended.
            self.sweep();
        }
    }

    /// From now on, there is one lane.
    pub(super) fn forbid_lanes(&'static self) {
        self.set_lanes(FORBIDDEN);
    }

    /// Sees to it that repeats which a thread has just begun to keep come back if it falls idle.
    pub(super) fn watch_repeats(&self) {
        if !UPKEEP.is_running() && !self.lanes.needs_alarm() {
            self.lanes.repeats_due.store(clock::millis() + REPEATS_STAY_MS, Relaxed);
            self.tables.zones.announce_work();
        }
    }

    /// Takes back the repeats, if it is time. Call it with no lock held.
    pub(super) fn sweep_repeats_if_due(&'static self) {
        let due = self.lanes.repeats_due.load(Relaxed);
        if due == 0 {
            return;
        }
        let now = clock::millis();
        if now >= due && self.lanes.repeats_due.compare_exchange(due, 0, Relaxed, Relaxed).is_ok() {
            if now >= self.lanes.crowded_at.load(Relaxed) + CROWD_MEMORY_MS {
                self.lanes.crowded_at.store(0, Relaxed);
            }
            self.sweep();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CROWD: Traffic = Traffic { threads: 64, rate: 1000, largest: MIB };

    fn lanes(count: usize, cpus: usize) -> Lanes {
        Lanes { count: count.into(), ..Lanes::new(true, cpus) }
    }

    #[test]
    fn lanes_never_cost_more_than_the_promise_has_room_for() {
        for (live, largest) in
            (0..4096).step_by(7).flat_map(|live| [1, 3, 16].map(|it| (live * MIB, it * MIB)))
        {
            for (before, is_registered) in [(1, false), (8, false), (1, true), (8, true)] {
                let count = lanes(before, 64).count_for(Traffic { largest, ..CROWD }, live, is_registered);
                assert!(count.is_power_of_two() && (count - 1) * 8 * largest <= 16 * MIB + live / 4);
            }
        }
    }

    #[test]
    fn traffic_that_hovers_about_a_threshold_does_not_keep_changing_lanes() {
        for live in (0..1024).map(|live| live * MIB) {
            let count = lanes(1, 64).count_for(CROWD, live, true);
            let lull = Traffic { rate: CROWDED / 2, threads: 2, ..CROWD };
            assert_eq!(lanes(count, 64).count_for(lull, live * 3 / 4, true), count);
        }
    }

    #[test]
    fn trips_that_another_thread_has_counted_already_are_not_counted_again() {
        rdma_heap_test_support::alone().run(|| {
            let global = crate::start::heap().unwrap();
            let work = || crate::raw::alloc(std::alloc::Layout::new::<[u8; MIB]>(), false).is_ok();
            assert!(work() && std::thread::spawn(work).join().unwrap());
            assert_ne!(global.threads.all().count(), 0);
            global.threads.all().for_each(|cache| cache.trips.counted.set(cache.trips.made.get() + 1));
            assert_eq!(global.collect_trips(PERIOD_MS).threads, 0);
        });
    }

    #[test]
    fn a_registered_heap_has_lanes_only_on_many_cpus() {
        let counts = [1, 2, 7, 8, 16, 64].map(|cpus| lanes(1, cpus).count_for(CROWD, 4096 * MIB, true));
        assert_eq!(counts, [1, 1, 1, 2, 4, 8]);
    }
}
