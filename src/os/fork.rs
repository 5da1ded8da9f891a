//! Leaving a forked child a heap that it can use.
//!
//! Before `fork`, we wait for device calls in progress and then take every lock, from the top layer
//! down, which is the order in which any thread nests them. Afterwards both processes unlock.
//! Handlers that were installed before ours run in between, and the locks let them through.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use lock_api::Mutex;

use super::lock::{Forkable, IS_FORKING};
use super::{Lock, back_off, memory};

/// The layers that have locks to take before a fork, in the order in which they take them.
#[derive(Clone, Copy)]
pub(crate) enum Layer {
    Cache,
    /// The lists of attachments and of arenas, under which a thread may allocate.
    Attach,
    Arenas,
    /// The locks under which a zone grows, then those of threads' caches and of shards, and then the pools' own.
    Zones,
    Caches,
    ArenaPools,
    Global,
}

/// A moment of a fork. Only this module makes one, and each `before` is followed by one other.
#[derive(Clone, Copy)]
pub(crate) struct Phase(Moment);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Moment {
    Before,
    Parent,
    Child,
}

impl Phase {
    pub(crate) fn is_before(self) -> bool {
        self.0 == Moment::Before
    }

    pub(crate) fn is_child(self) -> bool {
        self.0 == Moment::Child
    }

    /// Takes `lock` before the fork and releases it after. One that was made in between is left alone.
    pub(crate) fn hold<R: Forkable, T>(self, lock: &Mutex<R, T>) {
        self.hold_and(lock, |_| ());
    }

    /// Like [`hold`](Self::hold), and calls `inside` with the lock held, both times.
    pub(crate) fn hold_and<R: Forkable, T>(self, lock: &Mutex<R, T>, inside: impl FnOnce(&mut T)) {
        // SAFETY: `raw` is unsafe because it could unlock under a guard. Only the flag is used here.
        let held_for_fork = unsafe { lock.raw() }.held_for_fork();
        // Relaxed: the flag changes only while the lock is held, and the lock orders it.
        if self.is_before() {
            let mut guard = lock.lock();
            inside(&mut guard);
            held_for_fork.store(true, Relaxed);
            std::mem::forget(guard);
        } else if held_for_fork.swap(false, Relaxed) {
            // SAFETY: the flag shows that this thread took the lock before the fork, and forgot the guard.
            inside(&mut *unsafe { lock.make_guard_unchecked() });
        }
    }
}

/// Whether this is another library's fork handler, running while its thread holds all our locks. It must
/// not wait for any other thread.
pub(crate) fn is_under_way() -> bool {
    IS_FORKING.get()
}

type Handlers = [Option<fn(Phase)>; Layer::Global as usize + 1];

static HANDLERS: Lock<Handlers> = Lock::new([None; _]);

/// Where this process's number is, which is 0 until it is first asked for. The kernel zeroes that page in every child,
/// even one that `clone` or `_Fork` made without our handlers. Relaxed, as is the next: the number guards no data.
static NUMBER: AtomicPtr<AtomicU32> = AtomicPtr::new((&raw const NUMBER_IF_NO_PAGE).cast_mut());
static NUMBER_IF_NO_PAGE: AtomicU32 = AtomicU32::new(0);
/// The last number that this process or an ancestor took.
static LAST_NUMBER: AtomicU32 = AtomicU32::new(0);

#[inline(always)]
fn number() -> &'static AtomicU32 {
    // SAFETY: it points to a static, or to a page that is never unmapped.
    unsafe { &*NUMBER.load(Relaxed) }
}

/// Has `handler` called around every fork from now on. Call it with no lock held.
pub(crate) fn watch(layer: Layer, handler: fn(Phase)) {
    install();
    HANDLERS.lock()[layer as usize] = Some(handler);
}

fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        if let Ok(number) = memory::map_wiped_in_children::<AtomicU32>() {
            NUMBER.store(std::ptr::from_ref(number).cast_mut(), Relaxed);
        }
        // SAFETY: the three functions take nothing and do not unwind.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

/// The process in which something was made. What belongs to a parent, a child must leave alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
        install();
        if number().load(Relaxed) == 0 {
            // Of threads that ask at once, the first to write wins.
            _ = number().compare_exchange(0, LAST_NUMBER.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
        }
        Self(number().load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == number().load(Relaxed)
    }
}

/// Counts the threads that hold a [`NoFork`]. Its top bit is `FORKING`.
static GUARDS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << (usize::BITS - 1);
/// The id of the process that last began to fork. Relaxed: only the forking thread, or its copy, reads it.
static PARENT: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Makes other threads' forks wait while it lives. Take it before any lock. It nests.
pub(crate) struct NoFork(PhantomData<*const ()>);

impl NoFork {
    /// Whether this thread holds one, as it does throughout every device call.
    pub(crate) fn is_held() -> bool {
        DEPTH.get() != 0
    }

    pub(crate) fn new() -> Self {
        if is_under_way() && std::process::id() != PARENT.load(Relaxed) {
            // A child's handler that runs before ours must not take its parent's devices for its own.
            in_child();
        }
        let depth = DEPTH.get();
        DEPTH.set(depth + 1);
        if depth == 0 {
            if is_under_way() {
                // Relaxed: this is the forking thread, which waits for nobody.
                GUARDS.fetch_add(1, Relaxed);
            } else {
                when_not_forking(|guards| guards + 1);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        let depth = DEPTH.get() - 1;
        DEPTH.set(depth);
        if depth == 0 {
            // Release: the fork that waited for us copies finished work.
            GUARDS.fetch_sub(1, Release);
        }
    }
}

/// Waits until no fork is under way, and then applies `change` to [`GUARDS`].
fn when_not_forking(change: fn(usize) -> usize) {
    let mut attempt = 0;
    // Acquire: pairs with `in_parent`, so the last fork is seen to be over.
    while GUARDS.fetch_update(Acquire, Relaxed, |now| (now & FORKING == 0).then(|| change(now))).is_err() {
        back_off(&mut attempt);
    }
}

extern "C" fn before() {
    // A device may fork from inside a call, and must then wait neither for itself nor for the
    // threads that queue behind it.
    if DEPTH.get() == 0 {
        when_not_forking(|guards| guards | FORKING);
        let mut attempt = 0;
        // Acquire: pairs with the drop of each `NoFork`.
        while GUARDS.load(Acquire) != FORKING {
            back_off(&mut attempt);
        }
    }
    let phase = Phase(Moment::Before);
    phase.hold_and(&HANDLERS, |handlers| {
        for handler in handlers.iter().flatten() {
            handler(phase);
        }
    });
    PARENT.store(std::process::id(), Relaxed);
    IS_FORKING.set(true);
}

extern "C" fn in_parent() {
    after(Phase(Moment::Parent));
    if DEPTH.get() == 0 {
        // Release: the threads that waited see every lock released.
        GUARDS.fetch_and(!FORKING, Release);
    }
}

extern "C" fn in_child() {
    // `NoFork::new` may have run this already.
    if !is_under_way() {
        return;
    }
    number().store(0, Relaxed);
    super::UPKEEP.forget_thread();
    // Relaxed: the child has only this thread, so no other thread's guard is left to count.
    GUARDS.store(DEPTH.get().min(1), Relaxed);
    after(Phase(Moment::Child));
}

/// Has each layer release its locks, in the reverse of the order of taking.
fn after(phase: Phase) {
    IS_FORKING.set(false);
    phase.hold_and(&HANDLERS, |handlers| {
        for handler in handlers.iter().flatten().rev() {
            handler(phase);
        }
    });
}
