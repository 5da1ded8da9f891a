use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, ErrorKind, attach, attach_lazily};
use rdma_heap_test_support::*;

#[test]
fn a_lazy_attachment_pins_what_it_sends_even_in_a_preallocated_heap() {
    alone().run(|| {
        let tenant = attach_lazily(TestDevice::new()).unwrap();
        let local = Arena::builder().reserve(100 * MIB).build().unwrap();
        assert_eq!(tenant.device().registrations(), 0);

        let (reply, buffer) = (vec![1u8; 100], local.alloc_zeroed(100).unwrap());
        assert_eq!(tenant.try_locate(&reply).unwrap_err().kind(), ErrorKind::NotRegistered);
        for (data, pinned) in [(&reply[..], 2 * MIB), (&buffer[..], 4 * MIB)] {
            tenant.device().check_source(&tenant.locate(data).unwrap()).unwrap();
            assert_eq!(tenant.device().registered_bytes(), pinned);
        }
        assert!(tenant.device().live().iter().all(|live| live.access == Access::LOCAL_WRITE));
    });
}

#[test]
fn a_busy_tenant_has_few_registrations_and_gives_them_back() {
    alone().run(|| {
        let tenant = attach_lazily(TestDevice::new()).unwrap();
        let burst: Vec<_> = (0..256).map(|_| vec![0u8; MIB]).collect();
        burst.iter().for_each(|data| tenant.device().check_source(&tenant.locate(data).unwrap()).unwrap());
        let (made, pinned) = (tenant.device().registrations(), tenant.device().registered_bytes());
        assert!(made <= 24 && pinned <= 320 * MIB, "{made} registrations of {pinned} bytes");
        drop(burst);
        eventually("the burst is unpinned", || tenant.device().registered_bytes() <= 8 * MIB);
    });
}

#[test]
fn a_lazy_attachments_reserve_waits_for_its_use() {
    alone().run(|| {
        let [tenant, idle] = [(); 2].map(|()| attach_lazily(TestDevice::new()).unwrap());
        tenant.reserve(24 * MIB).unwrap();
        // Once this later registration has aged away, the reserve has had its chance to.
        idle.locate(&vec![0u8; 100 * MIB]).unwrap();
        eventually("idle memory is unpinned", || idle.device().live().is_empty());
        tenant.try_locate(&vec![0u8; 20 * MIB]).unwrap();
    });
}

#[test]
fn a_lazy_attachment_never_opens_another_tenants_arena_to_its_peers() {
    let [owner, stranger] = [(); 2].map(|()| attach_lazily(TestDevice::new()).unwrap());
    let mailbox = Arena::builder().expose(&owner, Access::REMOTE_WRITE).build().unwrap().alloc(64).unwrap();
    owner.device().check_remote(&mailbox.descriptor(&owner).unwrap(), Access::REMOTE_WRITE).unwrap();
    assert_eq!(mailbox.descriptor(&stranger).unwrap_err().kind(), ErrorKind::NotRegistered);
    assert_eq!(stranger.device().registrations(), 0);
    stranger.device().check_source(&mailbox.source(&stranger, ..).unwrap()).unwrap();
    assert!(stranger.device().live().iter().all(|live| !live.access.is_remote()));
}

#[test]
fn a_shortage_does_not_end_the_key_of_an_empty_fixed_arena_on_a_lazy_attachment() {
    alone().run(|| {
        let tenant = attach_lazily(TestDevice::new()).unwrap();
        let arena =
            Arena::builder().fixed(GIB, 32 * MIB).expose(&tenant, Access::REMOTE_READ).build().unwrap();
        let whole = arena.descriptor(&tenant).unwrap();
        attach(TestDevice::new().with_max_bytes(0)).unwrap_err();
        rdma_heap::trim();
        tenant.device().check_remote(&whole, Access::REMOTE_READ).unwrap();
    });
}
