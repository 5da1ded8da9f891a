//! Segments, and what a program or its own device can learn of the heap.

use std::io;
use std::ptr::NonNull;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Device, Error, ErrorKind, Keys, Pages, attach, attach_lazily};
use rdma_heap_test_support::*;

#[test]
fn a_value_and_a_string_are_located_at_their_own_bytes() {
    let nic = attach(TestDevice::new()).unwrap();
    let (mut header, text) = (Box::new([1u32; 5]), String::from("grüß"));
    let source = nic.locate_value(&header[2]).unwrap();
    assert_eq!((source.as_ptr(), source.len()), (header[2..].as_ptr().cast(), 4));
    let sink = nic.locate_value_mut(&mut *header).unwrap();
    assert!(sink.len() == 20 && nic.device().check_sink(&sink).is_ok());
    let source = nic.locate_str(&text[1..]).unwrap();
    assert_eq!((source.as_ptr(), source.len()), (text[1..].as_ptr(), 5));
    assert_eq!(nic.locate_str("a literal").unwrap_err().kind(), ErrorKind::NotInHeap);
}

#[test]
fn a_part_of_a_segment_keeps_its_key_and_cannot_leave_it() {
    let nic = attach(TestDevice::new()).unwrap();
    let mut data = vec![0u16; 500];
    let start = data.as_ptr() as u64;
    let part = nic.locate(&data).unwrap().slice(100..).unwrap().slice(..=9).unwrap();
    assert!((part.addr(), part.len()) == (start + 100, 10) && nic.device().check_source(&part).is_ok());
    assert!(part.slice(..11).is_none() && part.slice(..=usize::MAX).is_none() && part.split_at(11).is_none());
    assert!(part.slice(10..).unwrap().is_empty());

    let (head, mut body) = nic.locate_mut(&mut data).unwrap().split_at(64).unwrap();
    assert_eq!((head.addr(), head.len(), body.addr(), body.len()), (start, 64, start + 64, 936));
    assert!(body.slice(1..937).is_none());
    nic.device().check_sink(&body.slice(1..936).unwrap()).unwrap();
}

#[test]
fn an_exposed_heap_gives_no_descriptor_that_a_nic_would_refuse() {
    alone().run(|| {
        // SAFETY: the test device has no peers.
        let expose = |access| unsafe { rdma_heap::attach_exposed(TestDevice::new(), access) };
        assert_eq!(expose(Access::LOCAL_WRITE).unwrap_err().kind(), ErrorKind::InvalidInput);
        let (nic, data) = (expose(Access::REMOTE_READ).unwrap(), vec![0u8; 64]);
        nic.device().check_remote(&nic.descriptor(&data[8..]).unwrap(), Access::REMOTE_READ).unwrap();

        let arena = Arena::builder().expose(&nic, Access::REMOTE_READ).build().unwrap();
        let mailbox = arena.alloc(64).unwrap();
        arena.revoke().unwrap();
        assert_eq!(nic.descriptor(&mailbox.into_buffer().unwrap()).unwrap_err().kind(), ErrorKind::Revoked);
    });
}

#[test]
fn an_outside_devices_own_error_reaches_the_caller_and_is_counted() {
    struct Unplugged;
    impl Device for Unplugged {
        type Key = Keys;
        type Registration = ();

        fn name(&self) -> &str {
            "fpga0"
        }

        unsafe fn register(&self, _: NonNull<[u8]>, _: Access) -> io::Result<(Keys, ())> {
            Err(Error::new(ErrorKind::PortDown, "no link.").with_raw_os_error(libc::ENETDOWN).into())
        }

        unsafe fn deregister(&self, (): ()) -> io::Result<()> {
            unreachable!("nothing was registered")
        }
    }

    alone().run(|| {
        let (_working, broken) = (attach(TestDevice::new()).unwrap(), attach_lazily(Unplugged).unwrap());
        let error = broken.locate(&vec![0u8; 64]).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::PortDown, Some(libc::ENETDOWN)));
        assert_eq!(error.to_string(), "no link.");
        attach(Unplugged).unwrap_err();

        let stats = rdma_heap::stats();
        let by_device: Vec<_> = stats.devices.iter().map(|device| device.registrations_failed).collect();
        assert_eq!((stats.registrations_failed, &by_device[..]), (2, &[0, 1][..]));
        assert_mentions(&stats, &["1 registration made, 2 failed"]);
    });
}

#[test]
fn the_settings_in_force_are_those_of_the_variables() {
    let heap = alone().set("LIMIT", "1G").set("LARGEST_REGION", "32M").set("PAGES", "base");
    heap.set("BASE", "0x200000000000").set("UPKEEP", "0").run(|| {
        let it = rdma_heap::settings().unwrap();
        assert_eq!((it.get_initial(), it.get_limit()), (Some(64 * MIB), Some(GIB)));
        assert_eq!(
            (it.get_largest_region(), it.get_pages(), it.get_upkeep()),
            (32 * MIB, Pages::Base, false)
        );
        assert_eq!(it.get_base(), Some(rdma_heap::base().addr()));
        assert_eq!((it.get_numa_node(), it.numa_node(1).get_numa_node()), (None, Some(1)));
    });
}
