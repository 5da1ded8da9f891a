//! What a server with many clients needs of arenas, on a real device: a cheap domain for each, an end to their
//! access, and buffers that its worker processes can read.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rdma_heap::{Access, Arena, ArenaView, Attachment, Descriptor, ErrorKind, Pages};
use rdma_heap_guest_tests::{Port, Result, assert_denied, fresh, is_pattern, kernel, pattern, port};
use rdma_heap_test_support::{MIB, assert_error, eventually};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

/// A protection domain of its own.
struct Domain {
    nic: Attachment,
    port: Port,
}

impl Domain {
    fn on(device: &str) -> Self {
        let port = port(device);
        Self { nic: rdma_heap::attach_lazily(port.verbs().unwrap()).unwrap(), port }
    }

    /// Writes as a peer of `server` would, on a new connection, since a refusal ends one.
    fn write(&self, server: &Self, target: Descriptor, seed: u64) -> Result {
        let (wire, data) = (self.port.loopback_to(&server.port)?, pattern(seed, target.length as usize));
        // SAFETY: if it is allowed, it lands in an exposed arena.
        unsafe { wire.write(self.nic.locate(&data)?, target) }
    }

    fn read(&self, server: &Self, target: Descriptor) -> Result {
        let (wire, mut data) = (self.port.loopback_to(&server.port)?, vec![0u8; target.length as usize]);
        // SAFETY: the sink is bytes.
        unsafe { wire.read(self.nic.locate_mut(&mut data)?, target) }
    }
}

#[test]
fn six_tenants_pin_under_24_mib_and_cannot_use_each_others_keys() {
    for limit in [usize::MAX, 32 << 10] {
        fresh().run(|| {
            let tenants = [(); 6].map(|()| Domain::on("rxe0"));
            assert_eq!(kernel::pinned(), 0);
            let mailboxes = tenants.each_ref().map(|tenant| {
                let arena = Arena::builder().limit(limit).expose(&tenant.nic, Access::REMOTE_WRITE);
                arena.build().unwrap().alloc_zeroed(4096).unwrap()
            });
            let for_mailboxes = kernel::pinned();
            println!("six mailboxes under a limit of {limit} pin {for_mailboxes} bytes");
            assert!(for_mailboxes <= 6 * limit.saturating_mul(2).min(2 * MIB));

            let client = Domain::on("rxe1");
            for (number, (tenant, mailbox)) in tenants.iter().zip(&mailboxes).enumerate() {
                let descriptor = mailbox.descriptor(&tenant.nic).unwrap();
                client.write(tenant, descriptor, number as u64).unwrap();
                assert_denied(client.write(&tenants[(number + 1) % 6], descriptor, 99));
                // SAFETY: both writes are over.
                assert!(is_pattern(number as u64, unsafe { mailbox.as_slice() }));
            }
            drop(client);
            assert_eq!(kernel::pinned(), for_mailboxes);

            let reply = pattern(7, 100);
            tenants.iter().for_each(|tenant| _ = tenant.nic.locate(&reply).unwrap());
            println!("and {} once each has located a reply in the heap", kernel::pinned());
            assert_eq!(kernel::pinned() - for_mailboxes, 6 * 2 * MIB);
        });
    }
}

#[test]
fn a_peer_is_refused_after_a_revocation_and_the_buffers_can_still_be_sent() {
    fresh().run(|| {
        let (server, client) = (Domain::on("rxe0"), Domain::on("rxe1"));
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let arena = Arena::builder().expose(&server.nic, rights).build().unwrap();
        let buffers = [4096, 3 * MIB].map(|len| arena.alloc(len).unwrap());
        let given = buffers.each_ref().map(|it| it.descriptor(&server.nic).unwrap().slice(0, 4096).unwrap());
        given.iter().for_each(|&descriptor| client.write(&server, descriptor, 1).unwrap());
        assert_ne!(given[0].rkey, given[1].rkey);

        let (before, exposed) = (kernel::pinned(), arena.stats().held.current);
        arena.revoke().unwrap();
        assert!(before - kernel::pinned() >= exposed);
        assert_error(arena.alloc(64), ErrorKind::Revoked, &["revoked"]);

        for (buffer, old) in buffers.into_iter().zip(given) {
            let (plain, mut received) = (buffer.into_buffer().unwrap(), vec![0u8; 4096]);
            let source = server.nic.locate(&plain[..4096]).unwrap();
            // Neither the old key works, nor that of the registration which has just been made.
            for descriptor in [old, Descriptor { rkey: source.key().rkey, ..old }] {
                assert_denied(client.write(&server, descriptor, 2));
                assert_denied(client.read(&server, descriptor));
            }
            let wire = server.port.loopback_to(&client.port).unwrap();
            // SAFETY: both are bytes.
            unsafe { wire.send(source, client.nic.locate_mut(&mut received).unwrap()) }.unwrap();
            assert!(is_pattern(1, &received));
        }
    });
}

#[test]
fn python_reads_in_place_what_rdma_wrote_into_a_shared_arena() {
    const LEN: usize = 100_000;
    for pages in [Pages::Auto, Pages::Huge2M] {
        fresh().run(|| {
            let (server, client) = (Domain::on("rxe0"), Domain::on("rxe1"));
            let builder = Arena::builder().limit(256 * MIB).pages(pages).shared();
            let arena = builder.expose(&server.nic, Access::REMOTE_WRITE).build().unwrap();
            let (_first, value) = (arena.alloc(2 * MIB).unwrap(), arena.alloc(LEN).unwrap());
            let huge = ["ShmemPmdMapped:", "Private_Hugetlb:", "Shared_Hugetlb:"]
                .map(|label| kernel::bytes("/proc/self/smaps_rollup", label));
            assert_eq!(huge.iter().sum::<usize>(), arena.stats().held.current);

            let (mut socket, theirs) = UnixStream::pair().unwrap();
            let mut python = Command::new("/usr/bin/python3")
                .args(["-I", "-S", "-c", include_str!("read_arena.py")])
                .args([value.file_offset().unwrap(), LEN].map(|number| number.to_string()))
                .stdin(arena.read_only_fd().unwrap())
                .stdout(OwnedFd::from(theirs))
                .spawn()
                .unwrap();
            // This process never touches the bytes, and Python makes its view only once.
            for seed in [1, 2] {
                client.write(&server, value.descriptor(&server.nic).unwrap(), seed).unwrap();
                let mut seen = vec![0; LEN];
                socket.write_all(b"?").and_then(|()| socket.read_exact(&mut seen)).unwrap();
                assert!(is_pattern(seed, &seen));
            }
            drop(socket);
            assert!(python.wait().unwrap().success());
        });
    }
}

#[test]
fn a_shared_arena_takes_no_hugetlb_page_for_a_refusal_and_keeps_none_after_its_end() {
    fresh().run(|| {
        let count = |name| {
            let path = format!("/sys/kernel/mm/hugepages/hugepages-2048kB/{name}_hugepages");
            std::fs::read_to_string(path).unwrap().trim().parse::<usize>().unwrap()
        };
        let (pool, server) = (count("free"), Domain::on("rxe0"));
        let builder = Arena::builder().limit(8 * pool * MIB).pages(Pages::Huge2M).shared();
        let arena = builder.expose(&server.nic, Access::REMOTE_READ).build().unwrap();
        let view = ArenaView::map(arena.fd().unwrap()).unwrap();
        assert_error(arena.alloc(2 * (pool + 1) * MIB), ErrorKind::OutOfMemory, &["nr_hugepages"]);
        assert_eq!((count("free"), count("resv")), (pool, 0));

        let burst = arena.alloc(8 * MIB).unwrap();
        assert_eq!((count("free"), kernel::pinned()), (pool - 4, 8 * MIB));
        drop(burst);
        // A reader may have pinned them.
        rdma_heap::trim();
        assert_eq!((count("free"), kernel::pinned()), (pool - 4, 0));
        drop((view, arena));
        eventually("the pages are back in the pool", || (count("free"), kernel::pinned()) == (pool, 0));
    });
}
