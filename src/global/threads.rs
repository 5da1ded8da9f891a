//! Giving each thread a cache on its first slow path, and taking it back when it exits.
//!
//! The thread-local is one pointer with no destructor, so it can be read at any point of a thread's life.
//! Caches are never unmapped, so sweeps and the statistics can read any of them at any time.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicUsize;
#[cfg(target_arch = "x86_64")]
use std::sync::atomic::Ordering;

use super::Global;
use super::cache::{Cache, ThreadCache};
use crate::os::fork::Phase;
use crate::os::thread::{ExitHook, Id};
use crate::os::{Listed, Lock, Roster, memory, notice};
use crate::watch::Mode;

/// A cache with no countdown and no class map, so that every call takes the slow path before it writes anything.
// SAFETY: it is `Zeroable`.
static NO_CACHE: Cache = unsafe { std::mem::zeroed() };

/// How many caches a new thread checks for one whose thread died without giving it up.
const PROBES: usize = 4;

thread_local! {
    static CACHE: Cell<&'static Cache> = const { Cell::new(&NO_CACHE) };
    /// This thread will get no cache: it is exiting, or is being given one further up its stack.
    static IS_CACHELESS: Cell<bool> = const { Cell::new(false) };
}

/// The calling thread's cache, or [`NO_CACHE`].
#[inline(always)]
pub(super) fn cache() -> &'static Cache {
    CACHE.with(Cell::get)
}

/// How far this code's pointer to a thread's cache is from the thread pointer, if that is the same for every thread.
/// Relaxed: it guards no data.
///
/// A library whose thread-locals are in the static block finds the cache through this in two loads, where it would
/// otherwise make a call.
#[derive(Default)]
pub struct StaticPlace(#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))] AtomicUsize);

impl StaticPlace {
    /// Not known yet.
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// # Safety
    /// This code's thread-locals are in the static block.
    pub unsafe fn find(&self) {
        #[cfg(target_arch = "x86_64")]
        {
            // SAFETY: the word at the thread pointer is the thread pointer itself.
            let thread = unsafe { read_thread_word(0) };
            self.0.store(
                CACHE.with(|cache| cache.as_ptr().expose_provenance()).wrapping_sub(thread),
                Ordering::Relaxed,
            );
        }
    }

    #[inline(always)]
    pub(super) fn cache(&self) -> Option<&'static Cache> {
        #[cfg(target_arch = "x86_64")]
        {
            let place = self.0.load(Ordering::Relaxed);
            // SAFETY: that word is this thread's `CACHE`, which always holds such a reference.
            (place != 0).then(|| unsafe { &*ptr::with_exposed_provenance(read_thread_word(place)) })
        }
        // Descriptors cost as little by themselves.
        #[cfg(not(target_arch = "x86_64"))]
        Some(cache())
    }
}

/// # Safety
/// The calling thread has a word this far from its thread pointer.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn read_thread_word(offset: usize) -> usize {
    let word;
    // SAFETY: it reads only that word.
    unsafe {
        std::arch::asm!("mov {0}, fs:[{0}]", inout(reg) offset => word, options(nostack, readonly, preserves_flags));
    }
    word
}

pub(super) struct Threads {
    exit_hook: Option<ExitHook>,
    roster: Roster<Cache>,
    /// The next cache to check for a dead thread. Whoever has this lock may retire such a cache.
    next_to_probe: Lock<Option<&'static Cache>>,
    /// How many vacant caches keep the pages of their stacks, for threads to come.
    most_warm: usize,
}

impl Threads {
    pub(super) fn new(cpus: usize) -> Self {
        let exit_hook = ExitHook::new(on_exit).inspect_err(|errno| {
            notice::once!(
                Other,
                "no pthread key is left ({errno}), so threads have no caches and allocation is slow."
            );
        });
        Self {
            exit_hook: exit_hook.ok(),
            roster: Roster::new(),
            next_to_probe: Lock::new(None),
            most_warm: 4 * cpus,
        }
    }

    /// The calling thread's cache, if it has one.
    #[inline]
    pub(super) fn existing(global: &'static Global) -> Option<ThreadCache> {
        // SAFETY: it came from this thread's own thread-local.
        Some(cache())
            .filter(|&cache| !ptr::eq(cache, &NO_CACHE))
            .map(|cache| unsafe { ThreadCache::new(cache, global) })
    }

    /// The calling thread's cache, made now if need be.
    #[inline]
    pub(super) fn current(global: &'static Global) -> Option<ThreadCache> {
        if ptr::eq(cache(), &NO_CACHE) {
            global.threads.adopt(global);
        }
        Self::existing(global)
    }

    #[cold]
    fn adopt(&self, global: &'static Global) {
        if Mode::Uncached.is_on() {
            return;
        }
        let Some(hook) = self.exit_hook.as_ref().filter(|_| !IS_CACHELESS.replace(true)) else { return };
        let vacant = self.roster.take_vacant().or_else(|| self.find_forsaken(global));
        let Some(cache) = vacant.or_else(|| self.roster.add(|_| memory::map_unhooked()).ok()) else {
            return IS_CACHELESS.set(false);
        };
        cache.thread.set(Id::current().0);
        // SAFETY: it has just become this thread's.
        unsafe { ThreadCache::new(cache, global) }.begin_thread();
        // SAFETY: the hook expects this thread's cache.
        if unsafe { hook.arm(ptr::from_ref(cache).cast()) } {
            CACHE.set(cache);
        } else {
            cache.thread.set(0);
            self.roster.vacate(cache);
        }
    }

    /// A thread whose first call comes in the last round of key destructors never runs the exit hook. Sweeps
    /// take its blocks as they do any idle thread's, and this finds its cache.
    fn find_forsaken(&self, global: &Global) -> Option<&'static Cache> {
        let mut next = self.next_to_probe.lock();
        let probed = std::iter::successors(*next, |cache| cache.older()).chain(self.all());
        // It looks twice, since a thread that exits meanwhile passes its cache on.
        let has_lost_its_thread = |cache: &&Cache| {
            let id = cache.thread.get();
            id != 0 && Id(id).has_exited() && cache.thread.get() == id
        };
        let cache = probed.take(PROBES).inspect(|cache| *next = cache.older()).find(has_lost_its_thread)?;
        // SAFETY: its thread is gone.
        unsafe { retire(cache, global) };
        Some(cache)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &'static Cache> {
        self.roster.all()
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.next_to_probe);
        self.roster.around_fork(phase);
        self.all().for_each(|cache| cache.gate.around_fork(phase));
    }

    /// Takes back the caches of the threads that did not come along into a forked child. The child sees each
    /// one's writes up to some instruction, as a sweeper would.
    pub(super) fn forget_others(&self, global: &'static Global) {
        let own = Self::existing(global).map(|own| own.cache);
        for cache in self.all().filter(|cache| cache.thread.get() != 0) {
            if own.is_some_and(|own| ptr::eq(own, cache)) {
                cache.thread.set(Id::current().0);
                continue;
            }
            if cache.gate.forget_thread() {
                // It may have been half-way through moving its blocks, so they are dropped.
                cache.close(&global.tables.budget);
                cache.stacks.reset();
            }
            // SAFETY: its thread is gone.
            unsafe { retire(cache, global) };
            self.roster.vacate(cache);
        }
    }
}

/// Empties a cache for its next thread.
///
/// # Safety
/// Its thread is the caller, who does not use it again, or is gone.
unsafe fn retire(cache: &Cache, global: &Global) {
    cache.gate.shut(|| {
        cache.stacks.close(&global.tables.budget);
        // SAFETY: `shut` holds the lock, the stacks are closed, and no thread is in them.
        unsafe { cache.empty(global) };
    });
    cache.thread.set(0);
}

unsafe extern "C" fn on_exit(_cache: *mut c_void) {
    if let Some(global) = Global::get()
        && let Some(own) = Threads::existing(global)
    {
        CACHE.set(&NO_CACHE);
        // SAFETY: this is its thread, which has just let go of it.
        unsafe { retire(own.cache, global) };
        if global.threads.roster.vacancies() >= global.threads.most_warm {
            // SAFETY: the stacks are closed and empty, and have no owner until the cache is vacant.
            unsafe { memory::discard_whole_pages(own.cache.stacks.slots()) };
        }
        global.threads.roster.vacate(own.cache);
        global.settle();
    }
}
