//! Stable arenas: their ranges, their blocks, leases, and starting up.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
use rdma_heap::io_uring::Ring;
use rdma_heap::{Access, Arena, ArenaRange, ErrorKind, attach};
use rdma_heap_test_support::*;

use crate::{device, fill, stable};

const ODD: usize = 516 * KIB;

fn lengths(ranges: &[ArenaRange]) -> Vec<usize> {
    ranges.iter().map(|range| range.len() / MIB).collect()
}

/// The one range that has all of these bytes.
fn range_of(ranges: &[ArenaRange], start: *const u8, len: usize) -> &ArenaRange {
    let range = &ranges[ranges.partition_point(|range| range.as_ptr().cast_const() <= start) - 1];
    assert!(
        start.addr() + len <= range.as_ptr().addr() + range.len(),
        "{len} bytes at {start:p} leave {range:?}"
    );
    range
}

#[test]
fn a_tier_of_300_gib_that_nothing_pins_is_not_touched_and_wastes_no_blocks() {
    for max_len in [usize::MAX, GIB] {
        alone().with_defaults().case(max_len).run(|| {
            let nic = device(|limits| (limits.pins, limits.max_len) = (false, max_len));
            let (before, start) = (resident(), Instant::now());
            let tier = stable(300 * GIB).block_size(ODD).expose(&nic, Access::REMOTE_READ).build().unwrap();
            eprintln!("built in {:?}, with {} KiB resident", start.elapsed(), (resident() - before) / KIB);
            assert!(resident() < before + 32 * MIB);
            let (ranges, blocks) = (tier.ranges().unwrap(), fill(&tier, ODD));
            assert_eq!([ranges.len(), nic.device().live().len()], [(300 * GIB).div_ceil(max_len); 2]);
            eprintln!("{} blocks of {}", blocks.len(), 300 * GIB / ODD);
            assert!(blocks.len() * 1000 >= 300 * GIB / ODD * 999);
            for block in &blocks {
                let range = range_of(&ranges, block.as_ptr(), ODD);
                assert_eq!(block.descriptor(&nic).unwrap().rkey, range.descriptor(&nic).unwrap().rkey);
            }
            std::mem::forget(blocks);
        });
    }
}

#[test]
fn a_tier_of_3_gib_is_pinned_by_a_ring_and_read_into_at_every_seam() {
    let said = alone().with_defaults().run(|| {
        let mut ring = IoUring::new(1).unwrap();
        let disk = attach(Ring::new(&ring).unwrap()).unwrap();
        let tier = match stable(3 * GIB).block_size(ODD).build() {
            // An ordinary user may not pin this much. That must be said before it has all been touched.
            Err(error) if error.kind() == ErrorKind::Memlock => {
                eprintln!("3 GiB cannot be pinned here, so only the refusal is tested");
                return assert!(status("VmHWM:") < 3 * GIB / 4 * 3);
            }
            tier => tier.unwrap(),
        };
        let (ranges, mut blocks) = (tier.ranges().unwrap(), fill(&tier, ODD));
        assert_eq!((lengths(&ranges), blocks.len()), (vec![1024; 3], 3 * GIB / ODD - 2));
        // Not /dev/zero, whose reads through a ring come up short on a busy machine.
        let path = std::env::temp_dir().join(format!("rdma-heap-zeros-{}", std::process::id()));
        std::fs::write(&path, vec![0; ODD]).unwrap();
        let zeros = std::fs::File::open(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        let mut read = 0;
        for block in &mut blocks {
            let range = range_of(&ranges, block.as_ptr(), ODD);
            let offset = tier.offset_of(block.as_ptr()).unwrap() - range.offset();
            if offset < ODD || offset + 2 * ODD > range.len() {
                block.resize(ODD, 7).unwrap();
                let key = range.key(&disk).unwrap();
                let request = ReadFixed::new(Fd(zeros.as_raw_fd()), block.as_mut_ptr(), ODD as u32, key);
                // SAFETY: the block is left alone until the read is over.
                unsafe { ring.submission().push(&request.build()) }.unwrap();
                ring.submit_and_wait(1).unwrap();
                assert_eq!(ring.completion().next().unwrap().result(), ODD as i32);
                assert!(*block == vec![0; ODD] && disk.locate(block).unwrap().key() == key);
                read += 1;
            }
        }
        assert_eq!((read, rdma_heap::stats().devices[0].registrations_made), (6, 3));
        assert!(resident() >= 3 * GIB);
    });
    // Past the harness, which hides what a test that passes has printed.
    std::io::stderr().write_all(said.unwrap_or_default().as_bytes()).unwrap();
}

#[test]
fn a_tier_over_the_memlock_limit_is_refused_before_it_is_touched() {
    alone().with_defaults().with_memlock(8 * MIB).run(|| {
        let nic = device(|_| ());
        nic.device().fail_registrations(100, libc::ENOMEM);
        assert_error(stable(512 * MIB).build(), ErrorKind::Memlock, &["512 MiB", "8 MiB"]);
        assert!(status("VmHWM:") < 128 * MIB);
    });
}

#[test]
fn each_device_has_as_few_pieces_as_it_can_and_no_buffer_straddles_two() {
    alone().with_defaults().run(|| {
        let mut random = Random(1);
        let devices = [usize::MAX, 16 * MIB, 25 * MIB].map(|most| device(|limits| limits.max_len = most));
        let tier = stable(50 * MIB).build().unwrap();
        let (ranges, mut held) = (tier.ranges().unwrap(), Vec::new());
        assert_eq!(lengths(&ranges), [16, 8, 8, 16, 2]);
        for _ in 0..5000 {
            let Ok(mut buffer) = tier.alloc(random.size(22)) else {
                random.shuffle(&mut held);
                held.truncate(held.len() / 2);
                continue;
            };
            let range = range_of(&ranges, buffer.as_ptr(), buffer.capacity());
            for nic in &devices {
                assert_eq!(
                    nic.try_locate_mut(buffer.spare_capacity_mut()).unwrap().key(),
                    range.key(nic).unwrap()
                );
            }
            held.push(buffer);
        }
        drop(held);
        rdma_heap::trim();
        let counts = devices.map(|nic| (nic.device().registrations(), nic.device().deregistrations()));
        assert_eq!(counts, [(1, 0), (4, 0), (3, 0)]);
        // The devices have gone, but whoever was given the ranges may not have.
        assert_eq!(lengths(&tier.ranges().unwrap()), lengths(&ranges));
        assert_error(
            tier.alloc_timeout(17 * MIB, Duration::MAX),
            ErrorKind::InvalidInput,
            &["16 MiB in one piece"],
        );
    });
}

#[test]
fn a_smaller_device_that_comes_later_reaches_every_buffer_that_is_there() {
    for size in [ODD, 3 * MIB, 5 * MIB + 4 * KIB] {
        alone().with_defaults().case(size).run(|| {
            let tier = stable(100 * MIB).block_size(size).build().unwrap();
            let (whole, mut blocks) = (tier.ranges().unwrap(), fill(&tier, size));
            let late = device(|limits| limits.max_len = 16 * MIB);
            assert_error(whole[0].key(&late), ErrorKind::InvalidInput, &["at most 16 MiB", "100 MiB"]);
            let (ranges, made) = (tier.ranges().unwrap(), late.device().registrations());
            for _ in 0..2 {
                for block in &mut blocks {
                    range_of(&ranges, block.as_ptr(), size);
                    late.device()
                        .check_sink(&late.try_locate_mut(block.spare_capacity_mut()).unwrap())
                        .unwrap();
                }
                blocks.clear();
                blocks = fill(&tier, size);
            }
            // Where every place has a block across it, two pieces overlap, and each end costs a block.
            assert!(
                made <= 10 && blocks.len() + 2 * made as usize > 100 * MIB / size,
                "{made}, {}",
                blocks.len()
            );
        });
    }
}

#[test]
fn a_reserve_or_a_first_region_that_is_too_long_for_a_device_is_split() {
    alone().run(|| {
        let nic = device(|limits| limits.max_len = 32 * MIB);
        assert_eq!((nic.device().live().len(), nic.device().registered_bytes()), (2, 64 * MIB));
        let _arena = Arena::builder().reserve(66 * MIB).build().unwrap();
        assert_eq!((nic.device().live().len(), nic.device().registered_bytes()), (5, 130 * MIB));
    });
}

#[test]
fn blocks_are_packed_and_keep_their_numbers_however_they_are_freed() {
    let mut random = Random(2);
    for (size, stride) in
        [(1, 4 * KIB), (20 * KIB, 20 * KIB), (528_000, ODD), (6 * MIB + 1, 6 * MIB + 4 * KIB)]
    {
        let tier = stable(14 * MIB).block_size(size).build().unwrap();
        assert_eq!((tier.block_stride(), tier.block_count()), (Some(stride), Some(14 * MIB / stride)));
        let mut blocks = Vec::new();
        for _ in 0..4 {
            blocks.extend(fill(&tier, 1 + random.below(size)));
            let numbers =
                BTreeSet::from_iter(blocks.iter().map(|block| tier.block_number(block.as_ptr()).unwrap()));
            assert!(numbers.into_iter().eq(0..14 * MIB / stride), "{size}");
            assert!(
                blocks.iter().all(|block| tier.offset_of(block.as_ptr()).unwrap().is_multiple_of(stride))
            );
            random.shuffle(&mut blocks);
            blocks.truncate(blocks.len() / 2);
        }
        assert_error(tier.alloc(size + 1), ErrorKind::InvalidInput, &[&format!("blocks have {size} bytes")]);
        assert_error(tier.alloc_aligned(1, 8 * KIB), ErrorKind::InvalidInput, &["aligned to 4 KiB"]);
        assert_eq!(tier.block_number(&size), None);
    }
}

#[test]
fn a_page_that_another_library_may_have_pinned_is_never_dropped() {
    alone().with_defaults().run(|| {
        let tier = stable(64 * MIB).build().unwrap();
        let touched = resident();
        assert!(touched >= 64 * MIB);
        for _ in 0..2 {
            let _whole = tier.alloc_zeroed(64 * MIB).unwrap();
            assert!(resident() + MIB > touched);
        }
        rdma_heap::trim();
        assert!(resident() + MIB > touched);
        drop(tier);
        assert!(resident() + 60 * MIB < touched);
    });
}

#[test]
fn an_evicted_block_is_not_used_again_while_a_lease_or_a_grant_has_it() {
    alone().run(|| {
        let nic = device(|_| ());
        let tier = stable(2 * MIB).block_size(2 * MIB).expose(&nic, Access::REMOTE_READ).build().unwrap();
        let entry = tier.alloc_copy(b"value").unwrap().share();
        assert_eq!(
            nic.grant(entry.clone(), Access::REMOTE_WRITE).unwrap_err().error.kind(),
            ErrorKind::InvalidInput
        );
        let grant = nic.grant(entry.clone(), Access::REMOTE_READ).unwrap();
        let descriptor = grant.descriptor();
        assert_eq!((descriptor.length, entry.holders()), (5, 2));
        drop(entry.into_buffer().unwrap_err());
        assert_eq!(tier.alloc(1).unwrap_err().kind(), ErrorKind::ArenaFull);
        nic.device().check_remote(&descriptor, Access::REMOTE_READ).unwrap();

        std::thread::spawn(move || drop(grant));
        let next = tier.alloc_timeout(5, Duration::from_secs(60)).unwrap();
        assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_err());
        let upload = nic.grant(next.share().into_buffer().unwrap(), Access::REMOTE_WRITE).unwrap();
        nic.device().check_remote(&upload.descriptor(), Access::REMOTE_WRITE).unwrap();
    });
}

#[test]
fn progress_rises_on_the_building_thread_and_can_call_the_start_off() {
    alone().with_defaults().run(|| {
        let (calls, builder) = (Arc::new(Mutex::new(Vec::new())), std::thread::current().id());
        let seen = calls.clone();
        let note = move |done, total| {
            assert_eq!((std::thread::current().id(), total), (builder, 512 * MIB));
            assert!(resident() >= done);
            seen.lock().unwrap().push(done);
        };
        let cancel = stable(GIB).on_progress(|_, _| std::panic::resume_unwind(Box::new(())));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| cancel.build())).is_err());
        assert!(resident() < 32 * MIB && rdma_heap::stats().arenas.is_empty());

        stable(512 * MIB).on_progress(note).build().unwrap();
        let calls = calls.lock().unwrap();
        assert!(
            calls.len() > 1 && calls.is_sorted_by(|a, b| a < b) && calls.last() == Some(&(512 * MIB)),
            "{calls:?}"
        );
    });
}

#[test]
fn what_the_machine_has_no_room_for_is_refused_before_it_is_touched() {
    alone().with_defaults().run(|| {
        let too_much = rdma_heap::size() / 4 + 2 * MIB;
        for builder in [stable(too_much), Arena::builder().fixed(0, too_much), stable(usize::MAX)] {
            assert_error(builder.build(), ErrorKind::OutOfMemory, &["the machine has", "available"]);
        }
        let _on_demand = device(|limits| limits.pins = false);
        let _tier = stable(too_much).build().unwrap();
        assert_error(
            attach(rdma_heap::testing::TestDevice::new()),
            ErrorKind::OutOfMemory,
            &["the machine has"],
        );
        assert!(status("VmHWM:") < 256 * MIB);
    });
}

#[test]
fn what_only_a_stable_arena_has_is_refused_elsewhere() {
    let grows = || Arena::builder().limit(4 * MIB);
    for builder in [grows().block_size(ODD), grows().hide_from_children(), grows().numa_nodes(&[0, 1])] {
        assert_error(builder.build(), ErrorKind::InvalidInput, &["only a stable arena", "equals its limit"]);
    }
    for size in [0, 2 * MIB + 1, usize::MAX] {
        assert_error(
            stable(2 * MIB).block_size(size).build(),
            ErrorKind::InvalidInput,
            &["block size", "2 MiB"],
        );
    }
    assert_error(grows().build().unwrap().ranges(), ErrorKind::InvalidInput, &["only a stable arena"]);
    assert_eq!(lengths(&stable(5_000_000).build().unwrap().ranges().unwrap()), [6]);
    let fixed = Arena::builder().fixed(7 * GIB + 2 * MIB, 6 * MIB).build().unwrap();
    assert_eq!(rdma_heap::offset_of(fixed.ranges().unwrap()[0].as_ptr()), Some(7 * GIB + 2 * MIB));
    assert_error(fixed.alloc_aligned(1, GIB), ErrorKind::InvalidInput, &["never"]);
}
