//! A pool and its shards against a model, with registrations coming and going, while everything that is not a live block is
//! overwritten with noise, as a confused NIC or a hostile peer might do.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::os::fork::Process;
use crate::os::{Mapped, memory};
use crate::settings::Pages;
use crate::size::{GIB, KIB, MIB};
use crate::space::{GRAIN, PageSource};

static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    let tables = Tables::new(Some(4 * GIB), None, None).unwrap();
    tables.budget.allow_for_cpus(8);
    tables
});
static ZONES: LazyLock<Zones> = LazyLock::new(|| Zones::new(&TABLES));
static SHARD_LIST: LazyLock<ShardList> = LazyLock::new(|| ShardList::new(3));

#[derive(Clone, Debug)]
enum Step {
    Alloc {
        size: usize,
        align: usize,
        count: usize,
        tidy: bool,
    },
    Free {
        which: usize,
        count: usize,
    },
    Resize {
        which: usize,
        size: usize,
    },
    /// Registers a block, widened to at most this many grains.
    Register {
        which: usize,
        most: usize,
    },
    /// Ends the registrations that are empty.
    Withdraw,
    Release,
    /// Goes on as a thread that has another shard.
    MoveTo(u8),
    EmptyShards,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![8 => 1..256usize, 8 => 1..40 * KIB, 4 => 1..300 * KIB, 3 => 1..3 * MIB, 1 => 1..20 * MIB];
    let align = prop_oneof![4 => 0..5u32, 1 => 0..23u32].prop_map(|shift| 1usize << shift);
    let which = any::<usize>;
    prop_oneof![
        10 => (size(), align, 1..200usize, 0..4).prop_map(|(size, align, count, tidy)| {
            Step::Alloc { size, align, count: count.min(1 + 2 * MIB / size.max(align)), tidy: tidy != 0 }
        }),
        8 => (which(), 1..300usize).prop_map(|(which, count)| Step::Free { which, count }),
        4 => (which(), size()).prop_map(|(which, size)| Step::Resize { which, size: size + 32 * KIB }),
        4 => (which(), 1..10usize).prop_map(|(which, most)| Step::Register { which, most }),
        1 => Just(Step::Withdraw),
        2 => Just(Step::Release),
        3 => (0..3u8).prop_map(Step::MoveTo),
        1 => Just(Step::EmptyShards),
    ]
}

fn bytes(range: Range<usize>) -> &'static mut [u8] {
    // SAFETY: the tests pass only ranges of their own zones, and keep no two slices at once.
    unsafe { std::slice::from_raw_parts_mut(memory::pointer(range.start), range.len()) }
}

fn holds(range: Range<usize>, value: u8) -> bool {
    bytes(range).chunks(UNIT).all(|chunk| chunk == &[value; UNIT][..chunk.len()])
}

/// A registration, and the grains in which it would be the key of every block.
struct Registered {
    _pin: Pin,
    grains: Range<usize>,
    served: Range<usize>,
}

struct Model {
    shards: Mapped<Shards>,
    zone: &'static Zone,
    /// Whether free memory is overwritten. If not, large blocks are asked for zeroed instead.
    noisy: bool,
    live: BTreeMap<usize, (Layout, u8)>,
    registered: Vec<Registered>,
    stamp: u8,
}

impl Model {
    fn new(noisy: bool) -> Self {
        // One kind has the pages of `malloc`, and keeps its slabs apart.
        let source = PageSource {
            pages: if noisy { Pages::Auto } else { Pages::Base },
            numa_node: None,
            is_limited: false,
        };
        let slabs = if noisy { SlabGrains::Shared } else { SlabGrains::Apart };
        let policy =
            Policy { slabs, is_sparing_of_pages: !noisy, ..Policy::new(User::Home, Purpose::Local, source) };
        let zone = ZONES.create(policy).unwrap();
        zone.grow_permanent(Growth { fit: Fit { units: 1, align: 1 }, wanted: GRAIN, offset: None }).unwrap();
        Self {
            shards: Shards::new(Pool::in_zone(zone), &SHARD_LIST).unwrap(),
            zone,
            noisy,
            live: BTreeMap::new(),
            registered: Vec::new(),
            stamp: 0,
        }
    }

    fn alloc(&mut self, layout: Layout, tidy: bool) {
        let class = Class::of(layout.size(), layout.align());
        let placing = if tidy { Placing::Tidy } else { Placing::Anywhere };
        let want = Want::new(class.map_or(Fit::block(layout), Fit::slab), placing);
        let hand_out = |extent: Range<usize>| {
            let spare = (extent.len() * UNIT - layout.size()).min(usize::from(self.stamp) * 1000);
            let block = Large { extent, units: want.fit.units, lead: spare & !(layout.align().max(64) - 1) };
            // SAFETY: the extent has just been taken, for these units.
            unsafe { self.shards.pool.hand_out(&block, if self.noisy { 0 } else { layout.size() }) }
        };
        let take = || match class {
            Some(class) => self.shards.take_small(class, placing, || true),
            None => self.shards.take_extent(&want, || true).map(hand_out),
        };
        let address = take().unwrap_or_else(|| {
            self.zone
                .grow(&self.zone.reshape(), Growth { fit: want.fit, wanted: 2 * GRAIN, offset: None })
                .unwrap();
            take().expect("the zone grew to fit it")
        });
        assert!(address.is_multiple_of(layout.align()));
        assert!(!TABLES.is_draining(address), "a new block is in a grain that is draining");
        let is_zeroed = class.is_none() && !self.noisy;
        assert!(!is_zeroed || holds(address..address + layout.size(), 0), "a zeroed block is not zero");
        self.record(address, layout);
    }

    fn record(&mut self, address: usize, layout: Layout) {
        let end = address + layout.size();
        let before = self.live.range(..end).next_back();
        assert!(
            before.is_none_or(|(start, (layout, _))| start + layout.size() <= address),
            "two blocks overlap"
        );
        let found = TABLES.identify(address).unwrap();
        assert!(found.size >= layout.size() && found.owner == Owner::Global);
        assert_eq!(TABLES.identify(address + 8), Err(Misuse::NotABlock));
        self.stamp = self.stamp % 100 + 1;
        bytes(address..end).fill(self.stamp);
        self.live.insert(address, (layout, self.stamp));
    }

    fn choose(&self, which: usize) -> Option<usize> {
        self.live.keys().nth(which.checked_rem(self.live.len())?).copied()
    }

    fn forget(&mut self, which: usize) -> Option<(usize, Layout, u8)> {
        let (address, (layout, stamp)) = self.live.remove_entry(&self.choose(which)?)?;
        assert!(holds(address..address + layout.size(), stamp), "a live block's contents changed");
        Some((address, layout, stamp))
    }

    fn free(&mut self, which: usize) {
        let Some((address, layout, _)) = self.forget(which) else { return };
        // SAFETY: the model had it as live.
        unsafe {
            match Class::of(layout.size(), layout.align()) {
                Some(class) => self.shards.give_small(class, address, || true),
                None if self.shards.try_keep_large(address) => {}
                None => self.shards.give_large(address, || true),
            }
        }
        let drains = self.zone.drains();
        self.zone.settle();
        if self.zone.drains() != drains {
            self.shards.empty();
        }
    }

    fn resize(&mut self, which: usize, size: usize) {
        let Some((address, mut layout, stamp)) = self.forget(which) else { return };
        let resize = |block: Large| {
            self.shards.make_room_after(&block.extent);
            // SAFETY: the model had it as a live block.
            unsafe { self.shards.pool.resize_large(&block, (block.lead + size).div_ceil(UNIT)) }
        };
        if TABLES.large_at(address).is_some_and(resize) {
            assert!(holds(address..address + size.min(layout.size()), stamp));
            layout = Layout::from_size_align(size, layout.align()).unwrap();
        }
        self.record(address, layout);
    }

    /// Registrations may overlap, as those of several devices do.
    fn register(&mut self, which: usize, most: usize) {
        let Some(address) = self.choose(which) else { return };
        let (size, mut zone) = (self.live[&address].0.size(), self.zone.lock());
        let whole = TABLES.space.grains_of(&(address..address + size));
        let block = zone.block_grains(&(address + size / 2..address + size / 2 + 1)).unwrap();
        assert!(block.start <= whole.start && whole.end <= block.end, "a slice does not find its block");
        let grains = zone.widen(&block, most, &(0..usize::MAX));
        assert!(
            grains.start <= block.start && block.end <= grains.end && grains.len() <= most.max(block.len())
        );
        let (served, pin) =
            (zone.covered_whole(&grains, None), zone.pin(grains.clone(), true, Process::current()));
        drop(zone);
        pin.as_ref().unwrap().promote();
        self.registered.push(Registered { _pin: pin.unwrap(), grains, served });
    }

    /// Returns the extents of blocks and slabs.
    fn check(&self) -> Vec<Range<usize>> {
        let registered: Vec<_> = self.registered.iter().map(|it| it.grains.clone()).collect();
        let large: Vec<_> = self.live.keys().filter_map(|&address| TABLES.large_at(address)).collect();
        let (blocks, pieces) =
            (Vec::from_iter(large.iter().map(|it| it.extent.clone())), self.shards.checked_pieces());
        let taken = self.zone.lock().check(&registered, &blocks, &pieces);
        let small =
            self.live.keys().filter_map(|&address| TABLES.identify(address).unwrap().class).map(Class::size);
        assert_eq!(self.shards.handed_out(), small.chain(large.iter().map(|it| it.units * UNIT)).sum());
        for (&address, (layout, _)) in &self.live {
            let block = TABLES.space.grains_of(&(address..address + layout.size()));
            for Registered { grains, served, .. } in &self.registered {
                let is_served = served.start.max(block.start) < served.end.min(block.end);
                assert!(
                    !is_served || grains.start <= block.start && block.end <= grains.end,
                    "a key covers part of a block"
                );
            }
        }
        taken
    }

    /// The start of each free stretch, which is where an allocator would keep its lists.
    fn overwrite_free_bytes(&self, taken: &[Range<usize>], noise: u8) {
        let is_ours = |address| TABLES.zone_at(address).is_some_and(|zone| std::ptr::eq(zone, self.zone));
        let after_blocks = self.live.iter().map(|(address, (layout, _))| address + layout.size());
        let edges = taken.iter().flat_map(|it| [TABLES.address(it.start), TABLES.address(it.end)]);
        for start in after_blocks.chain(edges).filter(|&start| is_ours(start)) {
            let next = self.live.range(start..).next().map_or(usize::MAX, |(&next, _)| next);
            bytes(start..next.min((start + 1).next_multiple_of(GRAIN)).min(start + 256 * KIB)).fill(noise);
        }
    }

    fn run(steps: Vec<Step>, noisy: bool) {
        let mut model = Self::new(noisy);
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Alloc { size, align, count, tidy } => {
                    (0..count).for_each(|_| model.alloc(Layout::from_size_align(size, align).unwrap(), tidy))
                }
                Step::Free { which, count } => {
                    (0..count).for_each(|n| model.free(which / 2 + n * (which % 3)))
                }
                Step::Resize { which, size } => model.resize(which, size),
                Step::Register { which, most } => model.register(which, most),
                Step::Withdraw => {
                    model.registered.retain(|it| model.zone.lock().empty_until(&it.grains).is_none())
                }
                Step::Release => model.zone.release(Urgency::All),
                Step::MoveTo(shard) => Shards::choose(shard),
                Step::EmptyShards => model.shards.empty(),
            }
            let taken = model.check();
            if noisy {
                model.overwrite_free_bytes(&taken, 128 | (number * 37) as u8);
            }
        }
        while !model.live.is_empty() {
            model.free(0);
        }
        model.registered.clear();
        model.shards.empty();
        assert_eq!((model.check(), model.shards.pool.taken()), (vec![], 0));
        model.zone.close();
        model.zone.release(Urgency::All);
        assert_eq!((model.check(), model.zone.held()), (vec![], 0));
        ZONES.abandon(model.zone);
    }
}

proptest! {
    #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

    #[test]
    fn blocks_survive_noise_in_the_free_bytes(steps in prop::collection::vec(step(), 1..100)) {
        Model::run(steps, true);
    }

    #[test]
    fn zeroed_extents_are_zero_through_reuse_and_purges(steps in prop::collection::vec(step(), 1..140)) {
        Model::run(steps, false);
    }
}
