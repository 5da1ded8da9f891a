//! Arenas on a real device: what a peer can reach, what is registered, and what comes back.

use rdma_heap::{Access, Arena, Descriptor, ErrorKind, ExposedArena};
use rdma_heap_guest_tests::{Rig, assert_denied, fresh, is_pattern, kernel, pattern};
use rdma_heap_test_support::{GIB, MIB, assert_error, eventually, is_fresh};

use crate::preallocated;

fn exposed(rig: &Rig, access: Access) -> ExposedArena {
    Arena::builder().expose(&rig.nic, access).build().unwrap()
}

/// Writes 64 bytes as a peer would, on a new connection, since a refusal ends one.
fn write(rig: &Rig, target: Descriptor) -> rdma_heap_guest_tests::Result {
    // SAFETY: if it is allowed, it lands in an exposed arena.
    unsafe { rig.port.loopback()?.write(rig.nic.locate(&pattern(9, 64))?, target) }
}

fn read(rig: &Rig, target: Descriptor) -> rdma_heap_guest_tests::Result {
    // SAFETY: the sink is bytes.
    unsafe { rig.port.loopback()?.read(rig.nic.locate_mut(&mut pattern(0, 64))?, target) }
}

#[test]
fn an_arenas_rkey_opens_that_arena_and_nothing_else() {
    fresh().set("INITIAL", "8M").run(|| {
        let (rig, rights) = (Rig::new("rxe0"), Access::REMOTE_READ | Access::REMOTE_WRITE);
        let [given, neighbour] = [(); 2].map(|()| exposed(&rig, rights).alloc_copy(&pattern(1, 64)).unwrap());
        let (global, local) =
            (pattern(1, 64), Arena::builder().build().unwrap().alloc_copy(&pattern(1, 64)).unwrap());
        let descriptor = given.descriptor(&rig.nic).unwrap();

        write(&rig, descriptor).unwrap();
        read(&rig, descriptor).unwrap();
        for address in [global.as_ptr(), local.as_ptr(), neighbour.as_ptr()] {
            let elsewhere = Descriptor { address: address as u64, ..descriptor };
            assert_denied(write(&rig, elsewhere));
            assert_denied(read(&rig, elsewhere));
        }
        // SAFETY: every transfer is over.
        let (given, neighbour) = unsafe { (given.as_slice(), neighbour.as_slice()) };
        assert!(is_pattern(9, given));
        assert!([&global, &local[..], neighbour].iter().all(|bytes| is_pattern(1, bytes)));
    });
}

#[test]
fn an_arena_grants_only_the_rights_and_the_devices_that_it_names() {
    fresh().set("INITIAL", "8M").run(|| {
        let (rig, other) = (Rig::new("rxe0"), Rig::new("rxe1"));
        let before = kernel::registrations();
        let buffer = exposed(&rig, Access::REMOTE_READ).alloc(64).unwrap();
        let descriptor = buffer.descriptor(&rig.nic).unwrap();
        read(&rig, descriptor).unwrap();
        assert_denied(write(&rig, descriptor));
        assert_error(buffer.descriptor(&other.nic), ErrorKind::NotRegistered, &["expose"]);
        // The other device has local access.
        assert_eq!(kernel::registrations() - before, 2);
    });
}

#[test]
fn the_rkey_of_an_arena_that_has_gone_opens_nothing() {
    fresh().set("INITIAL", "8M").run(|| {
        let rig = Rig::new("rxe0");
        let buffer = exposed(&rig, Access::REMOTE_WRITE).alloc(64).unwrap();
        let descriptor = buffer.descriptor(&rig.nic).unwrap();
        write(&rig, descriptor).unwrap();
        drop(buffer);
        eventually("the arena is unpinned", || kernel::pinned() == 8 * MIB);
        assert_denied(write(&rig, descriptor));
    });
}

#[test]
fn a_peer_that_overwrites_a_whole_arena_does_not_disturb_the_allocator() {
    const SIZE: usize = 4 * MIB;
    fresh().set("INITIAL", "16M").run(|| {
        let rig = Rig::new("rxe0");
        let arena =
            Arena::builder().fixed(1 << 30, SIZE).expose(&rig.nic, Access::REMOTE_WRITE).build().unwrap();
        let mut held = Vec::new();
        for round in 0..3 {
            held.extend(
                (0..300).map(|n| arena.alloc([16, 100, 1000, 8000][n % 4] + n / 299 * 100_000).unwrap()),
            );
            // Two buffers in three are free when the noise lands on them.
            held = held.into_iter().step_by(3).collect();
            let noise = pattern(round, SIZE);
            // SAFETY: the arena is exposed, and no slice of it is alive.
            unsafe { rig.wire.write(rig.nic.locate(&noise).unwrap(), arena.descriptor(&rig.nic).unwrap()) }
                .unwrap();

            held.sort_by_key(|buffer| buffer.as_ptr());
            assert!(
                held.windows(2).all(|pair| pair[0].as_ptr().wrapping_add(pair[0].len()) <= pair[1].as_ptr())
            );
            for buffer in &held {
                let offset = rdma_heap::offset_of(buffer.as_ptr()).unwrap() - (1 << 30);
                // SAFETY: the write is over.
                assert!(unsafe { buffer.as_slice() } == &noise[offset..][..buffer.len()]);
            }
        }
        drop(held);
        assert_eq!(arena.stats().in_use.current, 0);
        arena.alloc(SIZE).expect("everything coalesces");
    });
}

#[test]
fn a_preallocated_heap_with_two_local_arenas_is_one_registration() {
    preallocated("64M").run(|| {
        let before = kernel::registrations();
        let sends = Arena::builder().reserve(4 * MIB).build().unwrap();
        let rig = Rig::new("rxe0");
        let receives = Arena::builder().limit(16 * MIB).build().unwrap();
        let mut held = Vec::new();
        for seed in 0..100 {
            let len = 1 << (seed % 19);
            let (message, mut buffer) =
                (sends.alloc_copy(&pattern(seed, len)).unwrap(), receives.alloc(len).unwrap());
            let sink = rig.nic.try_locate_mut(buffer.spare_capacity_mut()).unwrap();
            // SAFETY: both are bytes, and the length is what the NIC wrote.
            unsafe {
                let len = rig.wire.send(rig.nic.try_locate(&message).unwrap(), sink).unwrap();
                buffer.set_len(len);
            }
            assert!(buffer.len() == len && is_pattern(seed, &buffer));
            rig.carry(seed, 1000);
            held.push((message, buffer));
        }
        assert_eq!((kernel::registrations() - before, kernel::pinned()), (1, 64 * MIB));
    });
}

#[test]
fn pinned_memory_comes_back_after_a_burst() {
    const MESSAGES: usize = 57_500;
    fresh().set("INITIAL", "8M").run(|| {
        let (rig, arena) = (Rig::new("rxe0"), Arena::builder().build().unwrap());
        let before = kernel::pinned();
        let mut burst: Vec<_> = (0..MESSAGES).map(|_| arena.alloc(8000).unwrap()).collect();
        burst.iter_mut().for_each(|buffer| _ = rig.nic.try_locate_mut(buffer.spare_capacity_mut()).unwrap());
        let last = burst.last_mut().unwrap();
        last.resize(8000, 0).unwrap();
        rig.carry_into(1, last);

        let (peak, payload) = (kernel::pinned() - before, MESSAGES * 8000);
        println!("{peak} more bytes were pinned for a payload of {payload}");
        assert!((payload - before..=payload * 11 / 10).contains(&peak));
        // Free in a scattered order, with no `trim`.
        burst.sort_unstable_by_key(|buffer| buffer.as_ptr().addr().wrapping_mul(0x9E37_79B9_7F4A_7C15));
        drop(burst);
        eventually("the burst is unpinned", || kernel::pinned() <= before + 8 * MIB);
        rig.carry_into(2, &mut arena.alloc_zeroed(8000).unwrap());
    });
}

#[test]
fn an_arena_that_meets_the_memlock_limit_says_so_and_recovers() {
    fresh().user(16 * MIB).run(|| {
        let (rig, arena) = (Rig::new("rxe0"), Arena::builder().build().unwrap());
        let mut held = Vec::new();
        let refused = (0..64).try_for_each(|_| arena.alloc_zeroed(MIB).map(|buffer| held.push(buffer)));
        assert_error(refused, ErrorKind::Memlock, &["limit is 16 MiB"]);
        held.pop();
        rig.carry_into(1, &mut arena.alloc_zeroed(MIB).unwrap()[..5000]);
    });
}

#[test]
fn a_tier_that_its_cgroup_or_the_page_pool_has_no_room_for_is_refused_and_nothing_is_killed() {
    let change =
        "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir tier; echo 128M >tier/memory.max";
    let _group = (!is_fresh()).then(|| kernel::Change::shell(change, "rmdir /sys/fs/cgroup/tier"));
    fresh().run(|| {
        std::fs::write("/sys/fs/cgroup/tier/cgroup.procs", "0").unwrap();
        let (tier, no_room) = (|size| Arena::builder().reserve(size).limit(size), ErrorKind::OutOfMemory);
        assert_error(tier(GIB).pages(rdma_heap::Pages::Huge2M).build(), no_room, &["512 are needed"]);
        tier(6 * MIB).pages(rdma_heap::Pages::Huge2M).shared().build().unwrap().alloc_zeroed(MIB).unwrap();
        assert_error(tier(256 * MIB).build(), no_room, &["256 MiB", "cgroup", "128 MiB"]);
        let _first = tier(72 * MIB).build().unwrap();
        assert_error(tier(72 * MIB).shared().build(), no_room, &["72 MiB", "cgroup"]);
    });
}
