//! Leaving a forked child a heap that it can use.
//!
//! Before `fork`, we wait for device calls in progress and then take every lock, from the top layer
//! down, which is the order in which any thread nests them. Afterwards both processes unlock.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use lock_api::{Mutex, RawMutex};

use super::{Lock, back_off};

/// Who has locks to take, in the order of taking.
#[derive(Clone, Copy)]
pub(crate) enum Layer {
    Cache,
    Arena,
    Attach,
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

    /// Takes `lock` before the fork and releases it after. A handler passes the same locks both times.
    pub(crate) fn hold<R: RawMutex, T>(self, lock: &Mutex<R, T>) {
        self.hold_and(lock, |_| ());
    }

    /// Like [`hold`](Self::hold), and calls `inside` with the lock held, both times.
    pub(crate) fn hold_and<R: RawMutex, T>(self, lock: &Mutex<R, T>, inside: impl FnOnce(&mut T)) {
        if self.is_before() {
            let mut guard = lock.lock();
            inside(&mut guard);
            std::mem::forget(guard);
        } else {
            // SAFETY: this thread took the lock before the fork, and forgot the guard.
            inside(&mut *unsafe { lock.make_guard_unchecked() });
        }
    }
}

type Handlers = [Option<fn(Phase)>; 4];

static HANDLERS: Lock<Handlers> = Lock::new([None; 4]);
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

/// The threads that hold a [`Delay`], and `FORKING`.
static DELAYS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << (usize::BITS - 1);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Makes other threads' forks wait while it lives. Take it before any lock. It nests.
pub(crate) struct Delay(PhantomData<*const ()>);

impl Delay {
    /// Whether this thread holds one, as it does throughout every device call.
    pub(crate) fn is_held() -> bool {
        DEPTH.get() != 0
    }

    pub(crate) fn new() -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            when_not_forking(|delays| delays + 1);
        }
        Self(PhantomData)
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            // Release: the fork that waited for us copies finished work.
            DELAYS.fetch_sub(1, Release);
        }
    }
}

fn when_not_forking(change: fn(usize) -> usize) {
    let mut attempt = 0;
    while DELAYS.fetch_update(Acquire, Relaxed, |now| (now & FORKING == 0).then(|| change(now))).is_err() {
        back_off(&mut attempt);
    }
}

extern "C" fn before() {
    // A device may fork from inside a call, and must then wait neither for itself nor for the
    // threads that queue behind it.
    if DEPTH.get() == 0 {
        when_not_forking(|delays| delays | FORKING);
        let mut attempt = 0;
        while DELAYS.load(Acquire) != FORKING {
            back_off(&mut attempt);
        }
    }
    let phase = Phase(Moment::Before);
    phase.hold_and(&HANDLERS, |handlers| handlers.iter().flatten().for_each(|handler| handler(phase)));
}

extern "C" fn in_parent() {
    after(Phase(Moment::Parent));
    if DEPTH.get() == 0 {
        DELAYS.fetch_and(!FORKING, Release);
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    super::UPKEEP.set_heard(false);
    DELAYS.store(DEPTH.get().min(1), Relaxed);
    after(Phase(Moment::Child));
}

fn after(phase: Phase) {
    phase.hold_and(&HANDLERS, |handlers| handlers.iter().flatten().rev().for_each(|handler| handler(phase)));
}
