//! The process's one general-purpose heap: each thread's stacks, over the shards of one pool, or of a few. See [`home`].
//!
//! Nothing here calls a device, panics, or allocates from itself.

mod cache;
pub(crate) mod fast;
mod gate;
mod growth;
mod home;
mod maintain;
mod realloc;
mod slow;
mod stagger;
mod threads;
mod ticker;
mod watched;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::os::fork::{self, Phase};
use crate::os::{Lock, barrier, limits};
use crate::pool::{Policy, Pool, Purpose, ShardList, SlabGrains, Tables, User, Zone, Zones};
use crate::settings::{Pages, Settings};
use crate::space::{Failure, GRAIN, PageSource, Space};
use crate::watch::{self, Quarantine};
use home::{Home, Nodes};
pub(crate) use maintain::ROUND_MS;
pub(crate) use realloc::move_contents;
use threads::Threads;

/// Under a limit this low, on memory or on pinning it, one grain is a large share of it.
const FEW_GRAINS: usize = 16 * GRAIN;

static GLOBAL: OnceLock<Global> = OnceLock::new();

pub(crate) struct Global {
    pub(crate) settings: Settings,
    pub(crate) tables: &'static Tables,
    pub(crate) zones: Zones,
    pub(crate) shard_list: &'static ShardList,
    pub(crate) main: Home,
    nodes: Nodes,
    pub(crate) first: OnceLock<FirstRegion>,
    /// For this crate's own allocations when the heap is at its limit. See [`Essential`](crate::os::Essential). A
    /// profile's small samples are here too.
    essentials: Pool,
    essential_zone: &'static Zone,
    /// The program has said how much memory it needs, or can have very little. So every block comes from the main home,
    /// a profile's samples included, and none is padded. Relaxed: it guards no data.
    is_measured_out: AtomicBool,
    quarantine: Quarantine,
    threads: Threads,
    sweeping: Lock<()>,
    /// With no upkeep thread, the time from which a slow path makes the next round of maintenance.
    next_round: AtomicU64,
    last_failure: Lock<Option<Failure>>,
}

/// The memory that is never released.
pub(crate) struct FirstRegion {
    pub(crate) range: Range<usize>,
    pub(crate) pages: Pages,
}

impl Global {
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        GLOBAL.get()
    }

    /// Makes the heap, if this is the first call to succeed. The first call's settings hold, and `adapt` may change what
    /// they make its zones like.
    #[cold]
    pub(crate) fn start(
        settings: &Settings,
        adapt: fn(&Settings, &mut Policy),
    ) -> Result<&'static Self, Failure> {
        static SETTINGS: OnceLock<Settings> = OnceLock::new();
        static TABLES: OnceLock<Tables> = OnceLock::new();
        static STARTING: Lock<()> = Lock::new(());
        fork::watch(fork::Layer::Zones, |phase| {
            phase.hold(&STARTING);
            Self::get().inspect(|global| global.zones.hold_outer_locks(phase));
        });
        fork::watch(fork::Layer::Caches, |phase| _ = Self::get().inspect(|global| global.hold_caches(phase)));
        fork::watch(fork::Layer::Global, |phase| _ = Self::get().inspect(|global| global.hold_pools(phase)));
        let _starting = STARTING.lock();
        if let Some(global) = Self::get() {
            return Ok(global);
        }
        let settings = *SETTINGS.get_or_init(|| settings.resolve());
        let tables = match TABLES.get() {
            Some(tables) => tables,
            None => Tables::new(None, settings.base, settings.limit)
                .map(|tables| TABLES.get_or_init(|| tables))?,
        };
        let global = Self::new(settings, tables, adapt)?;
        barrier::prepare();
        watch::start(&settings, tables.space.base()..tables.space.base() + tables.space.size());
        Ok(GLOBAL.get_or_init(|| global))
    }

    fn new(
        settings: Settings,
        tables: &'static Tables,
        adapt: fn(&Settings, &mut Policy),
    ) -> Result<Self, Failure> {
        static SHARD_LIST: OnceLock<ShardList> = OnceLock::new();
        let cpus = limits::cpus();
        let shard_list = SHARD_LIST.get_or_init(|| {
            tables.budget.allow_for_cpus(cpus);
            ShardList::new(cpus)
        });
        let source = PageSource { pages: settings.pages, numa_node: settings.numa_node, is_limited: true };
        let is_cramped = limits::memlock().is_some_and(|limit| limit.soft <= FEW_GRAINS);
        let has_few_grains = is_cramped || settings.limit.is_some_and(|limit| limit <= FEW_GRAINS);
        let mut policy = Policy {
            slabs: if has_few_grains { SlabGrains::Shared } else { SlabGrains::Apart },
            registers_whole: settings.initial.is_some(),
            is_cramped,
            ..Policy::new(User::Home, Purpose::Local, source)
        };
        adapt(&settings, &mut policy);
        let is_measured_out = settings.initial.or(settings.limit).or(settings.pages.hugetlb_size()).is_some();

        let zones = Zones::new(tables);
        let main = Home::new(zones.create(policy)?, shard_list, 0)?;
        let source = PageSource { pages: Pages::Base, numa_node: None, is_limited: false };
        let essential_zone = zones.create(Policy::new(User::Essentials, Purpose::Local, source))?;
        Ok(Self {
            settings,
            tables,
            zones,
            shard_list,
            main,
            // A second zone would cost such a heap its one registration, or a good part of its limit or page pool.
            nodes: Nodes::new(!is_measured_out && !is_cramped && settings.numa_node.is_none()),
            first: OnceLock::new(),
            essentials: Pool::in_zone(essential_zone),
            essential_zone,
            is_measured_out: (is_measured_out || is_cramped && policy.slabs == SlabGrains::Shared).into(),
            quarantine: Quarantine::default(),
            threads: Threads::new(cpus),
            sweeping: Lock::new(()),
            next_round: 0.into(),
            last_failure: Lock::new(None),
        })
    }

    pub(crate) fn space(&self) -> &'static Space {
        &self.tables.space
    }

    pub(crate) fn home_zones(&self) -> impl Iterator<Item = &'static Zone> {
        self.homes().map(|home| home.zone)
    }

    /// Whether the program allocates from the heap itself, or has said that it will. One with only arenas does not.
    pub(crate) fn is_wanted(&self) -> bool {
        self.settings.initial.is_some() || self.first.get().is_some()
    }

    /// The bytes in blocks that the program has. Takes no lock.
    pub(crate) fn in_use(&self) -> usize {
        let in_caches: usize = self.threads.all().map(|cache| cache.stacks.bytes()).sum();
        let handed_out: usize = self.homes().map(|home| home.shards.handed_out()).sum();
        handed_out.saturating_sub(in_caches) + self.essentials.handed_out()
    }

    fn hold_caches(&'static self, phase: Phase) {
        phase.hold(&self.last_failure);
        phase.hold(&self.sweeping);
        self.threads.around_fork(phase);
        self.nodes.around_fork(phase);
        self.shard_list.around_fork(phase);
        if phase.is_child() {
            self.threads.forget_others(self);
        }
    }

    fn hold_pools(&self, phase: Phase) {
        self.homes().for_each(|home| home.shards.pool.around_fork(phase));
        self.essentials.around_fork(phase);
        self.zones.hold_inner_locks(phase);
        watch::around_fork(phase);
    }
}
