//! Providers with rules of their own: cxi, lnx and opx. `providers.c` has the stand-ins.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::thread;

use rdma_heap::{Access, Arena, Device, ErrorKind, RdmaHeap, RegistrationCache, attach};
use rdma_heap_device_tests::fabric::{Side, StandIn, ffi::*};
use rdma_heap_device_tests::turn;
use rdma_heap_test_support::{MIB, assert_error};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

fn sockets(mode: c_int) -> Arc<Side> {
    Side::open("sockets", "127.0.0.1", mode)
}

/// Sends one `Vec` into another, and compares them.
fn assert_sends(near: &Arc<Side>, far: &Arc<Side>) {
    let [here, there] = [near, far].map(|side| attach(side.device().unwrap()).unwrap());
    let (sent, mut received) = (Vec::from_iter((0..MIB).map(|index| (index % 251) as u8)), vec![0; MIB]);
    assert!(near.send(here.locate(&sent).unwrap(), far, there.locate_mut(&mut received).unwrap()));
    assert!(received == sent);
}

#[test]
fn cxi_sends_with_no_endpoint_and_asks_for_one_before_exposing() {
    let _turn = turn();
    let [near, far] = [(); 2].map(|()| sockets(FI_MR_PROV_KEY).imitating(StandIn::CxiCachingKeys));
    assert_sends(&near, &far);
    let there = attach(far.device().unwrap()).unwrap();
    let exposed = Arena::builder().expose(&there, Access::REMOTE_READ).build().and_then(|it| it.alloc(64));
    assert_error(exposed, ErrorKind::Unsupported, &["libfabric cxi", "FI_MR_ENDPOINT", "with_endpoint"]);
}

#[test]
fn a_cxi_key_is_read_only_after_its_region_is_bound_and_enabled() {
    let _turn = turn();
    for mode in [FI_MR_PROV_KEY, 0] {
        let (near, far) = (sockets(mode), sockets(mode).imitating(StandIn::Cxi));
        let here = attach(near.device().unwrap()).unwrap();
        let there = attach(far.with_endpoint(far.device().unwrap()).unwrap()).unwrap();
        let arena = Arena::builder().expose(&there, Access::REMOTE_WRITE).build().unwrap();
        let (target, mut bytes) = (arena.alloc_zeroed(7).unwrap(), vec![7u8; 7]);
        assert!(near.write(here.locate(&bytes).unwrap(), &far, target.descriptor(&there).unwrap()));
        bytes.fill(0);
        target.copy_out(0, &mut bytes).unwrap();
        assert_eq!(bytes, [7; 7]);

        let cache = RegistrationCache::new(&there).unwrap();
        // SAFETY: a literal keeps its pages for ever, and the peer only reads it.
        let held = unsafe { cache.register_raw(b"foreign".as_ptr(), 7, Access::REMOTE_READ) }.unwrap();
        assert!(near.read(here.locate_mut(&mut bytes).unwrap(), &far, held.descriptor().unwrap()));
        assert_eq!(bytes, b"foreign");
    }
}

#[test]
fn a_cxi_key_that_would_reach_all_registered_memory_must_be_accepted() {
    let (side, memory) = (sockets(FI_MR_PROV_KEY).imitating(StandIn::CxiCachingKeys), [0u8; 8]);
    let device = || side.device().unwrap();
    let expose = |device: &rdma_heap::libfabric::Domain| {
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        // SAFETY: the memory outlives the registration, which is this device's, and no peer gets its key.
        unsafe {
            device.register(NonNull::from(&memory[..]), rights).and_then(|(_, it)| device.deregister(it))
        }
    };
    let strict = side.with_endpoint(device()).unwrap();
    assert!(expose(&strict).unwrap_err().to_string().contains("FI_CXI_PROV_KEY_CACHE=0"));
    // SAFETY: there is no peer.
    let (before, after) = unsafe {
        (
            side.with_endpoint(device().with_implied_rights()),
            side.with_endpoint(device()).map(|it| it.with_implied_rights()),
        )
    };
    for accepting in [before.unwrap(), after.unwrap()] {
        expose(&accepting).unwrap();
        assert_ne!(accepting.identity(), strict.identity(), "they would share registrations");
        assert_ne!(accepting.identity(), device().identity());
    }
    assert_eq!(side.open_regions(), 0);
}

#[test]
fn an_endpoint_with_no_lock_is_never_used_from_our_threads() {
    let side = sockets(0).imitating(StandIn::Cxi);
    let device = side.device_described(|domain| domain.threading = FI_THREAD_DOMAIN + 1).unwrap();
    assert_error(side.with_endpoint(device), ErrorKind::Unsupported, &["FI_THREAD_SAFE"]);
}

/// The real `sockets` provider binds regions only to counters and queues.
#[test]
fn a_region_that_cannot_be_bound_is_closed_and_the_call_is_named() {
    let (side, memory) = (sockets(0), [0u8; 8]);
    let device = side.device_described(|domain| domain.mr_mode |= FI_MR_ENDPOINT).unwrap();
    let device = side.with_endpoint(device).unwrap();
    // SAFETY: the memory outlives the call.
    let refusal = unsafe { device.register(NonNull::from(&memory[..]), Access::REMOTE_READ) }.unwrap_err();
    assert!(refusal.to_string().contains("fi_mr_bind failed: Invalid argument"), "{refusal}");
    // Dropping the side aborts if a region is still open.
}

#[test]
fn an_endpoint_is_checked_and_then_ignored_by_a_provider_that_needs_none() {
    let side = sockets(0);
    let device = || side.device().unwrap();
    assert_eq!(side.with_endpoint(device()).unwrap().identity(), device().identity());
    for mistake in [ptr::null_mut(), device().as_raw()] {
        // SAFETY: it is null, or an object that the side keeps open.
        assert_error(
            unsafe { device().with_endpoint(mistake, ()) },
            ErrorKind::InvalidInput,
            &["not a fid_ep"],
        );
    }
}

#[test]
fn lnx_registers_though_it_has_only_fi_mr_regattr() {
    let _turn = turn();
    let [near, far] = [(); 2].map(|()| sockets(0).imitating(StandIn::Lnx));
    assert_sends(&near, &far);
}

#[test]
#[ignore = "needs libfabric 2: run scripts/lnx-provider"]
fn the_real_lnx_sends_from_the_heap() {
    let _turn = turn();
    let [near, far] = [(); 2].map(|()| Side::open("lnx", "", 0));
    assert_sends(&near, &far);
}

#[test]
fn two_threads_never_enter_lnx_at_once() {
    let (side, memory) = (sockets(0).imitating(StandIn::Lnx), [0u8; 8]);
    thread::scope(|scope| {
        for device in [(); 4].map(|()| side.device().unwrap()) {
            let memory = &memory[..];
            scope.spawn(move || {
                for _ in 0..20 {
                    // SAFETY: the memory outlives the registration, which is this device's.
                    unsafe {
                        device.deregister(device.register(memory.into(), Access::LOCAL_READ).unwrap().1)
                    }
                    .unwrap();
                }
            });
        }
    });
    assert_eq!(side.open_regions(), 0);
}

#[test]
fn an_lnx_descriptor_is_never_shared_between_links_nor_given_to_one_that_may_add_rights() {
    let (side, memory) = (sockets(FI_MR_PROV_KEY).imitating(StandIn::Lnx), [0u8; 8]);
    for (links, has_descriptor) in [("cxi0", true), ("mlx5_0", false), ("shm+cxi0", false)] {
        side.rename("lnx", links);
        let device = side.device().unwrap();
        // SAFETY: the memory outlives the registration.
        let (key, region) =
            unsafe { device.register(NonNull::from(&memory[..]), Access::LOCAL_READ) }.unwrap();
        // SAFETY: it is this device's.
        unsafe { device.deregister(region) }.unwrap();
        assert_eq!(!key.desc().is_null(), has_descriptor, "{links}");
    }
    let needing_one = side.device_described(|domain| domain.mr_mode |= FI_MR_LOCAL);
    assert_error(needing_one, ErrorKind::Unsupported, &["lnx on shm+cxi0", "several links"]);
}

#[test]
fn descriptors_for_a_gpus_own_transfers_do_not_stop_the_hosts() {
    let _turn = turn();
    let (near, far) = (sockets(0), sockets(0));
    near.device_described(|domain| domain.mr_mode |= FI_MR_XPU_DESC).unwrap();
    assert_sends(&near, &far);
}

#[test]
fn opx_is_refused_by_name_though_it_claims_to_be_thread_safe() {
    let side = sockets(0);
    side.rename("opx", "hfi1_0");
    let device = side.device_described(|domain| assert_eq!(domain.threading, FI_THREAD_SAFE));
    assert_error(device, ErrorKind::Unsupported, &["libfabric opx on hfi1_0", "no lock", "FI_PROVIDER"]);
}
