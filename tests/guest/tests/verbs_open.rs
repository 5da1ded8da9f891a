//! Opening a device: each way of failing has its own error, and what is opened is released.
//!
//! Nothing here uses the `ibverbs` crate, so this program starts without libibverbs.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_heap::internal::system;
use rdma_heap::survey::{self, GidKind};
use rdma_heap::{Access, Device, ErrorKind, Verbs};
use rdma_heap_guest_tests::kernel::{self, Change};
use rdma_heap_guest_tests::{fresh, in_child};
use rdma_heap_test_support::{MIB, assert_error, eventually};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

#[track_caller]
fn assert_refused(opened: Result<Verbs, rdma_heap::Error>, kind: ErrorKind, phrases: &[&str]) {
    assert_error(opened, kind, phrases);
    assert!(vec![1u8; 8 * MIB].iter().all(|&byte| byte == 1), "allocation goes on");
}

fn hide(path: &str) -> Change {
    Change::shell(&format!("mount -t tmpfs none {path}"), &format!("umount {path}"))
}

#[test]
fn a_missing_library_names_its_package() {
    let _gone = Change::shell(
        "for file in /usr/lib/*/libibverbs.so.1; do mv $file ${file%/*}/hidden-verbs; done",
        "for file in /usr/lib/*/hidden-verbs; do mv $file ${file%/*}/libibverbs.so.1; done",
    );
    fresh().run(|| {
        assert_refused(
            Verbs::open_best(),
            ErrorKind::NoLibrary,
            &["No such file", "apt install libibverbs1"],
        );
    });
}

#[test]
fn a_missing_provider_names_the_device_and_the_package() {
    let _gone = hide("/etc/libibverbs.d");
    fresh().run(|| {
        assert_refused(Verbs::open_best(), ErrorKind::NoProvider, &["rxe0", "ibverbs-providers"]);
        assert_refused(Verbs::open("rxe1"), ErrorKind::NoProvider, &["rxe1"]);
    });
}

#[test]
fn with_no_device_the_error_says_how_to_make_one() {
    let _gone = Change::shell(
        "for i in 0 1; do rdma link delete rxe$i; done",
        "for i in 0 1; do rdma link add rxe$i type rxe netdev eth$i; done; chmod 666 /dev/infiniband/*",
    );
    fresh().run(|| {
        assert_refused(Verbs::open_best(), ErrorKind::NoDevice, &["no RDMA device", "rdma link add"]);
        assert_refused(Verbs::open("rxe0"), ErrorKind::NoDevice, &["no RDMA device", "rdma link add"]);
    });
}

#[test]
fn a_container_without_the_device_file_is_told_to_pass_it() {
    let _gone = hide("/dev/infiniband");
    fresh().run(|| {
        assert_refused(Verbs::open_best(), ErrorKind::NoDevice, &["/dev/infiniband/uverbs", "--device"]);
    });
}

#[test]
fn a_user_without_permission_is_told_which_file() {
    let _closed = Change::shell("chmod 600 /dev/infiniband/*", "chmod 666 /dev/infiniband/*");
    fresh().user(8 * MIB).run(|| {
        assert_refused(Verbs::open_best(), ErrorKind::PermissionDenied, &["rxe0", "/dev/infiniband/uverbs"]);
    });
}

#[test]
fn a_port_that_is_down_is_named_and_the_default_passes_over_it() {
    // Taking one end of the pair down takes both devices down, so make a third that sorts first.
    let _down = Change::shell(
        "ip link add idle0 type veth peer name idle1; rdma link add dead type rxe netdev idle0",
        "rdma link delete dead; ip link delete idle0",
    );
    fresh().run(|| {
        assert_refused(Verbs::open("dead"), ErrorKind::PortDown, &["dead", "port 1 is down", "ip link set"]);
        assert_eq!(Verbs::open_best().unwrap().name(), "rxe0");
        assert!(!survey::nic("dead").unwrap().ports[0].active);
    });
}

#[test]
fn a_misspelt_name_lists_the_real_ones() {
    fresh().run(|| {
        assert_refused(Verbs::open("rxe_0"), ErrorKind::NoDevice, &["\"rxe_0\"", "rxe0, rxe1"]);
        assert_refused(Verbs::open("../\0\n"), ErrorKind::NoDevice, &[r#""../\0\n""#]);
        // SAFETY: null is allowed.
        assert_refused(
            unsafe { Verbs::from_raw_pd(ptr::null_mut(), ()) },
            ErrorKind::InvalidInput,
            &["null"],
        );
    });
}

#[test]
fn the_survey_agrees_with_ibv_devinfo() {
    fresh().run(|| {
        let info =
            std::process::Command::new("ibv_devinfo").args(["-v", "-d", "rxe1"]).output().unwrap().stdout;
        let info = String::from_utf8(info).unwrap();
        let says = |label| info.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim();
        let survey::Route { nic, port, gid, .. } = survey::route(Some("rxe1"), None).unwrap();
        // Soft-RoCE claims more than it takes.
        assert_eq!((nic.limits.max_len, says("max_mr_size:")), (1 << 30, "0xffffffffffffffff"));
        assert_eq!(nic.limits.max_registrations.to_string(), says("max_mr:"));
        assert_eq!(nic.limits, Verbs::open("rxe1").unwrap().limits());
        assert_eq!(nic.on_demand_paging, info.contains("ODP_SUPPORT"));
        assert_eq!(nic.on_demand_paging, Verbs::open("rxe1").unwrap().with_on_demand_paging().is_ok());
        assert_eq!(port.link_layer, says("link_layer:"));
        assert_eq!(format!("{:#x}", port.max_message), says("max_msg_sz:"));
        assert!(says("active_mtu:").starts_with(&format!("{} ", port.mtu)));
        assert_eq!((gid.kind, gid.address.to_canonical().to_string()), (GidKind::RoceV2, "192.0.2.2".into()));
        assert_eq!(survey::names().unwrap(), ["rxe0", "rxe1"]);
        let library = system::library().unwrap();
        assert!(library.kernel_copies_on_fork && library.path.unwrap().contains("libibverbs.so"));
    });
}

#[test]
fn dropping_the_last_clone_closes_the_device() {
    fresh().run(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let device = Verbs::open_best().unwrap();
        let clone = device.clone();
        drop(device);
        assert!(descriptors() > before);
        drop(clone);
        assert_eq!(descriptors(), before);
    });
}

#[test]
fn a_borrowed_domain_has_its_lenders_identity_and_keeps_its_owner() {
    fresh().run(|| {
        let lender = Arc::new(Verbs::open_best().unwrap());
        // SAFETY: the clone keeps the domain alive.
        let borrowed = unsafe { Verbs::from_raw_pd(lender.raw_pd(), lender.clone()) }.unwrap();
        assert_eq!((borrowed.name(), borrowed.raw_context()), ("rxe0", lender.raw_context()));
        assert_eq!(borrowed.identity(), lender.identity());
        assert_ne!(borrowed.clone().with_relaxed_ordering().unwrap().identity(), lender.identity());
        assert_ne!(Verbs::open_best().unwrap().identity(), lender.identity());
        assert_eq!(Arc::strong_count(&lender), 2);
        drop(borrowed);
        assert_eq!(Arc::strong_count(&lender), 1);
    });
}

#[test]
fn a_child_that_drops_the_device_leaves_the_parents_domain_alone() {
    fresh().run(|| {
        let mut device = Some(Verbs::open_best().unwrap());
        in_child(|| device = None);
        let device = device.unwrap();
        let (mut memory, before) = (vec![0u8; MIB], kernel::registrations());
        // SAFETY: the memory outlives the registration.
        let (_, region) =
            unsafe { device.register(NonNull::from(&mut memory[..]), Access::LOCAL_WRITE) }.unwrap();
        assert_eq!((kernel::registrations() - before, kernel::pinned() >= MIB), (1, true));
        // SAFETY: it is this device's.
        unsafe { device.deregister(region) }.unwrap();
        eventually("the pin is gone", || kernel::pinned() == 0);
    });
}
