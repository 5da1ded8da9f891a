//! Children of a process whose heap is registered.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rdma_heap::{ErrorKind, RegistrationCache, Verbs};
use rdma_heap_guest_tests::{Rig, fresh, in_child, is_pattern, kernel, pattern, while_threads_allocate};
use rdma_heap_test_support::{Hidden, MIB, Pages, assert_error, fail_on_this_thread, in_fork, page};

use crate::preallocated;

unsafe extern "C" {
    safe fn ibv_fork_init() -> i32;
}

#[test]
fn no_kind_of_child_faults_or_disturbs_the_parents_transfers() {
    for (pages, fork_init) in [("transparent", false), ("transparent", true), ("base", true), ("2M", false)] {
        preallocated("8M").set("PAGES", pages).run(|| {
            assert!(!fork_init || ibv_fork_init() == 0);
            let rig = Rig::new("rxe0");
            let (mut memory, mut seed) = (vec![0; 50_000], 0);
            let mut transfer = || {
                seed += 1;
                rig.carry_into(seed, &mut memory);
            };

            assert!(Command::new("true").status().unwrap().success());
            transfer();

            let (text, mut command) = (String::from("on the heap"), Command::new("true"));
            let read =
                move || if text == "on the heap" { Ok(()) } else { Err(std::io::ErrorKind::Other.into()) };
            // SAFETY: the closure only reads.
            assert!(unsafe { command.pre_exec(read) }.status().unwrap().success());
            transfer();

            // SAFETY: the line is terminated.
            assert_eq!(unsafe { libc::system(c"true".as_ptr()) }, 0);
            transfer();

            let mut inherited = pattern(7, MIB);
            in_child(|| {
                assert!(is_pattern(7, &inherited));
                inherited.fill(0);
                assert_error(rig.nic.locate(&inherited), ErrorKind::Forked, &["attach again"]);
            });
            assert!(is_pattern(7, &inherited));
            transfer();
        });
    }
}

#[test]
fn the_parent_keeps_its_pages_while_a_child_lives() {
    preallocated("8M").run(|| {
        let rig = Rig::new("rxe0");
        let mut memory = vec![0; 50_000];
        let (mut child_side, parent_side) = std::os::unix::net::UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                in_child(|| {
                    child_side.write_all(&[0]).and_then(|()| child_side.read_exact(&mut [0])).unwrap()
                })
            });
            (&parent_side).read_exact(&mut [0]).unwrap();
            // Were the pages shared, this write would move the parent off the ones that the NIC has.
            memory.fill(1);
            let carried =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rig.carry_into(1, &mut memory)));
            (&parent_side).write_all(&[0]).unwrap();
            carried.unwrap();
        });
    });
}

#[test]
fn a_child_may_drop_the_attachment_and_make_its_own() {
    preallocated("8M").run(|| {
        let Rig { wire, nic, port } = Rig::new("rxe0");
        let mut nic = Some(nic);
        in_child(|| {
            let before = kernel::deregistrations();
            let inherited = nic.as_ref().unwrap().device().clone();
            assert_eq!(rdma_heap::attach(inherited).unwrap_err().kind(), rdma_heap::ErrorKind::Forked);
            nic = None;
            assert_eq!(kernel::deregistrations(), before);
            Rig::new("rxe0").carry(1, 5000);
        });
        assert_eq!(kernel::pinned(), 8 * MIB);
        Rig { wire, nic: nic.unwrap(), port }.carry(2, 5000);
    });
}

#[test]
fn children_of_a_busy_process_exit_without_touching_its_registrations() {
    fresh().set("INITIAL", "2M").set("UPKEEP", "off").run(|| {
        let rig = Rig::new("rxe0");
        let (mut memory, before) = (vec![0; 5000], kernel::deregistrations());
        while_threads_allocate(8, || {
            (0..100).for_each(|seed| in_child(|| assert!(is_pattern(seed, &pattern(seed, 5000)))))
        });
        assert_eq!(kernel::deregistrations(), before);
        rig.carry_into(1, &mut memory);
    });
}

#[test]
fn children_get_back_what_libibverbs_hid_but_not_what_the_program_did() {
    preallocated("8M").run(|| {
        assert_eq!(ibv_fork_init(), 0);
        let (earlier, foreign) = (Hidden::in_block(), Hidden::in_mapping());
        let rig = Rig::new("rxe0");
        let cache = RegistrationCache::new(&rig.nic).unwrap();
        let all = [earlier, foreign, Hidden::in_block()];
        for memory in &all {
            let _held = cache.register(memory.bytes()).unwrap();
            assert_eq!(memory.in_child(), Hidden::ONLY_THE_MIDDLE);
        }
        let untouched = Pages::new(3);
        // SAFETY: it changes no byte, and no child reads the pages.
        assert_eq!(unsafe { libc::madvise(untouched.at(0).cast(), untouched.len(), libc::MADV_DONTFORK) }, 0);
        drop(cache.register(&untouched[page()..][..1]).unwrap());

        drop((cache, rig));
        // SAFETY: the page is mapped here. A child that lacks it dies, which is the answer.
        assert_ne!(in_fork(|| _ = unsafe { untouched.as_ptr().read_volatile() }), 0);
        assert_eq!(rdma_heap::stats().registered.current, 0);
        assert_eq!(all.map(|memory| memory.in_child()), [Hidden::ONLY_THE_MIDDLE; 3]);
    });
}

/// Has the guest's kernel give RHEL 8's release.
fn old_release() -> kernel::Change {
    kernel::Change::shell(
        "echo 4.18.0-553.el8 >/tmp/osrelease; mount --bind /tmp/osrelease /proc/sys/kernel/osrelease",
        "umount /proc/sys/kernel/osrelease",
    )
}

/// Attaches after `ibv_fork_init`, and says whether what is then registered is hidden from children.
fn stays_hidden() -> bool {
    assert_eq!(ibv_fork_init(), 0);
    let (nic, pages) = (rdma_heap::attach_lazily(Verbs::open_best().unwrap()).unwrap(), Pages::new(1));
    let cache = RegistrationCache::new(&nic).unwrap();
    let _held = cache.register(&pages).unwrap();
    // SAFETY: the page is mapped here. A child that lacks it dies, which is the answer.
    in_fork(|| _ = unsafe { pages.as_ptr().read_volatile() }) != 0
}

#[test]
fn an_old_release_that_copies_pinned_pages_is_treated_as_a_new_one() {
    let _old = old_release();
    let said = preallocated("8M").run(|| assert!(!stays_hidden()));
    assert_eq!(said.unwrap_or_default(), "");
}

#[test]
fn a_kernel_that_does_not_copy_pinned_pages_keeps_libibverbs_protection_and_is_named() {
    let _old = old_release();
    preallocated("8M").run_mentioning(&["does not copy pinned pages on fork", "posix_spawn"], || {
        // Then libibverbs cannot ask the kernel, over netlink.
        fail_on_this_thread(libc::SYS_socket, None, libc::EPROTONOSUPPORT);
        assert!(stays_hidden());
    });
}
