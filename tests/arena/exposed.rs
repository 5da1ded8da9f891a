use std::sync::atomic::Ordering::Relaxed;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Descriptor, ErrorKind, ExposedBuffer, attach, offset_of};
use rdma_heap_test_support::*;

#[test]
fn an_rkey_reaches_its_own_arena_with_its_own_rights_and_nothing_else() {
    let [named, also_named, unnamed] = [(); 3].map(|()| attach(TestDevice::new()).unwrap());
    let exposed = || {
        Arena::builder()
            .expose(&named, Access::REMOTE_WRITE)
            .expose(&also_named, Access::REMOTE_READ)
            .build()
            .unwrap()
    };
    let (buffer, other, local) = (
        exposed().alloc(100).unwrap(),
        exposed().alloc(100).unwrap(),
        Arena::builder().build().unwrap().alloc(100).unwrap(),
    );
    let descriptor = buffer.descriptor(&named).unwrap();
    assert_eq!((descriptor.address, descriptor.length), (buffer.as_ptr() as u64, 100));
    assert!(named.device().check_remote(&descriptor, Access::REMOTE_WRITE).is_ok());
    assert!(named.device().check_remote(&descriptor, Access::REMOTE_READ).is_err());
    for address in [other.as_ptr() as u64, local.as_ptr() as u64] {
        assert!(
            named.device().check_remote(&Descriptor { address, ..descriptor }, Access::REMOTE_WRITE).is_err()
        );
    }
    let read_only = buffer.descriptor(&also_named).unwrap();
    assert!(also_named.device().check_remote(&read_only, Access::REMOTE_READ).is_ok());
    assert!(also_named.device().check_remote(&read_only, Access::REMOTE_WRITE).is_err());
    assert_eq!(buffer.descriptor(&unnamed).unwrap_err().kind(), ErrorKind::NotRegistered);
    assert!(unnamed.device().live().iter().all(|live| !live.access.is_remote()));
}

#[test]
fn an_exposed_arena_never_shows_what_others_left() {
    alone().run(|| {
        let nic = attach(TestDevice::new()).unwrap();
        drop(Arena::builder().build().unwrap().alloc_copy(&vec![0xEE; 100 * MIB]).unwrap());
        let buffer =
            Arena::builder().expose(&nic, Access::REMOTE_READ).build().unwrap().alloc(100 * MIB).unwrap();
        // SAFETY: the test device has no peers.
        assert!(unsafe { buffer.as_slice() } == vec![0; 100 * MIB]);
    });
}

#[test]
fn copies_move_exactly_the_bytes_asked_for() {
    let nic = attach(TestDevice::new()).unwrap();
    let arena = Arena::builder().expose(&nic, Access::REMOTE_ATOMIC).build().unwrap();
    let data: Vec<u8> = (1..=37).collect();
    for (start, end) in (0..=37).flat_map(|start| (start..=37).map(move |end| (start, end))) {
        let (mut buffer, mut expected, mut whole) = (arena.alloc_zeroed(37).unwrap(), [0; 37], [9; 37]);
        buffer.copy_in(start, &data[start..end]).unwrap();
        expected[start..end].copy_from_slice(&data[start..end]);
        buffer.copy_out(0, &mut whole).unwrap();
        assert_eq!(whole, expected);
        buffer.copy_out(start, &mut whole[..end - start]).unwrap();
        assert_eq!(whole[..end - start], data[start..end]);
    }
    let mut buffer = arena.alloc_copy(&data).unwrap();
    assert_mentions(&buffer.copy_in(30, &[0; 8]).unwrap_err(), &["30..38", "37"]);
    assert!(buffer.copy_out(usize::MAX, &mut [0]).is_err() && buffer.source(&nic, 30..38).is_err());
    assert!(buffer.atomic_u64(32).is_err() && buffer.atomic_u64(4).is_err());
    assert_eq!(buffer.atomic_u64(8).unwrap().load(Relaxed).to_ne_bytes(), data[8..16]);
    nic.device().check_sink(&buffer.sink(&nic, 5..).unwrap()).unwrap();
    // SAFETY: the number is taken back once.
    assert_eq!(unsafe { ExposedBuffer::from_wr_id(buffer.into_wr_id()) }.len(), 37);
}

#[test]
fn a_fixed_arena_gives_the_same_offsets_whatever_else_happened() {
    let offsets = |seed| {
        alone().case(seed).run(|| {
            let (nic, mut noise, mut script) = (attach(TestDevice::new()).unwrap(), Random(seed), Random(0));
            let other = Arena::builder().build().unwrap();
            let _before = other.alloc(noise.size(28)).unwrap();
            let arena =
                Arena::builder().fixed(GIB, 64 * MIB).expose(&nic, Access::REMOTE_WRITE).build().unwrap();
            let (whole, mut live) = (arena.descriptor(&nic).unwrap(), Vec::new());
            assert_eq!(
                (whole.address, whole.length),
                ((rdma_heap::base().addr() + GIB) as u64, 64 * MIB as u64)
            );
            for _ in 0..600 {
                let size = script.size(18);
                let alloc = || arena.alloc_aligned(size, size.next_power_of_two()).unwrap();
                let buffer = if noise.below(4) == 0 {
                    std::thread::scope(|scope| scope.spawn(alloc).join().unwrap())
                } else {
                    alloc()
                };
                assert_eq!(buffer.descriptor(&nic).unwrap().rkey, whole.rkey);
                eprintln!("{}", offset_of(buffer.as_ptr()).unwrap());
                live.push(buffer);
                if script.below(2) == 0 {
                    live.swap_remove(script.below(live.len()));
                }
                if noise.below(20) == 0 {
                    drop(other.alloc(noise.size(22)));
                    rdma_heap::trim();
                }
            }
        })
    };
    if let (Some(one), Some(another)) = (offsets(1), offsets(2)) {
        assert!(one == another && one.lines().count() == 600);
    }
}

#[test]
fn a_fixed_arena_is_whole_and_its_place_is_its_own() {
    let at = |offset| Arena::builder().fixed(offset, 4 * MIB).build();
    let arena = at(0).unwrap();
    assert_mentions(&at(0).unwrap_err(), &["offset 0x0", "in use"]);
    assert!(at(rdma_heap::size()).is_err());
    let whole = arena.alloc_aligned(4 * MIB, 4 * MIB).unwrap();
    assert_eq!(
        (offset_of(whole.as_ptr()), arena.alloc(1).unwrap_err().kind()),
        (Some(0), ErrorKind::ArenaFull)
    );
    drop((arena, whole));
    eventually("its place is free again", || at(0).is_ok());
}

/// An exposed arena and a shared one, which have no limit to speak of, or else just `limit`.
fn reachable_arenas(nic: &rdma_heap::Attachment<TestDevice>, limit: usize) -> [rdma_heap::ExposedArena; 2] {
    let builder = Arena::builder().limit(limit);
    [builder.clone().expose(nic, Access::REMOTE_READ), builder.shared()]
        .map(|builder| builder.build().unwrap())
}

#[test]
fn a_new_buffer_never_shows_an_earlier_peers_message() {
    let (nic, mut random) = (attach(TestDevice::new()).unwrap(), Random(5));
    for arena in reachable_arenas(&nic, 8 * MIB) {
        let mut held = Vec::new();
        for _ in 0..1500 {
            held.truncate(random.below(8));
            let Ok(buffer) = arena.alloc(random.size(20)) else { continue };
            let usable = rdma_heap::raw::usable_size(buffer.as_ptr()).unwrap();
            // SAFETY: the buffer has that many initialised bytes, and no peer.
            let all = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), usable) };
            assert!(*all == *vec![0; usable], "{} bytes", buffer.len());
            all.fill(0xAB);
            held.push(buffer);
        }
    }
}

#[test]
fn freed_buffers_are_used_again_oldest_first() {
    // Another test's device would put its registrations' ends among the buffers.
    alone().run(|| {
        // A round of maintenance would end the rest of all but the newest.
        rdma_heap::internal::simulation::begin(true);
        let (nic, mut random) = (attach(TestDevice::new()).unwrap(), Random(6));
        for size in [4 * KIB, 20 * KIB, 128 * KIB, 2 * MIB] {
            for arena in reachable_arenas(&nic, 8 * MIB) {
                let mut all = Vec::from_iter(std::iter::from_fn(|| arena.alloc(size).ok()));
                random.shuffle(&mut all);
                let freed = Vec::from_iter(all.into_iter().map(|buffer| buffer.as_ptr()));
                let again = Vec::from_iter(freed.iter().map(|_| arena.alloc(size).unwrap()));
                assert!(again.iter().map(|buffer| buffer.as_ptr()).eq(freed), "{size}");
            }
        }
        for arena in reachable_arenas(&nic, 8 * MIB) {
            let [first, second] = [(); 2].map(|()| arena.alloc(4 * KIB).unwrap().as_ptr());
            assert_ne!(first, second, "a buffer was used again while there were others");
        }
    });
}
