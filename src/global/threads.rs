//! Giving each thread a cache on its first slow path, and taking it back when it exits.
//!
//! The thread-local is one pointer with no destructor, so it can be read at any point of a thread's life.
//! Caches are never unmapped, so sweeps and the statistics can read any of them at any time.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Global;
use super::cache::{Cache, ThreadCache};
use crate::os::fork::Phase;
use crate::os::thread::{ExitHook, Id};
use crate::os::{Lock, Table, memory, notice};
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
pub struct StaticPlace(AtomicUsize);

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
    /// The head of the list of every cache, which only ever grows.
    newest: AtomicUsize,
    lists: Lock<Lists>,
    /// How many vacant caches keep the pages of their stacks, for threads to come.
    most_warm: usize,
}

#[derive(Default)]
struct Lists {
    /// The heads of the lists of caches without a thread: those that have kept their pages, and the others.
    vacant: [usize; 2],
    warm: usize,
    /// The next cache to check for a dead thread.
    next_to_probe: usize,
}

fn cache_at(address: usize) -> Option<&'static Cache> {
    // SAFETY: the lists hold only 0 and the exposed addresses of caches, which are never unmapped.
    unsafe { ptr::with_exposed_provenance::<Cache>(address).as_ref() }
}

fn address_of(cache: &'static Cache) -> usize {
    ptr::from_ref(cache).expose_provenance()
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
            newest: AtomicUsize::new(0),
            lists: Lock::default(),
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
        let Some(cache) = self.reuse(global).or_else(|| self.create()) else {
            return IS_CACHELESS.set(false);
        };
        // SAFETY: it has just become this thread's.
        unsafe { ThreadCache::new(cache, global) }.begin_thread();
        // SAFETY: the hook expects this thread's cache.
        if unsafe { hook.arm(ptr::from_ref(cache).cast()) } {
            CACHE.set(cache);
        } else {
            self.lists.lock().vacate(cache);
        }
    }

    /// A thread whose first call comes in the last round of key destructors never runs the exit hook. Sweeps
    /// take its blocks as they do any idle thread's, and this finds its cache.
    fn reuse(&self, global: &Global) -> Option<&'static Cache> {
        let mut lists = self.lists.lock();
        for _ in 0..PROBES {
            let next = cache_at(lists.next_to_probe).or_else(|| self.all().next());
            let Some(cache) = next.filter(|_| lists.vacant == [0; 2]) else { break };
            lists.next_to_probe = cache.older.get();
            if Id(cache.thread.get()).has_exited() {
                // SAFETY: its thread is gone.
                unsafe { retire(cache, global) };
                lists.vacate(cache);
            }
        }
        let is_cold = lists.warm == 0;
        let cache = cache_at(lists.vacant[usize::from(is_cold)])?;
        lists.vacant[usize::from(is_cold)] = cache.next_vacant.get();
        lists.warm -= usize::from(!is_cold);
        cache.thread.set(Id::current().0);
        Some(cache)
    }

    fn create(&self) -> Option<&'static Cache> {
        let cache = Table::<Cache>::new(1).ok()?.leak().first()?;
        cache.thread.set(Id::current().0);
        let _lists = self.lists.lock();
        cache.older.set(self.newest.load(Ordering::Relaxed));
        // Release: a reader of the list sees the link.
        self.newest.store(address_of(cache), Ordering::Release);
        Some(cache)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &'static Cache> {
        let newest = cache_at(self.newest.load(Ordering::Acquire));
        std::iter::successors(newest, |cache| cache_at(cache.older.get()))
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.lists);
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
            self.lists.lock().vacate(cache);
        }
    }
}

impl Lists {
    /// Lists a cache that has kept its pages.
    fn vacate(&mut self, cache: &'static Cache) {
        self.warm += 1;
        self.list(cache, false);
    }

    fn list(&mut self, cache: &'static Cache, is_cold: bool) {
        cache.thread.set(0);
        cache.next_vacant.set(std::mem::replace(&mut self.vacant[usize::from(is_cold)], address_of(cache)));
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
}

unsafe extern "C" fn on_exit(_cache: *mut c_void) {
    if let Some(global) = Global::get()
        && let Some(own) = Threads::existing(global)
    {
        CACHE.set(&NO_CACHE);
        // SAFETY: this is its thread, which has just let go of it.
        unsafe { retire(own.cache, global) };
        let mut lists = global.threads.lists.lock();
        if lists.warm < global.threads.most_warm {
            lists.vacate(own.cache);
            drop(lists);
        } else {
            drop(lists);
            // SAFETY: the stacks are closed and empty, and have no owner until the cache is listed.
            unsafe { memory::discard_whole_pages(own.cache.stacks.slots()) };
            global.threads.lists.lock().list(own.cache, true);
        }
        global.settle();
    }
}
