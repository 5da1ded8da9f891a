//! Every device reaches every arena, and pins nothing else for it.

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, ErrorKind, attach_exposed, attach_lazily};
use rdma_heap_test_support::*;

use crate::{device, stable};

#[test]
fn any_device_has_local_access_to_any_arena_and_only_a_named_one_has_more() {
    alone().with_defaults().run(|| {
        let (named, earlier) = (device(|_| ()), device(|_| ()));
        let builders = [
            Arena::builder(),
            Arena::builder().reserve(MIB),
            Arena::builder().reserve(4 * MIB),
            stable(4 * MIB),
        ];
        let locals = builders.clone().map(|it| it.build().unwrap().alloc_zeroed(100).unwrap());
        let arenas = builders.map(|it| it.expose(&named, Access::REMOTE_WRITE).build().unwrap());
        let mut exposed = Vec::from_iter(arenas.iter().map(|arena| arena.alloc(100).unwrap()));
        // SAFETY: a test device has no peers.
        let open = unsafe { attach_exposed(TestDevice::new(), Access::REMOTE_READ) }.unwrap();
        let gpu = device(|limits| (limits.arenas_only, limits.keyed) = (true, false));
        let others =
            [earlier, device(|_| ()), attach_lazily(TestDevice::new()).unwrap(), gpu, open.clone().into()];
        // Memory that the arenas grow by afterwards, too.
        exposed.extend(arenas[..3].iter().map(|arena| arena.alloc(20 * MIB).unwrap()));
        for nic in &others {
            locals.iter().for_each(|buffer| nic.device().check_source(&nic.locate(buffer).unwrap()).unwrap());
            for buffer in &mut exposed {
                let sink = buffer.sink(nic, ..).unwrap();
                nic.device().check_sink(&sink).unwrap();
                let (address, length, rkey) = (sink.addr(), 1, sink.key().rkey);
                for right in [Access::REMOTE_READ, Access::REMOTE_WRITE] {
                    assert!(
                        nic.device()
                            .check_remote(&rdma_heap::Descriptor { address, length, rkey }, right)
                            .is_err()
                    );
                }
                assert_error(buffer.descriptor(nic), ErrorKind::NotRegistered, &["`expose`"]);
                // SAFETY: a test device has no peers.
                assert_error(
                    open.descriptor(unsafe { buffer.as_slice() }),
                    ErrorKind::NotRegistered,
                    &["`expose`"],
                );
                named
                    .device()
                    .check_remote(&buffer.descriptor(&named).unwrap(), Access::REMOTE_WRITE)
                    .unwrap();
            }
        }
    });
}

#[test]
fn a_program_that_uses_only_arenas_pins_no_first_region() {
    alone().with_defaults().run(|| {
        rdma_heap::check_settings().unwrap();
        let nic = device(|_| ());
        assert_eq!(nic.device().registered_bytes(), 0);
        let _tier = stable(6 * MIB).build().unwrap();
        let _small =
            Vec::from_iter((0..200).map(|_| Arena::builder().build().unwrap().alloc(4 * KIB).unwrap()));
        assert!(nic.device().registered_bytes() <= (6 + 16) * MIB, "{}", rdma_heap::stats());
    });
}

#[test]
fn what_the_arenas_of_such_a_program_share_goes_back_after_a_burst() {
    alone().with_defaults().run(|| {
        let (nic, mut random) = (device(|limits| limits.pins = false), Random(3));
        let arenas = [(); 8].map(|()| Arena::builder().build().unwrap());
        let mut held = Vec::from_iter((0..4000).map(|turn| arenas[turn % 8].alloc(64 * KIB).unwrap()));
        random.shuffle(&mut held);
        held.truncate(64);
        eventually("the memory has gone", || {
            (0..64).for_each(|turn| held[turn] = arenas[turn % 8].alloc(64 * KIB).unwrap());
            nic.device().registered_bytes() <= promised(0, 4 * MIB, 64 * KIB)
        });
    });
}

#[test]
fn a_first_region_that_takes_all_of_the_heaps_limit_leaves_room_for_any_arena() {
    alone().set("INITIAL", "16M").set("LIMIT", "16M").run(|| {
        let nic = device(|_| ());
        for builder in [Arena::builder(), Arena::builder().reserve(4 * MIB), stable(4 * MIB)] {
            nic.try_locate(&builder.build().unwrap().alloc_zeroed(MIB).unwrap()).unwrap();
        }
    });
}
