use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Device, ErrorKind, attach};
use rdma_heap_test_support::*;

use crate::fill;

#[test]
fn a_blocked_alloc_times_out_with_the_numbers() {
    let arena = Arena::builder().limit(MIB).build().unwrap();
    let (_held, start) = (arena.alloc(MIB).unwrap(), Instant::now());
    let error = arena.alloc_timeout(100, Duration::from_millis(50)).unwrap_err();
    assert!(start.elapsed() >= Duration::from_millis(50));
    assert_eq!((error.kind(), arena.stats().refusals), (ErrorKind::TimedOut, 1));
    assert_mentions(&error, &["100 bytes", "1 MiB"]);
}

#[test]
fn no_wake_up_is_lost_among_threads_and_tasks_of_mixed_sizes() {
    let arena = Arena::builder().limit(256 * KIB).build().unwrap();
    thread::scope(|scope| {
        for seed in 0..8 {
            let (arena, mut random) = (&arena, Random(seed));
            scope.spawn(move || {
                for _ in 0..4000 {
                    let (size, start) = ([64, 8000, 100 * KIB, 256 * KIB][random.below(4)], Instant::now());
                    let buffer = match seed % 2 {
                        0 => arena.alloc_timeout(size, Duration::from_secs(120)),
                        _ => block_on(arena.alloc_async(size)),
                    };
                    assert!(
                        buffer.is_ok() && start.elapsed() < Duration::from_secs(120),
                        "a wake-up was lost"
                    );
                    if random.below(16) == 0 {
                        thread::yield_now();
                    }
                }
            });
        }
    });
}

#[test]
fn a_cancelled_waiter_passes_its_wake_up_on() {
    let arena = Arena::builder().reserve(MIB).limit(MIB).build().unwrap();
    let (mut held, tasks) = (fill(&arena, 64 * KIB), [Task::new(), Task::new()]);
    let (mut first, mut second) =
        (Box::pin(arena.alloc_async(64 * KIB)), Box::pin(arena.alloc_async(64 * KIB)));
    assert!(tasks[0].poll(first.as_mut()).is_pending() && tasks[1].poll(second.as_mut()).is_pending());
    held.pop();
    assert!(tasks[0].was_woken() && !tasks[1].was_woken());
    drop(first);
    assert!(tasks[1].was_woken() && tasks[1].poll(second.as_mut()).is_ready());
}

#[test]
fn a_small_waiter_is_not_stuck_behind_a_large_one() {
    let arena = Arena::builder().reserve(MIB).limit(MIB).build().unwrap();
    let (mut held, tasks) = (fill(&arena, 64 * KIB), [Task::new(), Task::new()]);
    let (mut large, mut small) = (pin!(arena.alloc_async(MIB)), pin!(arena.alloc_async(100)));
    assert!(tasks[0].poll(large.as_mut()).is_pending() && tasks[1].poll(small.as_mut()).is_pending());
    held.pop();
    assert!(tasks[1].was_woken() && tasks[1].poll(small).is_ready());
}

#[test]
fn a_task_neither_registers_nor_faults_on_its_own_thread() {
    struct Witness(Arc<Mutex<Vec<ThreadId>>>);
    impl Device for Witness {
        type Key = ();
        type Registration = ();
        fn name(&self) -> &str {
            "witness"
        }
        unsafe fn register(&self, _: std::ptr::NonNull<[u8]>, _: Access) -> std::io::Result<((), ())> {
            self.0.lock().unwrap().push(thread::current().id());
            Ok(((), ()))
        }
        unsafe fn deregister(&self, (): ()) -> std::io::Result<()> {
            Ok(())
        }
    }
    fn faults() -> i64 {
        // SAFETY: `rusage` is integers, and the kernel writes one.
        unsafe {
            let mut usage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage.ru_minflt
        }
    }
    alone().set("INITIAL", "2M").set("PAGES", "base").run(|| {
        let threads = Arc::default();
        let (_nic, arena) =
            (attach(Witness(Arc::clone(&threads))).unwrap(), Arena::builder().build().unwrap());
        let before = faults();
        let buffers = [(); 8].map(|()| block_on(arena.alloc_async(8 * MIB)).unwrap());
        buffers.into_iter().for_each(|mut buffer| buffer.resize(8 * MIB, 1).unwrap());
        assert!(faults() - before < 500, "{} faults", faults() - before);
        let threads = threads.lock().unwrap();
        assert!(threads.len() > 2 && !threads[1..].contains(&thread::current().id()));
    });
}

#[test]
fn a_task_hears_of_a_failure_to_grow_and_a_later_one_tries_again() {
    alone().run(|| {
        let nic = attach(TestDevice::new()).unwrap();
        let arena = Arena::builder().expose(&nic, Access::REMOTE_READ).build().unwrap();
        nic.device().fail_registrations(1, libc::EIO);
        assert_eq!(block_on(arena.alloc_async(100)).unwrap_err().raw_os_error(), Some(libc::EIO));
        assert_eq!(
            thread::scope(|scope| scope
                .spawn({
                    let future = arena.alloc_async(100);
                    || block_on(future)
                })
                .join())
            .unwrap()
            .unwrap()
            .len(),
            100
        );
    });
}

#[test]
fn a_waiter_gets_the_alignment_that_it_asked_for() {
    const ALIGN: usize = 256 * KIB;
    let arena = Arena::builder().limit(4 * MIB).build().unwrap();
    let mut held = fill(&arena, 36 * KIB);
    let (task, mut waiting) = (Task::new(), pin!(arena.alloc_aligned_async(40 * KIB, ALIGN)));
    assert!(task.poll(waiting.as_mut()).is_pending());
    let late = arena.alloc_aligned_timeout(40 * KIB, ALIGN, Duration::from_millis(10));
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);

    held.truncate(1);
    let by_task = block_on(waiting).unwrap();
    let by_thread = arena.alloc_aligned_timeout(40 * KIB, ALIGN, Duration::from_secs(60)).unwrap();
    assert_eq!([by_task, by_thread].map(|buffer| buffer.as_ptr().addr() % ALIGN), [0, 0]);
    assert_mentions(&block_on(arena.alloc_aligned_async(1, 3)).unwrap_err(), &["power of two"]);
}

#[test]
fn a_revocation_fails_every_waiter() {
    let nic = attach(TestDevice::new()).unwrap();
    let arena = Arena::builder().limit(MIB).expose(&nic, Access::REMOTE_WRITE).build().unwrap();
    let _held = arena.alloc(MIB).unwrap();
    let (task, mut first) = (Task::new(), pin!(arena.alloc_async(16)));
    assert!(task.poll(first.as_mut()).is_pending());
    thread::scope(|scope| {
        let (arena, timeout) = (&arena, Duration::from_secs(120));
        let waiters = [100, 100, 5000, 200_000].map(|size| {
            let thread = scope.spawn(move || arena.alloc_timeout(size, timeout));
            [thread, scope.spawn(move || block_on(arena.alloc_aligned_async(size, 64 * KIB)))]
        });
        // The outcome is the same for one that is not waiting yet.
        thread::sleep(Duration::from_millis(100));
        let start = Instant::now();
        arena.revoke().unwrap();
        assert!(task.was_woken());
        assert_eq!(block_on(first).unwrap_err().kind(), ErrorKind::Revoked);
        for waiter in waiters.into_iter().flatten() {
            assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Revoked);
        }
        assert!(start.elapsed() < timeout / 2, "a thread slept until its timeout");
    });
}

#[test]
fn each_of_thousands_of_waiters_is_polled_a_few_times_and_none_is_lost() {
    struct Queued(usize, Arc<Mutex<Vec<usize>>>);
    impl Wake for Queued {
        fn wake(self: Arc<Self>) {
            self.1.lock().unwrap().push(self.0);
        }
    }
    const TASKS: usize = 5000;
    let (arena, mut random) =
        (Arena::builder().reserve(32 * MIB).limit(32 * MIB).build().unwrap(), Random(1));
    let mut held = std::collections::VecDeque::from(fill(&arena, MIB));
    let ready = Arc::new(Mutex::new(Vec::from_iter(0..TASKS)));
    let mut tasks = Vec::from_iter((0..TASKS).map(|_| Some(Box::pin(arena.alloc_async(random.size(22))))));
    let mut polls = 0;
    loop {
        let woken = std::mem::take(&mut *ready.lock().unwrap());
        if woken.is_empty() && held.pop_front().is_none() {
            break;
        }
        for number in woken {
            let Some(task) = &mut tasks[number] else { continue };
            polls += 1;
            let waker = Waker::from(Arc::new(Queued(number, ready.clone())));
            if let Poll::Ready(buffer) = task.as_mut().poll(&mut Context::from_waker(&waker)) {
                held.push_back(buffer.unwrap());
                tasks[number] = None;
            } else if random.below(4) == 0 {
                tasks[random.below(TASKS)] = None;
            }
        }
    }
    assert!(tasks.iter().all(Option::is_none) && polls < 6 * TASKS, "{polls} polls");
}

#[test]
fn a_slab_that_a_newcomer_opens_is_offered_to_those_who_wait() {
    let newcomers: [fn(&Arena) -> rdma_heap::Buffer; 4] = [
        |arena| arena.alloc(1024).unwrap(),
        |arena| arena.alloc_aligned(16, 1024).unwrap(),
        |arena| arena.alloc_timeout(1024, Duration::ZERO).unwrap(),
        |arena| block_on(arena.alloc_async(1024)).unwrap(),
    ];
    for newcomer in newcomers {
        let arena = Arena::builder().limit(64 * KIB).reserve(64 * KIB).build().unwrap();
        let (held, tasks) = (arena.alloc(64 * KIB).unwrap(), [Task::new(), Task::new()]);
        let (mut least, mut same) = (pin!(arena.alloc_async(16)), pin!(arena.alloc_async(1024)));
        assert!(tasks[0].poll(least.as_mut()).is_pending() && tasks[1].poll(same.as_mut()).is_pending());
        drop(held);
        let _taken = newcomer(&arena);
        assert!(tasks[1].was_woken() && tasks[1].poll(same.as_mut()).is_ready());
    }
}

#[test]
fn waiters_that_a_fork_left_behind_take_no_wake_up() {
    alone().run(|| {
        let arena = Arena::builder().limit(MIB).reserve(MIB).build().unwrap();
        let mut held = Some(arena.alloc(MIB).unwrap());
        let mut left_behind = pin!(arena.alloc_async(MIB));
        assert!(Task::new().poll(left_behind.as_mut()).is_pending());
        let child = || {
            let (task, mut waiter) = (Task::new(), pin!(arena.alloc_async(MIB)));
            assert!(task.poll(waiter.as_mut()).is_pending());
            held = None;
            assert!(task.was_woken() && task.poll(waiter.as_mut()).is_ready());
        };
        assert_eq!(in_fork(child), 0);
    });
}
