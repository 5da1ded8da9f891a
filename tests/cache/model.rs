//! Random sequences of mapping, unmapping, registering, releasing and evicting, against real pins.
//!
//! The model is what the CPU sees: after every step, each key that is held must read the same.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};
use rdma_heap::io_uring::Ring;
use rdma_heap::{Access, CacheMode, RawGuard, RegistrationCache, Source, SourceGuard};

use crate::support::*;

const PAGES: usize = 8;
const MAX_ENTRIES: usize = 3;
const MAX_PAGES: usize = 6;

#[derive(Clone, Debug)]
enum Step {
    MapOver(Range<usize>, bool),
    UnmapAndMap(Range<usize>),
    Discard(Range<usize>),
    Move(usize, usize),
    Borrow(Range<usize>, bool),
    Raw(Range<usize>, Access),
    Release(Index),
    Forget(Index),
    Invalidate(Range<usize>),
    Flush,
    /// Another cache registers these pages, and so shares their watch.
    Share(Range<usize>),
    /// It gives its entries up, which ends every watch that ours do not need.
    FlushOther,
}

fn step() -> impl Strategy<Value = Step> {
    let range = || (0..PAGES, 1..4usize).prop_map(|(start, len)| start..PAGES.min(start + len));
    let access = prop::sample::select(&[Access::LOCAL_READ, Access::LOCAL_WRITE, Access::REMOTE_READ][..]);
    prop_oneof![
        2 => (range(), prop::bool::weighted(0.3)).prop_map(|(range, shared)| Step::MapOver(range, shared)),
        2 => range().prop_map(Step::UnmapAndMap),
        2 => range().prop_map(Step::Discard),
        1 => (0..PAGES, 1..PAGES).prop_map(|(from, by)| Step::Move(from, (from + by) % PAGES)),
        8 => (range(), prop::bool::weighted(0.3)).prop_map(|(range, hold)| Step::Borrow(range, hold)),
        2 => (range(), access).prop_map(|(range, access)| Step::Raw(range, access)),
        5 => any::<Index>().prop_map(Step::Release),
        1 => any::<Index>().prop_map(Step::Forget),
        1 => range().prop_map(Step::Invalidate),
        1 => Just(Step::Flush),
        1 => range().prop_map(Step::Share),
        3 => Just(Step::FlushOther),
    ]
}

enum Guard<'a> {
    Borrowed(SourceGuard<'a, Ring>),
    Raw(RawGuard<'a, Ring>),
}

impl Guard<'_> {
    fn source(&self) -> Source<'_, u16> {
        match self {
            Self::Borrowed(guard) => guard.source(),
            Self::Raw(guard) => guard.source(),
        }
    }
}

struct World<'a> {
    cache: &'a RegistrationCache<Ring>,
    other: RegistrationCache<Ring>,
    pages: Pages,
    held: Vec<(Range<usize>, Guard<'a>)>,
    forgotten: usize,
    calls: u64,
}

impl<'a> World<'a> {
    /// Pages may go only once their guards have.
    fn vacate(&mut self, range: &Range<usize>) -> &mut Pages {
        self.held.retain(|(held, _)| held.end <= range.start || range.end <= held.start);
        &mut self.pages
    }

    fn borrow(&mut self, range: &Range<usize>) -> Guard<'a> {
        self.calls += 1;
        let start = self.pages.at(range.start);
        // SAFETY: `vacate` drops the guard before the pages go, and the guard keeps only the address.
        Guard::Borrowed(
            self.cache.register(unsafe { std::slice::from_raw_parts(start, range.len() * page()) }).unwrap(),
        )
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::MapOver(range, true) => self.vacate(&range).map_over(range, libc::MAP_SHARED),
            Step::MapOver(range, false) => self.vacate(&range).map_over(range, libc::MAP_PRIVATE),
            Step::UnmapAndMap(range) => self.vacate(&range).unmap_and_map(range),
            Step::Discard(range) => self.vacate(&range).advise(range, libc::MADV_DONTNEED),
            Step::Move(from, to) => {
                self.vacate(&(from..from + 1));
                self.vacate(&(to..to + 1)).move_page(from, to, 0);
            }
            Step::Borrow(range, _) => {
                let guard = self.borrow(&range);
                self.held.push((range, guard));
            }
            Step::Raw(range, access) => {
                self.calls += 1;
                // SAFETY: `vacate` drops the guard before the pages go, and there is no peer.
                let guard = unsafe {
                    self.cache.register_raw(self.pages.at(range.start), range.len() * page(), access)
                };
                self.held.push((range, Guard::Raw(guard.unwrap())));
            }
            Step::Release(_) | Step::Forget(_) if self.held.is_empty() => {}
            Step::Release(index) => drop(self.held.remove(index.index(self.held.len()))),
            // Only a borrow may be forgotten: a raw guard's promise would then last for ever.
            Step::Forget(index) => {
                if let (_, Guard::Borrowed(guard)) = self.held.remove(index.index(self.held.len())) {
                    std::mem::forget(guard);
                    self.forgotten += 1;
                }
            }
            Step::Invalidate(range) => {
                self.cache.invalidate(self.pages.at(range.start), range.len() * page())
            }
            Step::Flush => {
                self.cache.flush();
                assert_eq!(self.cache.stats().entries, self.cache.stats().held);
            }
            Step::Share(range) => drop(self.other.register(self.pages.part(range)).unwrap()),
            Step::FlushOther => self.other.flush(),
        }
    }

    fn check(&mut self, pins: &mut Pins, stamp: u64) {
        for (range, guard) in &self.held {
            for index in range.clone() {
                // SAFETY: the page is mapped, and no reference to it is in use.
                unsafe { self.pages.at(index).cast::<u64>().write(stamp) };
                assert_eq!(pins.peek(guard.source(), (index - range.start) * page()), stamp, "a stale key");
            }
        }
        let stats = self.cache.stats();
        let most_idle = if stats.mode == CacheMode::Watching { MAX_ENTRIES } else { 0 };
        assert!(
            stats.entries - stats.held <= most_idle && stats.held <= self.held.len() + self.forgotten,
            "{stats:?}"
        );
        assert!(stats.held != 0 || stats.bytes <= MAX_PAGES * page(), "{stats:?}");
        assert_eq!(stats.hits + stats.misses, self.calls);
    }
}

#[test]
fn every_held_key_reads_what_the_cpu_wrote() {
    alone_in(&[Setup::Malloc, Setup::Heap, Setup::OrdinaryUser, Setup::Seccomp], |setup| {
        let state = std::cell::RefCell::new((Pins::new(), [0; 3]));
        let config = ProptestConfig {
            cases: 96,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..Default::default()
        };
        let outcome = TestRunner::new(config).run(&prop::collection::vec(step(), 0..96), |steps| {
            let (pins, totals) = &mut *state.borrow_mut();
            let pinned = pins.pinned();
            let caps = watching().max_entries(MAX_ENTRIES).max_bytes(MAX_PAGES * page());
            let (cache, other) = (caps.clone().build(&pins.nic).unwrap(), caps.build(&pins.nic).unwrap());
            let mut world = World {
                cache: &cache,
                other,
                pages: Pages::new(PAGES),
                held: Vec::new(),
                forgotten: 0,
                calls: 0,
            };
            for (stamp, step) in (1..).zip(steps) {
                let release_at_once = matches!(step, Step::Borrow(_, false));
                world.take(step);
                world.check(pins, stamp);
                world.held.pop_if(|_| release_at_once);
            }
            let stats = cache.stats();
            *totals = [totals[0] + stats.hits, totals[1] + stats.evictions, totals[2] + stats.invalidations];
            world.held.clear();
            let pages = std::mem::replace(&mut world.pages, Pages::new(1));
            drop(world);
            drop(cache);
            prop_assert_eq!(watched_mappings(), 0, "a watch outlasted every cache");
            drop(pages);
            prop_assert_eq!(pins.pinned(), pinned);
            Ok(())
        });
        outcome.unwrap();
        let totals = state.borrow().1;
        assert!(
            setup == Setup::Seccomp || totals.iter().all(|&total| total > 50),
            "too little happened: {totals:?}"
        );
    });
}
