//! Homes: the pools that the global heap is made of.
//!
//! There is one *main* home, which has the first region. On a machine with several NUMA nodes, a thread that is
//! bound to one node has that node's home instead. The kernel puts a page on the node that touches it first, so
//! a block that always goes back to its home is always used again on its own node. Nor do threads of different
//! nodes then share a lock.

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Global;
use crate::os::fork::{self, Phase};
use crate::os::numa::Binding;
use crate::os::{Lock, Mapped, RelaxedUsize, pages};
use crate::pool::{Class, Pool, Reshaping, ShardList, Shards, Zone};
use crate::space::Failure;

/// Nodes whose numbers are this far apart share a home.
const NODES: usize = 16;

pub(crate) struct Home {
    pub(crate) shards: Mapped<Shards>,
    pub(crate) zone: &'static Zone,
    /// The zone's count of drains at the last sweep.
    pub(super) swept_drains: RelaxedUsize,
    /// 0 for the main home, and otherwise its place among the nodes' plus one.
    pub(super) number: u8,
}

impl Home {
    pub(super) fn new(zone: &'static Zone, list: &'static ShardList, number: u8) -> Result<Self, Failure> {
        zone.label.set(number);
        let shards = Shards::new(Pool::in_zone(zone), list).map_err(Failure::SideTables)?;
        Ok(Self { shards, zone, swept_drains: RelaxedUsize::default(), number })
    }
}

/// Which threads have a node's home, and the making of homes.
pub(super) struct Nodes {
    are_used: AtomicBool,
    /// Relaxed: it is set before any block of such a home is handed out.
    have_homes: AtomicBool,
    /// The digest and the node of the binding that the heap began under. Those threads have the main home.
    first: (u64, Option<u32>),
    homes: [OnceLock<Home>; NODES],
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
            homes: <_>::default(),
            making: Lock::new(()),
        }
    }

    #[inline]
    pub(super) fn are_used(&self) -> bool {
        self.are_used.load(Relaxed)
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.making);
    }
}

impl Global {
    pub(super) fn homes(&self) -> impl Iterator<Item = &Home> {
        std::iter::once(&self.main).chain(self.nodes.homes.iter().filter_map(OnceLock::get))
    }

    #[inline]
    pub(super) fn home_numbered(&self, number: u8) -> &Home {
        self.nodes
            .homes
            .get(usize::from(number).wrapping_sub(1))
            .and_then(OnceLock::get)
            .unwrap_or(&self.main)
    }

    /// The home of a live block that is not one of the essentials.
    #[inline]
    pub(crate) fn home_of(&self, block: usize) -> &Home {
        if !self.nodes.have_homes.load(Relaxed) {
            return &self.main;
        }
        self.home_numbered(self.tables.zone_at(block).map_or(0, |zone| zone.label.get()))
    }

    #[inline]
    pub(super) fn is_essential(&self, block: usize) -> bool {
        self.tables.zone_at(block).is_some_and(|zone| ptr::eq(zone, self.essential_zone))
    }

    /// The pool of a live block of the global allocator's.
    pub(super) fn pool_of(&self, block: usize) -> &Pool {
        if self.is_essential(block) { &self.essentials } else { &self.home_of(block).shards.pool }
    }

    /// Calls `each` with the runs of `blocks` that have one home. A thread that has moved may have some of several.
    #[inline]
    pub(super) fn by_home(&self, blocks: &[usize], mut each: impl FnMut(&Home, &[usize])) {
        if !self.nodes.have_homes.load(Relaxed) {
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
        self.by_home(blocks, |home, run| unsafe { home.shards.pool.give_blocks(class, run) });
    }

    /// The home of the calling thread, which has this binding. Call it with no lock held.
    pub(super) fn home_for(&self, binding: &Binding) -> &Home {
        let (first_digest, first_node) = self.nodes.first;
        let node =
            binding.only_node().filter(|&node| binding.digest() != first_digest && Some(node) != first_node);
        let Some(place) = node.map(|node| node as usize % NODES) else { return &self.main };
        if self.nodes.homes[place].get().is_none() {
            self.make_home(place);
        }
        self.home_numbered(place as u8 + 1)
    }

    /// Makes a node's home, unless another thread does first, or it cannot be done now.
    #[cold]
    fn make_home(&self, place: usize) {
        // A fork takes the list of zones before any `reshaping`, and would not hold the locks of a zone that one of its
        // handlers made.
        if Reshaping::is_held() || fork::is_under_way() {
            return;
        }
        // Another library's hook on `mmap` may allocate. That finds the binding noted, and does not come here again.
        let policy = self.main.zone.lock().policy;
        let home =
            self.zones.create(policy).and_then(|zone| Home::new(zone, self.shard_list, place as u8 + 1));
        let Ok(home) = home else { return };
        let making = self.nodes.making.lock();
        self.nodes.have_homes.store(true, Relaxed);
        let unused = self.nodes.homes[place].set(home);
        drop(making);
        if let Err(Home { zone, .. }) = unused {
            zone.close();
            self.zones.abandon(zone);
        }
    }

    /// From now on, every block comes from the main home, and has no padding.
    pub(crate) fn measure_out(&'static self) {
        self.is_measured_out.store(true, Relaxed);
        self.nodes.are_used.store(false, Relaxed);
        // What the caches hold would be used first.
        self.sweep();
    }
}
