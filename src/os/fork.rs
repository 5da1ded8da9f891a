//! Leaving a forked child a heap that it can use.
//!
//! Before `fork`, we wait for device calls in progress and then take every lock, from the top layer
//! down, which is the order in which any thread nests them. Afterwards both processes unlock.
//! Handlers that were installed before ours run in between, and the locks let them through.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use lock_api::Mutex;

use super::lock::{Forkable, IS_FORKING};
use super::{Lock, back_off};

/// Who has locks to take, in the order of taking.
#[derive(Clone, Copy)]
pub(crate) enum Layer {
    Cache,
    /// The lists of attachments and of arenas, under which a thread may allocate.
    Attach,
    Arenas,
    /// The locks under which a zone grows, and then the pools' own.
    Zones,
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
        // SAFETY: the raw lock is used only for its flag.
        let held_for_fork = unsafe { lock.raw() }.held_for_fork();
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
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Has `handler` called around every fork from now on. Call it with no lock held.
pub(crate) fn watch(layer: Layer, handler: fn(Phase)) {
    install();
    HANDLERS.lock()[layer as usize] = Some(handler);
}

fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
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
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// The threads that hold a [`NoFork`], and `FORKING`.
static GUARDS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << (usize::BITS - 1);
/// The process that last began to fork.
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

    /// `None` while another thread is forking. It never waits, so it may be called with a lock held.
    pub(crate) fn try_new() -> Option<Self> {
        if DEPTH.get() == 0 {
            let join = |now| (now & FORKING == 0 || is_under_way()).then_some(now + 1);
            GUARDS.fetch_update(Acquire, Relaxed, join).ok()?;
        }
        DEPTH.set(DEPTH.get() + 1);
        Some(Self(PhantomData))
    }

    pub(crate) fn new() -> Self {
        if is_under_way() && std::process::id() != PARENT.load(Relaxed) {
            // A child's handler that runs before ours must not take its parent's devices for its own.
            in_child();
        }
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            if is_under_way() {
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
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            // Release: the fork that waited for us copies finished work.
            GUARDS.fetch_sub(1, Release);
        }
    }
}

fn when_not_forking(change: fn(usize) -> usize) {
    let mut attempt = 0;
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
        while GUARDS.load(Acquire) != FORKING {
            back_off(&mut attempt);
        }
    }
    let phase = Phase(Moment::Before);
    phase.hold_and(&HANDLERS, |handlers| handlers.iter().flatten().for_each(|handler| handler(phase)));
    PARENT.store(std::process::id(), Relaxed);
    IS_FORKING.set(true);
}

extern "C" fn in_parent() {
    after(Phase(Moment::Parent));
    if DEPTH.get() == 0 {
        GUARDS.fetch_and(!FORKING, Release);
    }
}

extern "C" fn in_child() {
    if !is_under_way() {
        return;
    }
    GENERATION.fetch_add(1, Relaxed);
    super::UPKEEP.forget_listener();
    GUARDS.store(DEPTH.get().min(1), Relaxed);
    after(Phase(Moment::Child));
}

fn after(phase: Phase) {
    IS_FORKING.set(false);
    phase.hold_and(&HANDLERS, |handlers| handlers.iter().flatten().rev().for_each(|handler| handler(phase)));
}
