//! The io_uring device, against the real kernel. Each test has a ring of its own.

use std::alloc::{GlobalAlloc, Layout};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::NonNull;
use std::thread;

use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
use memmap2::MmapMut;
use rdma_heap::io_uring::{Ring, Slot};
use rdma_heap::{Access, Device, Error, ErrorKind, RdmaHeap, Settings, attach};
use rdma_heap_test_support::{MIB, alone, in_fork};

const TEXT: &[u8] = b"straight from the page cache";

/// An ordinary user may pin 8 MiB over all rings, so the heap is small and the tests take turns. It is
/// not the global allocator, so that the harness keeps no region occupied.
static HEAP: RdmaHeap = RdmaHeap::with(Settings::new().initial(2 * MIB).upkeep(false));

fn turn() -> impl Drop {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    // The heap takes its settings from its first use.
    with_block(MIB, |_| ());
    turn
}

/// Lends out a block of the heap, and gives it back to the kernel on another thread.
fn with_block<T>(len: usize, body: impl FnOnce(&mut [u8]) -> T) -> T {
    let layout = Layout::from_size_align(len, 1).unwrap();
    // SAFETY: the block is zeroed, and freed after its only borrow.
    let result = unsafe {
        let block = NonNull::new(HEAP.alloc_zeroed(layout)).unwrap().as_ptr();
        let result = body(std::slice::from_raw_parts_mut(block, len));
        HEAP.dealloc(block, layout);
        result
    };
    thread::spawn(rdma_heap::trim).join().unwrap();
    result
}

/// Reads `TEXT` from a file into a fixed buffer, and gives the request's result.
fn read_fixed(ring: &mut IoUring, into: *mut u8, key: u16) -> i32 {
    // SAFETY: the name is terminated, and the new descriptor is ours.
    let mut file = unsafe { File::from_raw_fd(libc::memfd_create(c"text".as_ptr(), 0)) };
    file.write_all(TEXT).unwrap();
    let read = ReadFixed::new(Fd(file.as_raw_fd()), into, TEXT.len() as u32, key).build();
    // SAFETY: the read is over when we return, and the kernel checks the range against the buffer.
    unsafe { ring.submission().push(&read) }.unwrap();
    ring.submit_and_wait(1).unwrap();
    ring.completion().next().unwrap().result()
}

/// The number of slots in use, as the kernel lists them.
fn slots_in_use(ring: &IoUring) -> usize {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", ring.as_raw_fd())).unwrap();
    let buffers = info.split_once("UserBufs:").expect("the kernel's list").1;
    buffers.lines().filter(|line| line.contains(": 0x") && !line.contains(": 0x0/")).count()
}

fn register(device: &Ring, memory: &[u8]) -> std::io::Result<(u16, Slot)> {
    // SAFETY: it is mapped, and each test keeps it so while it uses the key.
    unsafe { device.register(NonNull::from(memory), Access::LOCAL_READ) }
}

#[track_caller]
fn assert_error(error: Error, kind: ErrorKind, phrase: &str) {
    assert!(error.kind() == kind && error.to_string().contains(phrase), "{error:?}");
}

#[test]
fn a_region_takes_a_slot_and_gives_it_back() {
    let (_turn, mut ring) = (turn(), IoUring::new(2).unwrap());
    let disk = attach(Ring::new(&ring).unwrap()).unwrap();
    let (pointer, key) = with_block(4 * MIB, |data| {
        assert_eq!(slots_in_use(&ring), 1);
        let sink = disk.locate_mut(&mut data[MIB + 1..]).unwrap();
        let (pointer, key) = (sink.as_mut_ptr(), sink.key());
        assert_eq!(read_fixed(&mut ring, pointer, key), TEXT.len() as i32);
        assert!(data[MIB + 1..].starts_with(TEXT));
        assert_eq!(slots_in_use(&ring), 2);
        (pointer, key)
    });
    assert_eq!(read_fixed(&mut ring, pointer, key), -libc::EFAULT);
    disk.detach().unwrap();
    assert_eq!(slots_in_use(&ring), 0);
}

#[test]
fn a_ring_has_one_device_at_a_time() {
    let ring = IoUring::new(2).unwrap();
    let first = Ring::new(&ring).unwrap();
    assert_error(Ring::new(&ring).unwrap_err(), ErrorKind::InvalidInput, "already has fixed buffers");
    drop(first);
    // The kernels that keep the table have it empty, and it is the program's to remove.
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version: Vec<u32> = release.split('.').take(2).map(|number| number.parse().unwrap()).collect();
    assert_eq!(ring.submitter().unregister_buffers().is_ok(), version < vec![6, 13]);
    Ring::new(&ring).unwrap();
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let ring = IoUring::new(2).unwrap();
    assert_error(
        Ring::new(File::open("/dev/null").unwrap()).unwrap_err(),
        ErrorKind::InvalidInput,
        "not a ring",
    );
    for slots in [0, 16385] {
        assert_error(Ring::with_slots(&ring, slots).unwrap_err(), ErrorKind::InvalidInput, "1 to 16384");
    }
    Ring::with_slots(&ring, 16384).unwrap();
}

#[test]
fn a_reused_descriptor_is_left_alone() {
    let (_turn, closed, other) = (turn(), IoUring::new(2).unwrap(), IoUring::new(2).unwrap());
    let (page, devices) =
        (MmapMut::map_anon(4096).unwrap(), [&closed, &other].map(|it| Ring::new(it).unwrap()));
    register(&devices[1], &page).unwrap();
    // SAFETY: both descriptors are this test's.
    assert!(unsafe { libc::dup2(other.as_raw_fd(), closed.as_raw_fd()) } >= 0);
    let [device, _other_device] = devices;
    attach(device).unwrap().detach().unwrap();
    assert_eq!(slots_in_use(&other), 1);
}

#[test]
fn a_full_table_and_an_oversized_region_give_the_numbers() {
    let (_turn, ring) = (turn(), IoUring::new(2).unwrap());
    let disk = attach(Ring::with_slots(&ring, 1).unwrap()).unwrap();
    for (len, kind, phrase) in [
        (4 * MIB, ErrorKind::Device, "most registrations, 1"),
        (1025 * MIB, ErrorKind::Unsupported, "at most 1 GiB"),
    ] {
        assert_error(with_block(len, |data| disk.locate(data).unwrap_err()), kind, phrase);
    }
}

#[test]
fn read_only_memory_is_explained_and_costs_no_slot() {
    let (_turn, ring) = (turn(), IoUring::new(2).unwrap());
    let device = Ring::with_slots(&ring, 1).unwrap();
    let error = register(&device, TEXT).unwrap_err().downcast().unwrap();
    assert_error(error, ErrorKind::Unsupported, "even one that is only read");
    register(&device, &MmapMut::map_anon(4096).unwrap()).unwrap();
}

#[test]
fn a_table_that_the_program_removed_is_explained() {
    let (_turn, ring) = (turn(), IoUring::new(2).unwrap());
    let disk = attach(Ring::new(&ring).unwrap()).unwrap();
    ring.submitter().unregister_buffers().unwrap();
    let error = with_block(4 * MIB, |data| disk.locate(data).unwrap_err());
    assert_error(error, ErrorKind::InvalidInput, "lost its table");
    disk.detach().unwrap();
}

#[test]
fn a_single_issuer_unpins_what_other_threads_released() {
    let _turn = turn();
    let ring: IoUring = IoUring::builder().setup_single_issuer().build(2).unwrap();
    let disk = attach(Ring::new(&ring).unwrap()).unwrap();
    with_block(4 * MIB, |data| {
        let elsewhere = thread::scope(|scope| scope.spawn(|| disk.locate(data).unwrap_err()).join().unwrap());
        assert_error(elsewhere, ErrorKind::NotRegistered, "single issuer");
        disk.locate(data).unwrap();
    });
    assert_eq!(slots_in_use(&ring), 2);
    disk.device().flush().unwrap();
    assert_eq!(slots_in_use(&ring), 1);
}

#[test]
fn a_forked_child_leaves_the_shared_table_alone() {
    let (_turn, ring) = (turn(), IoUring::new(2).unwrap());
    let (device, page) = (Ring::new(&ring).unwrap(), MmapMut::map_anon(4096).unwrap());
    register(&device, &page).unwrap();
    // Only the child takes it, so this process still has its device afterwards.
    let mut inherited = Some(device);
    let status =
        in_fork(|| assert_eq!(attach(inherited.take().unwrap()).unwrap_err().kind(), ErrorKind::Forked));
    assert_eq!((status, slots_in_use(&ring)), (0, 1));
}

#[test]
fn a_ring_that_took_the_number_of_our_closed_descriptor_is_left_alone() {
    alone().run(|| {
        let (ring, other) = (IoUring::new(8).unwrap(), IoUring::new(8).unwrap());
        let (other_device, memory) = (Ring::new(&other).unwrap(), MmapMut::map_anon(4096).unwrap());
        let _others_slot = register(&other_device, &memory).unwrap();
        let lowest_free = File::open("/dev/null").unwrap().as_raw_fd();
        let device = Ring::new(&ring).unwrap();
        let (_, slot) = register(&device, &memory).unwrap();
        // SAFETY: this is the program's mistake, which the device must survive.
        assert_eq!(unsafe { libc::dup2(other.as_raw_fd(), lowest_free) }, lowest_free);

        let refused = register(&device, &memory).unwrap_err().downcast().unwrap();
        assert_error(refused, ErrorKind::InvalidInput, "close_range");
        // SAFETY: it came from this device.
        unsafe { device.deregister(slot) }.expect_err("the pages are still pinned");
        drop(device);
        assert_eq!(slots_in_use(&other), 1);
        assert!(std::fs::exists(format!("/proc/self/fd/{lowest_free}")).unwrap());
    });
}
