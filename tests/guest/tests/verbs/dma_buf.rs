//! A real dma-buf, in place of a GPU's memory. No software NIC can register one.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use rdma_heap::{Access, Arena, DeviceMemory, ErrorKind, Verbs, attach_lazily};
use rdma_heap_guest_tests::fresh;
use rdma_heap_test_support::{MIB, assert_error};

/// A udmabuf, and addresses for it that fault on the CPU.
fn device_memory(len: usize, claimed: usize) -> Result<DeviceMemory, rdma_heap::Error> {
    const UDMABUF_CREATE: libc::Ioctl = 0x4018_7542;
    #[repr(C)]
    struct Request {
        memfd: i32,
        flags: u32,
        offset: u64,
        size: u64,
    }
    let maker = File::options().read(true).write(true).open("/dev/udmabuf").unwrap();
    // SAFETY: each call is given what it reads, and each descriptor is new. The mapping is never removed.
    unsafe {
        let pages = File::from_raw_fd(libc::memfd_create(c"pages".as_ptr(), libc::MFD_ALLOW_SEALING));
        pages.set_len(len as u64).unwrap();
        assert_eq!(libc::fcntl(pages.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK), 0);
        let request = Request { memfd: pages.as_raw_fd(), flags: 0, offset: 0, size: len as u64 };
        let dma_buf = libc::ioctl(maker.as_raw_fd(), UDMABUF_CREATE, &request);
        assert!(dma_buf >= 0, "{}", std::io::Error::last_os_error());
        let start = libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, libc::MAP_SHARED, dma_buf, 0);
        assert_ne!(start, libc::MAP_FAILED);
        DeviceMemory::new(start.addr(), claimed, Some((OwnedFd::from_raw_fd(dma_buf), 0)), ())
            // A new udmabuf has zeros, and no buffer of it is ever used.
            .map(|memory| memory.cleared_by(|_, _| Ok(())))
    }
}

#[test]
fn a_real_dma_buf_reaches_libibverbs_and_its_refusal_is_explained() {
    fresh().run(|| {
        let nic = attach_lazily(Verbs::open("rxe0").unwrap()).unwrap();
        let phrases =
            ["rxe0", "by dma-buf (Operation not supported", "by address (Bad address", "software device"];
        assert_error(device_memory(2 * MIB, 4 * MIB), ErrorKind::InvalidInput, &["has only 2 MiB"]);
        let exposed = Arena::builder().expose(&nic, Access::REMOTE_WRITE);
        assert_error(
            exposed.build_over(device_memory(2 * MIB, 2 * MIB).unwrap()),
            ErrorKind::Unsupported,
            &phrases,
        );

        let local = Arena::builder().build_over(device_memory(2 * MIB, 2 * MIB).unwrap()).unwrap();
        let buffer = local.alloc(MIB).unwrap();
        assert_error(buffer.source(&nic, ..), ErrorKind::Unsupported, &phrases);
        assert_error(
            nic.grant(buffer, Access::REMOTE_READ).map_err(Into::into),
            ErrorKind::Unsupported,
            &phrases,
        );
        nic.detach().unwrap();
    });
}
