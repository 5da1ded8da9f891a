//! What one `locate` pins, and that it succeeds whatever else is in the heap.

use rdma_heap::{Access, Arena, ErrorKind, attach, stats, trim};
use rdma_heap_test_support::*;

use crate::{first_region, lean_device, lean_nic, locate_whole};

fn untouched(total: usize, mut size: impl FnMut() -> usize) -> Vec<Vec<u8>> {
    let mut blocks = Vec::with_capacity(100_000);
    let mut left = total;
    while left > 0 {
        blocks.push(Vec::with_capacity(size()));
        left = left.saturating_sub(blocks[blocks.len() - 1].capacity());
    }
    blocks
}

#[test]
fn a_small_block_pins_16_mib_or_an_eighth_whatever_its_neighbours() {
    for bits in [16, 21, 26] {
        alone().with_defaults().case(bits).run(|| {
            let (nic, mut random) = (lean_nic(), Random(bits as u64));
            let mut blocks = untouched(900 * MIB, || 10_000 + random.size(bits));
            random.shuffle(&mut blocks);
            for block in blocks.iter_mut().filter(|block| block.capacity() <= 2 * MIB) {
                let before = nic.device().registered_bytes();
                locate_whole(&nic, block);
                assert!(nic.device().registered_bytes() - before <= (16 * MIB).max(before / 8));
            }
            blocks.iter_mut().for_each(|block| locate_whole(&nic, block));
            assert!(nic.device().registered_bytes() <= first_region() + 900 * MIB * 4 / 3);
        });
    }
}

#[test]
fn growth_to_a_gigabyte_takes_at_most_40_registrations_whatever_the_size() {
    for size in [20 * KIB, 1100 * KIB, 3 * MIB, 5 * MIB + 1, 9 * MIB, 20 * MIB, 33 * MIB] {
        for from in ["heap", "arena", "exposed arena"] {
            alone().with_defaults().case((size, from)).run(|| {
                let nic = lean_nic();
                let mut blocks = Vec::with_capacity(GIB / size);
                let _kept: Box<dyn std::any::Any> = match from {
                    "heap" => {
                        for number in 0..GIB / size {
                            blocks.push(Vec::with_capacity(size));
                            locate_whole(&nic, &mut blocks[number]);
                        }
                        Box::new(())
                    }
                    "arena" => {
                        let arena = Arena::builder().build().unwrap();
                        Box::new(Vec::from_iter((0..GIB / size).map(|_| arena.alloc(size).unwrap())))
                    }
                    _ => {
                        let arena = Arena::builder().expose(&nic, Access::REMOTE_READ).build().unwrap();
                        Box::new(Vec::from_iter((0..GIB / size).map(|_| arena.alloc(size).unwrap())))
                    }
                };
                let device = nic.device();
                assert!(device.registrations() <= 40, "{}", stats());
                assert!(device.registered_bytes() <= first_region() + GIB * 3 / 2, "{}", stats());
            });
        }
    }
}

#[test]
fn blocks_in_the_place_of_a_huge_one_fit_a_small_device() {
    alone().set("INITIAL", "2M").run(|| {
        let (nic, mut random) = (attach(lean_device(6 * MIB)).unwrap(), Random(1));
        drop(Vec::<u8>::with_capacity(GIB));
        // Many of these straddle two grains, and so leave no clean place for a registration to end.
        let mut blocks = untouched(500 * MIB, || 40 * KIB + random.below(3 * MIB));
        random.shuffle(&mut blocks);
        for _ in 0..2 {
            blocks.iter_mut().for_each(|block| locate_whole(&nic, block));
            for block in &mut blocks {
                assert!(nic.try_locate_mut(block.spare_capacity_mut()).is_ok());
                *block = Vec::with_capacity(40 * KIB + random.below(3 * MIB));
            }
        }
        drop(blocks);
        trim();
        assert!(nic.device().registered_bytes() <= 8 * MIB);
    });
}

#[test]
fn each_device_cuts_its_own_registrations() {
    alone().set("INITIAL", "2M").run(|| {
        let (nics, mut random) = ([lean_nic(), attach(lean_device(8 * MIB)).unwrap(), lean_nic()], Random(2));
        let mut blocks = untouched(300 * MIB, || 1 + random.size(21));
        for _ in 0..30_000 {
            let which = random.below(blocks.len());
            match random.below(4) {
                3 => blocks[which] = Vec::with_capacity(1 + random.size(21)),
                nic => locate_whole(&nics[nic], &mut blocks[which]),
            }
        }
    });
}

#[test]
fn a_slice_of_a_block_that_is_too_large_is_registered_by_itself() {
    alone().run(|| {
        let nic = attach(lean_device(64 * MIB)).unwrap();
        let huge = vec![0u8; 700 * MIB];
        let slices = [300 * MIB..301 * MIB, 300 * MIB + 5..310 * MIB, 0..1, 699 * MIB..700 * MIB];
        let sources = slices.clone().map(|slice| nic.locate(&huge[slice]).unwrap());
        sources.iter().for_each(|source| nic.device().check_source(source).unwrap());
        assert!(nic.device().registered_bytes() <= (64 + 16) * MIB);

        let made = nic.device().registrations();
        slices
            .into_iter()
            .for_each(|slice| nic.device().check_source(&nic.try_locate(&huge[slice]).unwrap()).unwrap());
        assert_eq!(nic.device().registrations(), made);
        let whole = nic.locate(&huge).unwrap_err();
        assert_eq!(whole.kind(), ErrorKind::Unsupported);
        assert_mentions(&whole, &["700 MiB", "64 MiB", "a slice at a time"]);

        // What takes its place must not get a key for only part of itself.
        drop(huge);
        untouched(800 * MIB, || 7 * MIB).iter_mut().for_each(|block| locate_whole(&nic, block));
    });
}

#[test]
fn reserve_pins_what_it_was_asked_for_and_later_blocks_go_there() {
    alone().with_defaults().run(|| {
        let nic = lean_nic();
        let mut others = untouched(900 * MIB, || 64 * KIB);
        let before = nic.device().registered_bytes();
        nic.reserve(100 * MIB).unwrap();
        assert_eq!(nic.device().registered_bytes() - before, 100 * MIB);
        // Holes in memory that is not registered.
        others.iter_mut().skip(2000).step_by(9).for_each(|other| *other = Vec::new());
        for mut block in untouched(70 * MIB, || 60 * KIB) {
            nic.try_locate_mut(block.spare_capacity_mut()).unwrap();
        }
    });
}

#[test]
fn ten_gigabytes_in_steps_of_one_grain_can_be_located() {
    alone().set("INITIAL", "2M").set("LARGEST_REGION", "2M").run(|| {
        let (nic, mut blocks, before) = (lean_nic(), Vec::with_capacity(10 << 10), mappings());
        for number in 0..10 << 10 {
            blocks.push(Vec::with_capacity(MIB));
            locate_whole(&nic, &mut blocks[number]);
        }
        assert!(nic.device().registrations() >= 5 << 10 && mappings() < before + 100);
        drop(blocks);
        trim();
        assert!(stats().committed.current < 100 * MIB, "{}", stats());
    });
}

#[test]
fn ten_thousand_small_arenas_cost_about_their_own_size() {
    for is_exposed in [false, true] {
        alone().with_defaults().case(is_exposed).run(|| {
            let (nic, before, mapped) = (lean_nic(), resident(), mappings());
            let builder = Arena::builder().limit(64 * KIB);
            let one = |_| -> Box<dyn std::any::Any> {
                match is_exposed {
                    true => Box::new(
                        builder
                            .clone()
                            .expose(&nic, Access::REMOTE_WRITE)
                            .build()
                            .unwrap()
                            .alloc_zeroed(100)
                            .unwrap(),
                    ),
                    false => Box::new(builder.clone().build().unwrap().alloc_zeroed(100).unwrap()),
                }
            };
            let buffers = Vec::from_iter((0..10_000).map(one));
            let each = (nic.device().registered_bytes() - first_region()) / 10_000;
            assert!(
                each <= 130 * KIB && resident() - before <= 10_000 * 100 * KIB,
                "{each} {}",
                resident() - before
            );
            assert!(mappings() < mapped + 1000 && Vec::<u8>::new().try_reserve(100 * MIB).is_ok());
            drop(buffers);
            assert!(stats().arenas.is_empty());
        });
    }
}

#[test]
fn a_key_covers_its_whole_block_however_that_has_grown() {
    alone().with_defaults().run(|| {
        let (nic, mut random) = (rdma_heap::attach_lazily(lean_device(usize::MAX)).unwrap(), Random(4));
        let mut blocks = vec![Vec::<u8>::new(); 12];
        for _ in 0..3000 {
            let block = &mut blocks[random.below(12)];
            match random.below(3) {
                0 => *block = Vec::with_capacity(33 * KIB + random.size(23)),
                _ => block.reserve_exact(block.capacity() % (12 * MIB) + random.size(22)),
            }
            // Not every one, so that blocks lie across the ends of their neighbours' registrations.
            if random.below(3) == 0 {
                let (address, len) = (block.as_ptr() as u64, block.capacity());
                let lkey = nic.locate_mut(&mut block.spare_capacity_mut()[len - 1..]).unwrap().lkey();
                nic.device().check_local(address, len, lkey, Access::LOCAL_WRITE).unwrap();
            }
        }
    });
}

#[test]
fn a_device_without_keys_has_no_byte_twice_and_no_block_in_part() {
    for is_cramped in [false, true] {
        if is_cramped { alone().with_memlock(8 * MIB) } else { alone() }.with_defaults().run(|| {
            let mut limits = rdma_heap::Limits::new();
            (limits.keyed, limits.pins) = (false, false);
            let nic =
                rdma_heap::attach_lazily(rdma_heap::testing::TestDevice::new().with_limits(limits)).unwrap();
            let (mut random, mut blocks) = (Random(7), vec![Vec::<u8>::new(); 100]);
            for _ in 0..600 {
                let block = &mut blocks[random.below(100)];
                block.reserve_exact(block.capacity() % (3 * MIB) + random.size(20));
                if random.below(4) == 0 {
                    locate_whole(&nic, block);
                }
            }
            let mut pinned = Vec::from_iter(nic.device().live().iter().map(|it| (it.address, it.len as u64)));
            pinned.sort();
            assert!(pinned.windows(2).all(|two| two[0].0 + two[0].1 <= two[1].0), "{pinned:x?}");
            for (start, len) in blocks.iter().map(|block| (block.as_ptr() as u64, block.capacity() as u64)) {
                let cuts = |end: u64| start < end && end < start + len;
                assert!(!pinned.iter().any(|&(address, length)| cuts(address) || cuts(address + length)));
            }
        });
    }
}
