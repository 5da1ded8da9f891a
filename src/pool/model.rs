//! A pool against a model, while everything that is not a live block is overwritten with noise, as
//! a confused NIC or a hostile peer might do.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::settings::Pages;
use crate::size::{GIB, KIB, MIB};
use crate::space::{GRAIN, Purpose, Request};

static TABLES: LazyLock<Tables> = LazyLock::new(|| Tables::new(Some(4 * GIB), None, None).unwrap());

#[derive(Clone, Debug)]
enum Step {
    Alloc {
        size: usize,
        align: usize,
        count: usize,
    },
    Free {
        which: usize,
        count: usize,
    },
    Resize {
        which: usize,
        size: usize,
    },
    Purge,
    /// Leaves a hole of 40 MiB before a new block, and cuts the region there.
    Split,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![4 => 1..256usize, 4 => 1..40 * KIB, 2 => 1..300 * KIB, 1 => 1..3 * MIB];
    let align = prop_oneof![4 => 0..5u32, 1 => 0..23u32].prop_map(|shift| 1usize << shift);
    prop_oneof![
        5 => (size(), align, 1..200usize).prop_map(|(size, align, count)| {
            Step::Alloc { size, align, count: count.min(1 + 400 * KIB / size.max(align)) }
        }),
        4 => (any::<usize>(), 1..150usize).prop_map(|(which, count)| Step::Free { which, count }),
        2 => (any::<usize>(), size()).prop_map(|(which, size)| Step::Resize { which, size: size + 32 * KIB }),
        1 => prop_oneof![9 => Just(Step::Purge), 1 => Just(Step::Split)],
    ]
}

fn bytes(range: Range<usize>) -> &'static mut [u8] {
    // SAFETY: the tests pass only ranges of their own regions, and keep no two slices at once.
    unsafe { std::slice::from_raw_parts_mut(memory::pointer(range.start), range.len()) }
}

fn holds(range: Range<usize>, value: u8) -> bool {
    bytes(range).chunks(UNIT).all(|chunk| chunk == &[value; UNIT][..chunk.len()])
}

struct Model {
    pool: Pool,
    /// Whether free memory is overwritten. If not, large blocks are asked for zeroed instead.
    noisy: bool,
    live: BTreeMap<usize, (Layout, u8)>,
    stamp: u8,
}

impl Model {
    fn spans(&self) -> Vec<Range<usize>> {
        self.pool.extents.lock().spans().map(|span| TABLES.addresses(span.units())).collect()
    }

    fn grow(&self, fit: Fit) {
        let (least, align, pages, purpose) = (fit.bytes(), fit.align_bytes(), Pages::Auto, Purpose::Global);
        let request = Request { least, wanted: GRAIN, align, offset: None, pages, numa_node: None, purpose };
        if !self.pool.extend_for(fit, request, if fit.bytes() >= 4 * MIB { GIB } else { 6 * MIB }) {
            // SAFETY: the region is new.
            unsafe {
                self.pool.add(&Memory::Region(TABLES.create_region(request).unwrap()), Tenure::Transient, 7)
            }
            .unwrap();
        }
    }

    fn alloc(&mut self, layout: Layout) {
        let class = Class::of(layout.size(), layout.align());
        let fit = class.map_or(Fit::block(layout), Fit::slab);
        let take = || match class {
            Some(class) => self.pool.take_blocks(class, &mut [0]).first().copied(),
            None if self.noisy => self.pool.take_extent(fit),
            None => self.pool.take_zeroed_extent(fit, layout.size()),
        };
        let address = take().unwrap_or_else(|| {
            self.grow(fit);
            take().expect("the pool grew to fit it")
        });
        assert!(address.is_multiple_of(layout.align()));
        assert!(
            class.is_some() || self.noisy || holds(address..address + layout.size(), 0),
            "a zeroed block is not zero"
        );
        self.record(address, layout);
    }

    fn record(&mut self, address: usize, layout: Layout) {
        let end = address + layout.size();
        let before = self.live.range(..end).next_back();
        assert!(
            before.is_none_or(|(start, (layout, _))| start + layout.size() <= address),
            "two blocks overlap"
        );
        assert!(
            self.spans().iter().any(|span| span.start <= address && end <= span.end),
            "a block straddles regions"
        );
        let (shape, owner) = TABLES.identify(address).unwrap();
        assert!(shape.size() >= layout.size() && owner == 7);
        assert_eq!(TABLES.identify(address + 8), Err(Misuse::NotABlock));
        self.stamp = self.stamp % 100 + 1;
        bytes(address..end).fill(self.stamp);
        self.live.insert(address, (layout, self.stamp));
    }

    fn forget(&mut self, which: usize) -> Option<(usize, Layout, u8)> {
        let address = *self.live.keys().nth(which.checked_rem(self.live.len())?)?;
        let (layout, stamp) = self.live.remove(&address)?;
        assert!(holds(address..address + layout.size(), stamp), "a live block's contents changed");
        Some((address, layout, stamp))
    }

    fn free(&mut self, which: usize) {
        let Some((address, layout, _)) = self.forget(which) else { return };
        // SAFETY: the model had it as live.
        unsafe {
            match Class::of(layout.size(), layout.align()) {
                Some(class) => _ = self.pool.give_blocks(class, &[address]),
                None => self.pool.give_extent(address),
            }
        }
    }

    fn resize(&mut self, which: usize, size: usize) {
        let Some((address, mut layout, stamp)) = self.forget(which) else { return };
        let is_large = Class::of(layout.size(), layout.align()).is_none();
        // SAFETY: the model had it as a live extent.
        if is_large && unsafe { self.pool.resize_extent(address, Fit::units_for(size)) } {
            assert!(holds(address..address + size.min(layout.size()), stamp));
            layout = Layout::from_size_align(size, layout.align()).unwrap();
        }
        self.record(address, layout);
    }

    fn split(&mut self) {
        let hole = Fit { units: 40 * MIB / UNIT, align: 1 };
        if !self.pool.could_take(hole) {
            self.grow(hole);
        }
        let hole = self.pool.take_extent(hole).unwrap();
        self.alloc(Layout::from_size_align(4 * MIB, 1).unwrap());
        // SAFETY: just taken.
        unsafe { self.pool.give_extent(hole) };
        self.live.keys().next_back().inspect(|&&last| self.pool.isolate(last));
        for (&address, (layout, _)) in &self.live {
            assert!(TABLES.space.region_holding(&(address..address + layout.size())).is_some());
        }
        while self.pool.release_one_unpinned(Patience::None) {}
    }

    fn overwrite_free_bytes(&self, noise: u8) {
        for span in self.spans() {
            let mut from = span.start;
            for (&start, (layout, _)) in self.live.range(span.clone()) {
                bytes(from..start).fill(noise);
                from = start + layout.size();
            }
            bytes(from..span.end).fill(noise);
        }
    }

    fn run(steps: Vec<Step>, noisy: bool) {
        let mut model = Self { pool: Pool::new(&TABLES, usize::MAX), noisy, live: BTreeMap::new(), stamp: 0 };
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Alloc { size, align, count } => {
                    (0..count).for_each(|_| model.alloc(Layout::from_size_align(size, align).unwrap()))
                }
                Step::Free { which, count } => {
                    (0..count).for_each(|n| model.free(which / 2 + n * (which % 3)))
                }
                Step::Resize { which, size } => model.resize(which, size),
                Step::Purge => _ = model.pool.purge(Patience::None),
                Step::Split => model.split(),
            }
            if noisy {
                model.overwrite_free_bytes(128 | (number * 37) as u8);
            }
        }
        while !model.live.is_empty() {
            model.free(0);
        }
        model.check_all_coalesced();
    }

    fn check_all_coalesced(self) {
        assert_eq!((self.pool.taken(), self.pool.handed_out()), (0, 0));
        for span in self.pool.extents.lock().spans() {
            assert_eq!(span.free_extents(&TABLES.tags, 1, usize::MAX).collect::<Vec<_>>(), [span.units()]);
        }
        self.pool.purge(Patience::None);
        assert_eq!(self.pool.extents.lock().idle_grains, 0);
        while self.pool.release_one_unpinned(Patience::None) {}
        assert_eq!(self.pool.held(), 0);
    }
}

proptest! {
    #![proptest_config(Config { cases: 96, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

    #[test]
    fn blocks_survive_noise_in_every_free_byte(steps in prop::collection::vec(step(), 1..80)) {
        Model::run(steps, true);
    }

    #[test]
    fn zeroed_extents_are_zero_through_reuse_and_purges(steps in prop::collection::vec(step(), 1..120)) {
        Model::run(steps, false);
    }
}
