//! Homes: the pools that the global heap is made of.
//!
//! There is one *main* home, which has the first region. On a machine with several NUMA nodes, a thread that is
//! bound to one node has that node's home instead. The kernel puts a page on the node that touches it first, so
//! a block that always goes back to its home is always used again on its own node. Nor do threads of different
//! nodes then share a lock. Each of these homes may have [lanes](super::lanes), which are homes with no slabs.
//!
//! A thread's cache takes only small blocks whose grain has its home's *tag*. That is a hint: whatever leaves a
//! cache goes to the pool of its zone.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use super::Global;
use super::depot::Depot;
use super::lanes::MOST_LANES;
use crate::os::fork::{self, Phase};
use crate::os::numa::Binding;
use crate::os::{Lock, RelaxedUsize, pages};
use crate::pool::{self, Class, Policy, Pool, Reshaping, Zone};

/// Nodes whose numbers are this far apart share a home.
const NODES: usize = 16;

/// The homes after the main one, in the order in which they were made. They are not in [`Global`], so that those
/// which are never made take no memory.
static OTHERS: [OnceLock<Home>; 80] = [const { OnceLock::new() }; _];

pub(crate) struct Home {
    pub(crate) pool: Pool,
    pub(crate) zone: &'static Zone,
    pub(super) depot: Depot,
    /// The zone's count of drains at the last sweep.
    pub(super) swept_drains: RelaxedUsize,
    /// 0 for the main home, and otherwise its place in [`OTHERS`] plus one.
    pub(super) number: u8,
    pub(super) tag: u8,
    /// It is this lane of the home with the number `parent`. A home that has slabs is its own lane 0.
    pub(super) lane: usize,
    pub(super) parent: u8,
    /// If its pool has less taken than this, there may be too many lanes.
    pub(super) least_taken: RelaxedUsize,
    /// The number of each of its other lanes, or 0 until that is made.
    lanes: [AtomicU8; MOST_LANES],
}

impl Home {
    pub(super) fn new(zone: &'static Zone, depot: Depot, number: u8) -> Self {
        zone.label.set(number);
        Self {
            pool: Pool::in_zone(zone),
            zone,
            depot,
            swept_drains: RelaxedUsize::default(),
            number,
            tag: zone.lock().policy.tag,
            lane: 0,
            parent: number,
            least_taken: RelaxedUsize::default(),
            lanes: <_>::default(),
        }
    }
}

/// Which threads have a node's home, and the making of homes.
pub(super) struct Nodes {
    are_used: AtomicBool,
    have_homes: AtomicBool,
    /// The digest and the node of the binding that the heap began under. Those threads have the main home.
    first: (u64, Option<u32>),
    /// The number of each node's home, or 0 until that is made.
    numbers: [AtomicU8; NODES],
    /// How many of [`OTHERS`] have been made.
    made: AtomicUsize,
    making: Lock<()>,
}

impl Nodes {
    /// `may_be_used` is false for a heap that must stay in one piece.
    pub(super) fn new(may_be_used: bool) -> Self {
        let binding = (may_be_used && pages::has_several_nodes()).then(Binding::current);
        Self {
            are_used: binding.is_some().into(),
            have_homes: false.into(),
            first: binding.map_or((0, None), |binding| (binding.digest(), binding.only_node())),
            numbers: <_>::default(),
            made: 0.into(),
            making: Lock::new(()),
        }
    }

    #[inline]
    pub(super) fn are_used(&self) -> bool {
        self.are_used.load(Relaxed)
    }

    /// Whether any home but the main one has slabs.
    #[inline]
    pub(super) fn have_homes(&self) -> bool {
        self.have_homes.load(Relaxed)
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.making);
    }
}

impl Global {
    #[inline]
    pub(super) fn has_one_home(&self) -> bool {
        self.nodes.made.load(Relaxed) == 0
    }

    #[inline]
    pub(super) fn homes(&self) -> impl Iterator<Item = &Home> {
        // Acquire: pairs with `make_home`.
        let others = OTHERS.iter().take(self.nodes.made.load(Acquire)).filter_map(OnceLock::get);
        std::iter::once(&self.main).chain(others.map(|home| home as &Home))
    }

    /// The main home, and those of the nodes.
    pub(super) fn slab_homes(&self) -> impl Iterator<Item = &Home> {
        self.homes().filter(|home| home.lane == 0)
    }

    #[inline]
    pub(super) fn home_numbered(&self, number: u8) -> &Home {
        OTHERS.get(usize::from(number).wrapping_sub(1)).and_then(OnceLock::get).unwrap_or(&self.main)
    }

    /// The home of a live block that is not one of the essentials.
    #[inline]
    pub(crate) fn home_of(&self, block: usize) -> &Home {
        if self.has_one_home() {
            return &self.main;
        }
        self.home_numbered(self.tables.zone_at(block).map_or(0, |zone| zone.label.get()))
    }

    /// Calls `each` with the runs of `blocks` that have one home.
    #[inline]
    pub(super) fn by_home(&self, blocks: &[usize], mut each: impl FnMut(&Home, &[usize])) {
        if !self.nodes.have_homes() {
            return each(&self.main, blocks);
        }
        for run in blocks.chunk_by(|&a, &b| ptr::eq(self.home_of(a), self.home_of(b))) {
            each(self.home_of(run[0]), run);
        }
    }

    /// Gives blocks that were in a cache back to their slabs.
    ///
    /// # Safety
    /// They are of this class, came from any of the homes, and are unused.
    pub(super) unsafe fn give_blocks(&self, class: Class, blocks: &[usize]) {
        // SAFETY: each run goes to the pool of its own zone, and the caller gives the blocks up.
        self.by_home(blocks, |home, run| unsafe { home.pool.give_blocks(class, run) });
    }

    /// # Safety
    /// The extent came from any of the homes, and is unused.
    pub(super) unsafe fn give_extent(&self, block: usize) {
        // SAFETY: it goes to the pool of its own zone, and the caller gives it up.
        unsafe { self.home_of(block).pool.give_extent(block) }
    }

    /// The home of the calling thread, which has this binding. Call it with no lock held.
    pub(super) fn home_for(&self, binding: &Binding) -> &Home {
        if binding.digest() == self.nodes.first.0 {
            return &self.main;
        }
        let Some(node) = binding.only_node().filter(|&node| Some(node) != self.nodes.first.1) else {
            return &self.main;
        };
        let place = node as usize % NODES;
        let entry = &self.nodes.numbers[place];
        if entry.load(Acquire) == 0 {
            let tag = pool::tag_for(place as u8 + 1);
            self.make_home(entry, None, |policy| Policy { tag, ..policy });
        }
        // Acquire, here and above: pairs with `make_home`.
        self.home_numbered(entry.load(Acquire))
    }

    /// One of a home's lanes, or the home itself if that cannot be made. Call it with no lock held.
    pub(super) fn lane_of(&'static self, home: &'static Home, lane: usize) -> &'static Home {
        let entry = &home.lanes[lane];
        // The last places are kept for nodes.
        if lane != 0 && entry.load(Acquire) == 0 && self.nodes.made.load(Relaxed) + NODES < OTHERS.len() {
            self.make_home(entry, Some((home, lane)), |policy| Policy { has_slack: false, ..policy });
        }
        // Acquire, here and above: pairs with `make_home`.
        match entry.load(Acquire) {
            0 => home,
            number => self.home_numbered(number),
        }
    }

    /// Makes a home and writes its number to `entry`, unless another thread does first, or it cannot be done now.
    #[cold]
    fn make_home(&self, entry: &AtomicU8, lane_of: Option<(&Home, usize)>, adapt: impl Fn(Policy) -> Policy) {
        thread_local! {
            static IS_MAKING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
        }
        // A fork takes the list of zones before any `reshaping`, and would not hold the locks of a zone that one of its
        // handlers made.
        if Reshaping::is_held() || fork::is_under_way() {
            return;
        }
        // Both calls may map memory, and another library's hook on that may allocate. So the lock comes afterwards.
        if IS_MAKING.replace(true) {
            return;
        }
        let policy = adapt(Policy { sets_aside: false, ..self.main.zone.lock().policy });
        let depot = Depot::new(if lane_of.is_some() { 1 } else { self.main.depot.shards() }).ok();
        let zone = depot.as_ref().and_then(|_| Zone::create(self.tables, policy).ok());
        IS_MAKING.set(false);
        let (Some(depot), Some(zone)) = (depot, zone) else { return };

        let making = self.nodes.making.lock();
        let made = self.nodes.made.load(Relaxed);
        let Some(place) = OTHERS.get(made).filter(|_| entry.load(Relaxed) == 0) else {
            drop(making);
            zone.close();
            return zone.abandon();
        };
        let mut home = Home::new(zone, depot, made as u8 + 1);
        match lane_of {
            Some((parent, lane)) => (home.parent, home.lane) = (parent.number, lane),
            None => self.nodes.have_homes.store(true, Relaxed),
        }
        _ = place.set(home);
        // Release: whoever sees either of these sees the home.
        self.nodes.made.store(made + 1, Release);
        entry.store(made as u8 + 1, Release);
    }

    /// From now on, every block comes from the main home, a profile's samples included.
    pub(crate) fn use_main_home_only(&'static self) {
        self.samples_in_place.store(true, Relaxed);
        self.forbid_lanes();
        if self.nodes.are_used.swap(false, Relaxed) && self.nodes.have_homes() {
            self.sweep();
        }
    }
}
