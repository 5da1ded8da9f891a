//! A slow registration holds up only those who need it. Here it is stuck until the test lets it go, so a call
//! that waited for it would never return.

use std::io;
use std::pin::pin;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Attachment, Device, ErrorKind, Keys, Limits, attach, stats, trim};
use rdma_heap_test_support::*;

use crate::{lean_device, lean_nic, locate_whole};

#[derive(Clone)]
struct Slow {
    inner: TestDevice,
    /// Registrations of this many bytes or more are stuck.
    stuck_from: Arc<AtomicUsize>,
    is_stuck: Arc<AtomicBool>,
    threads: Arc<Mutex<Vec<std::thread::ThreadId>>>,
}

impl Slow {
    fn attach() -> Attachment<Self> {
        let inner = lean_device(usize::MAX);
        attach(Self {
            inner,
            stuck_from: Arc::new(GIB.into()),
            is_stuck: <_>::default(),
            threads: <_>::default(),
        })
        .unwrap()
    }

    fn let_go(&self) {
        self.stuck_from.store(usize::MAX, SeqCst);
    }
}

impl Device for Slow {
    type Key = Keys;
    type Registration = Keys;

    fn name(&self) -> &str {
        "slow"
    }

    fn limits(&self) -> Limits {
        self.inner.limits()
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, Keys)> {
        self.threads.lock().unwrap().push(std::thread::current().id());
        while memory.len() >= self.stuck_from.load(SeqCst) {
            self.is_stuck.store(true, SeqCst);
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: the test device asks the same of its caller as this does.
        unsafe { self.inner.register(memory, access) }
    }

    unsafe fn deregister(&self, keys: Keys) -> io::Result<()> {
        // SAFETY: the keys came from the inner device.
        unsafe { self.inner.deregister(keys) }
    }
}

/// Runs `body` while another thread is stuck in `block`.
fn while_stuck(nic: &Attachment<Slow>, block: impl FnOnce() + Send, body: impl FnOnce()) {
    // SAFETY: the call takes no pointer. It ends a test that hangs.
    unsafe { libc::alarm(60) };
    std::thread::scope(|scope| {
        scope.spawn(block);
        eventually("it is stuck", || nic.device().is_stuck.load(SeqCst));
        body();
        nic.device().let_go();
    });
}

fn poll<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn nobody_else_waits_while_a_gigabyte_is_registered() {
    for by in ["locate", "arena"] {
        alone().set("INITIAL", "2M").case(by).run(|| {
            let (nic, arena) = (Slow::attach(), Arena::builder().build().unwrap());
            let block = || match by {
                "locate" => nic.locate(&vec![0u8; GIB]).map(drop).unwrap(),
                _ => drop(arena.alloc(GIB).unwrap()),
            };
            while_stuck(&nic, block, || {
                let mut blocks = Vec::from_iter((0..100).map(|_| Vec::<u8>::with_capacity(3 * MIB)));
                nic.locate_mut(blocks[50].spare_capacity_mut()).unwrap();
                let _buffers = Vec::from_iter((0..40).map(|_| arena.alloc(MIB).unwrap()));
                arena.alloc_timeout(20 * MIB, Duration::from_secs(30)).unwrap();
                Arena::builder().expose(&nic, Access::REMOTE_READ).build().unwrap().alloc(100).unwrap();
                locate_whole(&lean_nic(), &mut blocks[99]);
                trim();
                assert_eq!(stats().devices.len(), 1);
            });
        });
    }
}

#[test]
fn a_timeout_is_kept_by_a_device_that_takes_one_registration_at_a_time() {
    alone().run(|| {
        let (nic, huge) = (Slow::attach(), vec![0u8; GIB]);
        let arena = Arena::builder().build().unwrap();
        while_stuck(
            &nic,
            || assert!(nic.locate(&huge).is_ok()),
            || {
                nic.device().stuck_from.store(0, SeqCst);
                // The first region needs no registration, so this needs no time.
                arena.alloc_timeout(4096, Duration::ZERO).unwrap();
                let error = arena.alloc_timeout(100 * MIB, Duration::from_millis(20)).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                assert_mentions(&error, &["being registered", "reserve"]);
            },
        );
        arena.alloc_timeout(100 * MIB, Duration::from_secs(30)).unwrap();
    });
}

#[test]
fn locate_async_registers_on_another_thread_and_can_be_cancelled() {
    alone().run(|| {
        let (nic, huge, mut other) = (Slow::attach(), vec![0u8; GIB], vec![0u8; 100 * MIB]);
        assert!(poll(pin!(nic.locate_async(&vec![1u8; 100]))).is_ready());
        assert!(matches!(poll(pin!(nic.locate_async(&[0u8; 8]))), Poll::Ready(Err(it)) if it.kind() == ErrorKind::NotInHeap));

        // Far more tasks than workers want the stuck block, and do not hold up one that wants another.
        let mut stuck = Vec::from_iter(huge.chunks(MIB).map(|part| Box::pin(nic.locate_async(part))));
        assert!(stuck.iter_mut().all(|task| poll(task.as_mut()).is_pending()));
        let sink = block_on(nic.locate_mut_async(&mut other)).unwrap();
        nic.device().inner.check_sink(&sink).unwrap();
        assert!(status("Threads:") <= 8);

        let last = stuck.pop().unwrap();
        drop(stuck);
        nic.device().let_go();
        nic.device().inner.check_source(&block_on(last).unwrap()).unwrap();
        let threads = nic.device().threads.lock().unwrap().clone();
        assert!(threads.len() == 3 && !threads[1..].contains(&std::thread::current().id()));

        nic.device().inner.fail_registrations(1, libc::EIO);
        assert_eq!(block_on(nic.locate_async(&vec![0u8; 2 * GIB])).unwrap_err().raw_os_error(), Some(libc::EIO));
    });
}

#[test]
fn a_block_may_be_freed_and_its_device_detached_behind_a_cancelled_locate() {
    alone().run(|| {
        for _ in 0..300 {
            let (nic, block) = (lean_nic(), vec![0u8; 70 * MIB]);
            _ = poll(pin!(nic.locate_async(&block)));
            let device = nic.device().clone();
            drop((block, nic));
            assert!(device.live().is_empty());
            trim();
        }
    });
}

#[test]
fn an_rkey_dies_with_its_arena_whatever_our_threads_are_doing() {
    alone().run(|| {
        let (nic, is_done) = (lean_nic(), AtomicBool::new(false));
        let late = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    trim()
                }
            });
            let outlives = |&round: &usize| {
                let arena = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build().unwrap();
                let buffer = block_on(arena.alloc_async(4096)).unwrap();
                if round % 2 == 0 {
                    _ = poll(pin!(arena.alloc_async(40 * MIB)));
                }
                let descriptor = buffer.descriptor(&nic).unwrap();
                if round % 4 < 2 {
                    drop((arena, buffer))
                } else {
                    drop((buffer, arena))
                }
                nic.device().check_remote(&descriptor, Access::REMOTE_WRITE).is_ok()
            };
            let late = (0..400).filter(outlives).count();
            is_done.store(true, SeqCst);
            late
        });
        assert_eq!(late, 0);
        eventually("only the first region is left", || nic.device().live().len() == 1);
    });
}

#[test]
fn a_device_that_asks_for_it_is_never_called_by_upkeep() {
    alone().run(|| {
        let mut limits = Limits::new();
        (limits.pins, limits.releases_in_background) = (false, false);
        let (particular, ordinary) = (attach(TestDevice::new().with_limits(limits)).unwrap(), lean_nic());
        let mut block = Vec::with_capacity(100 * MIB);
        locate_whole(&particular, &mut block);
        locate_whole(&ordinary, &mut block);
        drop(block);
        eventually("upkeep has been by", || ordinary.device().deregistrations() == 1);
        assert_eq!(particular.device().deregistrations(), 0);
        trim();
        assert_eq!(particular.device().deregistrations(), 1);
    });
}

#[test]
fn a_task_gets_an_empty_arenas_memory_from_a_device_that_upkeep_may_not_call() {
    alone().run(|| {
        let mut limits = Limits::new();
        (limits.pins, limits.releases_in_background) = (false, false);
        let _nic = attach(TestDevice::new().with_limits(limits)).unwrap();
        let arena = Arena::builder().pages(rdma_heap::Pages::Base).limit(8 * MIB).build().unwrap();
        drop([(); 8].map(|()| arena.alloc(MIB).unwrap()));
        block_on(arena.alloc_async(6 * MIB)).unwrap();
    });
}

#[test]
fn timeouts_are_kept_by_threads_that_all_want_the_same_new_memory() {
    alone().run(|| {
        let nic = Slow::attach();
        for _ in 0..20 {
            let arena = Arena::builder().pages(rdma_heap::Pages::Base).build().unwrap();
            let (start, returned) = (std::sync::Barrier::new(6), AtomicUsize::new(0));
            nic.device().stuck_from.store(0, SeqCst);
            nic.device().threads.lock().unwrap().clear();
            std::thread::scope(|scope| {
                let want = || {
                    (start.wait(), arena.alloc_timeout(100, Duration::ZERO), returned.fetch_add(1, SeqCst))
                };
                (0..6).for_each(|_| drop(scope.spawn(want)));
                // Only those that are themselves in the device stay.
                let in_device = || nic.device().threads.lock().unwrap().len();
                eventually("the others time out", || returned.load(SeqCst) + in_device() >= 6);
                nic.device().let_go();
            });
        }
    });
}
