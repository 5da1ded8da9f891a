//! Homes: the pools that the global heap is made of.
//!
//! There is one *main* home, which has the first region. On a machine with several NUMA nodes, a thread that is
//! bound to one node has that node's home instead. The kernel puts a page on the node that touches it first, so
//! a block that always goes back to its home is always used again on its own node. Nor do threads of different
//! nodes then share a lock.
//!
//! A thread's cache takes only blocks whose grain has its home's *tag*. That is a hint: whatever leaves a cache
//! goes to the pool of its zone.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::Global;
use super::depot::Depot;
use crate::os::fork::Phase;
use crate::os::numa::Binding;
use crate::os::{Lock, RelaxedUsize, pages};
use crate::pool::{self, Class, Policy, Pool, Zone};
use crate::space::Failure;

/// Nodes whose numbers are this far apart share a home.
const NODES: usize = 16;

/// They are not in [`Global`], so that those which are never made take no memory.
static OF_NODES: [OnceLock<Home>; NODES] = [const { OnceLock::new() }; _];

pub(crate) struct Home {
    pub(crate) pool: Pool,
    pub(crate) zone: &'static Zone,
    pub(super) depot: Depot,
    /// The zone's count of drains at the last sweep.
    pub(super) swept_drains: RelaxedUsize,
    /// 0 for the main home, and otherwise its place in [`OF_NODES`] plus one.
    pub(super) number: u8,
}

impl Home {
    pub(super) fn new(zone: &'static Zone, depot: Depot, number: u8) -> Self {
        Self { pool: Pool::in_zone(zone), zone, depot, swept_drains: RelaxedUsize::default(), number }
    }
}

/// Which threads have a node's home.
pub(super) struct Nodes {
    are_used: AtomicBool,
    /// The digest and the node of the binding that the heap began under. Those threads have the main home.
    first: (u64, Option<u32>),
    /// No home from this place on has been made.
    made: AtomicUsize,
    making: Lock<()>,
}

impl Nodes {
    /// `may_be_used` is false for a heap that must stay in one piece.
    pub(super) fn new(may_be_used: bool) -> Self {
        let binding = (may_be_used && pages::has_several_nodes()).then(Binding::current);
        Self {
            are_used: binding.is_some().into(),
            first: binding.map_or((0, None), |binding| (binding.digest(), binding.only_node())),
            made: 0.into(),
            making: Lock::new(()),
        }
    }

    #[inline]
    pub(super) fn are_used(&self) -> bool {
        self.are_used.load(Relaxed)
    }

    #[inline]
    fn homes(&self) -> impl Iterator<Item = &'static Home> + use<> {
        // Acquire: pairs with `make_home`.
        OF_NODES.iter().take(self.made.load(Acquire)).filter_map(OnceLock::get)
    }

    #[inline]
    pub(super) fn have_homes(&self) -> bool {
        self.made.load(Relaxed) != 0
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.making);
    }
}

impl Global {
    #[inline]
    pub(super) fn homes(&self) -> impl Iterator<Item = &Home> {
        std::iter::once(&self.main).chain(self.nodes.homes().map(|home| home as &Home))
    }

    #[inline]
    pub(super) fn home_numbered(&self, number: u8) -> &Home {
        OF_NODES.get(usize::from(number).wrapping_sub(1)).and_then(OnceLock::get).unwrap_or(&self.main)
    }

    /// The home of a live block that is not one of the essentials.
    #[inline]
    pub(crate) fn home_of(&self, block: usize) -> &Home {
        if !self.nodes.have_homes() {
            return &self.main;
        }
        let zone = self.tables.zone_at(block).unwrap_or(self.main.zone);
        self.nodes.homes().find(|home| ptr::eq(home.zone, zone)).unwrap_or(&self.main)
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
        OF_NODES[place].get().or_else(|| self.make_home(place).ok()).unwrap_or(&self.main)
    }

    #[cold]
    fn make_home(&self, place: usize) -> Result<&'static Home, Failure> {
        let number = place as u8 + 1;
        let policy = Policy { sets_aside: false, tag: pool::tag_for(number), ..self.main.zone.lock().policy };
        // Both may map memory, and another library's hook on that may allocate. So the lock comes afterwards.
        let depot = Depot::new(self.main.depot.shards()).map_err(Failure::SideTables)?;
        let zone = Zone::create(self.tables, policy)?;
        let mut depot = Some(depot);
        let making = self.nodes.making.lock();
        if OF_NODES[place].get().is_none()
            && let Some(depot) = depot.take()
        {
            _ = OF_NODES[place].set(Home::new(zone, depot, number));
            // Release: whoever sees this sees the home.
            self.nodes.made.fetch_max(place + 1, Release);
        }
        drop(making);
        if depot.is_some() {
            zone.close();
            zone.abandon();
        }
        Ok(OF_NODES[place].wait())
    }

    /// From now on, every block comes from the main home, a profile's samples included.
    pub(crate) fn use_main_home_only(&'static self) {
        self.samples_in_place.store(true, Relaxed);
        if self.nodes.are_used.swap(false, Relaxed) && self.nodes.have_homes() {
            self.sweep();
        }
    }
}
