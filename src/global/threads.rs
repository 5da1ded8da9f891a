//! Giving each thread a cache on its first slow path, and taking it back when it exits.
//!
//! The thread-local is one pointer with no destructor, so it can be read at any point of a thread's
//! life. Caches are never unmapped, so the statistics can read any of them at any time.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Global;
use super::cache::{Cache, ThreadCache};
use super::stacks::Tops;
use crate::os::fork::Phase;
use crate::os::thread::ExitHook;
use crate::os::{Lock, Table, notice};

/// For a thread that has no cache yet.
static UNBORN: Tops = Tops::sentinel();
/// For a thread that will get none: it is exiting, or is being given one further up its stack.
static CACHELESS: Tops = Tops::sentinel();

thread_local! {
    static TOPS: Cell<&'static Tops> = const { Cell::new(&UNBORN) };
}

/// The calling thread's stacks, or a sentinel.
#[inline(always)]
pub(super) fn tops() -> &'static Tops {
    TOPS.with(Cell::get)
}

pub(super) struct Threads {
    exit_hook: Option<ExitHook>,
    /// The head of the list of every cache, which only ever grows.
    newest: AtomicUsize,
    /// The head of the list of caches without a thread.
    vacant: Lock<usize>,
}

fn cache_at(address: usize) -> Option<&'static Cache> {
    // SAFETY: the lists hold only 0 and the exposed addresses of caches, which are never unmapped.
    unsafe { ptr::with_exposed_provenance::<Cache>(address).as_ref() }
}

fn address_of(cache: &'static Cache) -> usize {
    ptr::from_ref(cache).expose_provenance()
}

impl Threads {
    pub(super) fn new() -> Self {
        let exit_hook = ExitHook::new(on_exit).inspect_err(|errno| {
            notice::once!(
                Other,
                "no pthread key is left ({errno}), so threads have no caches and allocation is slow."
            );
        });
        Self { exit_hook: exit_hook.ok(), newest: AtomicUsize::new(0), vacant: Lock::new(0) }
    }

    /// The calling thread's cache, if it has one.
    #[inline]
    pub(super) fn existing(global: &'static Global) -> Option<ThreadCache> {
        let tops = tops();
        let is_sentinel = ptr::eq(tops, &UNBORN) || ptr::eq(tops, &CACHELESS);
        // A cache begins with its tops.
        let cache = cache_at(if is_sentinel { 0 } else { ptr::from_ref(tops).addr() })?;
        // SAFETY: it came from this thread's own thread-local.
        Some(unsafe { ThreadCache::new(cache, global) })
    }

    /// The calling thread's cache, made now if need be.
    #[inline]
    pub(super) fn current(global: &'static Global) -> Option<ThreadCache> {
        if ptr::eq(tops(), &UNBORN) {
            global.threads.adopt();
        }
        Self::existing(global)
    }

    #[cold]
    fn adopt(&self) {
        let Some(hook) = &self.exit_hook else { return };
        TOPS.set(&CACHELESS);
        let Some(cache) = self.reuse().or_else(|| self.create()) else { return TOPS.set(&UNBORN) };
        // SAFETY: the hook expects this thread's cache.
        if unsafe { hook.arm(ptr::from_ref(cache).cast()) } {
            TOPS.set(&cache.stacks.tops);
        } else {
            self.vacate(cache);
        }
    }

    fn reuse(&self) -> Option<&'static Cache> {
        let mut vacant = self.vacant.lock();
        cache_at(*vacant).inspect(|cache| *vacant = cache.next_vacant.get())
    }

    fn create(&self) -> Option<&'static Cache> {
        let cache = Table::<Cache>::new(1).ok()?.leak().first()?;
        let _vacant = self.vacant.lock();
        let older = self.newest.load(Ordering::Relaxed);
        cache.begin(older, cache_at(older));
        // Release: a reader of the list sees the link.
        self.newest.store(address_of(cache), Ordering::Release);
        Some(cache)
    }

    fn vacate(&self, cache: &'static Cache) {
        let mut vacant = self.vacant.lock();
        cache.next_vacant.set(std::mem::replace(&mut vacant, address_of(cache)));
    }

    /// The bytes in all threads' caches.
    pub(super) fn bytes(&self) -> usize {
        let newest = cache_at(self.newest.load(Ordering::Acquire));
        std::iter::successors(newest, |cache| cache_at(cache.older.get())).map(Cache::bytes).sum()
    }

    /// The child leaves the caches of the threads that vanished as they are: one may have been
    /// half-way through a change.
    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.vacant);
    }
}

unsafe extern "C" fn on_exit(_cache: *mut c_void) {
    if let Some(global) = Global::get()
        && let Some(cache) = Threads::existing(global)
    {
        TOPS.set(&CACHELESS);
        global.threads.vacate(cache.retire());
    }
}
