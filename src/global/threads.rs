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
use super::stacks::Stacks;
use crate::os::fork::Phase;
use crate::os::thread::{ExitHook, Id};
use crate::os::{Lock, Table, notice};
use crate::watch::Mode;

/// Stacks that are never opened, so that every call takes the slow path.
// SAFETY: they are `Zeroable`.
static NO_STACKS: Stacks = unsafe { std::mem::zeroed() };

/// How many caches a new thread checks for one whose thread died without giving it up.
const PROBES: usize = 4;

thread_local! {
    static STACKS: Cell<&'static Stacks> = const { Cell::new(&NO_STACKS) };
    /// This thread will get no cache: it is exiting, or is being given one further up its stack.
    static IS_CACHELESS: Cell<bool> = const { Cell::new(false) };
}

/// The calling thread's stacks, or ones that are never opened.
#[inline(always)]
pub(super) fn stacks() -> &'static Stacks {
    STACKS.with(Cell::get)
}

/// How far `STACKS` is from the thread pointer. In the static block, that is the same for every thread.
#[cfg(target_arch = "x86_64")]
static STATIC_PLACE: AtomicUsize = AtomicUsize::new(0);

/// Readies [`static_stacks`]. The caller publishes the result.
pub(super) fn find_static_place() {
    #[cfg(target_arch = "x86_64")]
    {
        // SAFETY: the word at the thread pointer is the thread pointer itself.
        let thread = unsafe { read_thread_word(0) };
        let place = STACKS.with(|stacks| stacks.as_ptr().expose_provenance());
        STATIC_PLACE.store(place.wrapping_sub(thread), Ordering::Relaxed);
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

/// As [`stacks`], at the cost of the initial-exec model, where a shared library would otherwise make a call.
///
/// # Safety
/// This code's thread-locals are in the static block, and the caller has seen [`find_static_place`] return.
#[inline(always)]
pub(super) unsafe fn static_stacks() -> &'static Stacks {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: that word is this thread's `STACKS`, which always holds such a reference.
    return unsafe { &*ptr::with_exposed_provenance(read_thread_word(STATIC_PLACE.load(Ordering::Relaxed))) };
    #[cfg(not(target_arch = "x86_64"))]
    stacks()
}

pub(super) struct Threads {
    exit_hook: Option<ExitHook>,
    /// The head of the list of every cache, which only ever grows.
    newest: AtomicUsize,
    lists: Lock<Lists>,
}

#[derive(Default)]
struct Lists {
    /// The head of the list of caches without a thread.
    vacant: usize,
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
    pub(super) fn new() -> Self {
        let exit_hook = ExitHook::new(on_exit).inspect_err(|errno| {
            notice::once!(
                Other,
                "no pthread key is left ({errno}), so threads have no caches and allocation is slow."
            );
        });
        Self { exit_hook: exit_hook.ok(), newest: AtomicUsize::new(0), lists: Lock::default() }
    }

    /// The calling thread's cache, if it has one.
    #[inline]
    pub(super) fn existing(global: &'static Global) -> Option<ThreadCache> {
        let stacks = stacks();
        // A cache begins with its stacks.
        let cache = cache_at(if ptr::eq(stacks, &NO_STACKS) { 0 } else { ptr::from_ref(stacks).addr() })?;
        // SAFETY: it came from this thread's own thread-local.
        Some(unsafe { ThreadCache::new(cache, global) })
    }

    /// The calling thread's cache, made now if need be.
    #[inline]
    pub(super) fn current(global: &'static Global) -> Option<ThreadCache> {
        if ptr::eq(stacks(), &NO_STACKS) {
            global.threads.adopt(global);
        }
        Self::existing(global)
    }

    #[cold]
    fn adopt(&self, global: &Global) {
        if Mode::Uncached.is_on() {
            return;
        }
        let Some(hook) = self.exit_hook.as_ref().filter(|_| !IS_CACHELESS.replace(true)) else { return };
        let Some(cache) = self.reuse(global).or_else(|| self.create()) else {
            return IS_CACHELESS.set(false);
        };
        cache.begin_thread();
        // SAFETY: the hook expects this thread's cache.
        if unsafe { hook.arm(ptr::from_ref(cache).cast()) } {
            STACKS.set(&cache.stacks);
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
            let Some(cache) = next.filter(|_| lists.vacant == 0) else { break };
            lists.next_to_probe = cache.older.get();
            if Id(cache.thread.get()).has_exited() {
                // SAFETY: its thread is gone.
                unsafe { retire(cache, global) };
                lists.vacate(cache);
            }
        }
        let cache = cache_at(lists.vacant)?;
        lists.vacant = cache.next_vacant.get();
        cache.thread.set(Id::current().0);
        Some(cache)
    }

    fn create(&self) -> Option<&'static Cache> {
        let cache = Table::<Cache>::new(1).ok()?.leak().first()?;
        cache.thread.set(Id::current().0);
        let _lists = self.lists.lock();
        let older = self.newest.load(Ordering::Relaxed);
        cache.follow(older, cache_at(older));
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
                cache.forget_blocks();
            }
            // SAFETY: its thread is gone.
            unsafe { retire(cache, global) };
            self.lists.lock().vacate(cache);
        }
        // One of them may have been between raising its capacity and borrowing it.
        global.budget.reset(own.map(Cache::loan).unwrap_or_default());
    }
}

impl Lists {
    fn vacate(&mut self, cache: &'static Cache) {
        cache.thread.set(0);
        cache.next_vacant.set(std::mem::replace(&mut self.vacant, address_of(cache)));
    }
}

/// Empties a cache for its next thread.
///
/// # Safety
/// Its thread is the caller, who does not use it again, or is gone.
unsafe fn retire(cache: &Cache, global: &Global) {
    // SAFETY: `shut` holds the lock, `empty` closes the stacks first, and no thread is in them.
    cache.gate.shut(|| unsafe { cache.empty(global) });
}

unsafe extern "C" fn on_exit(_cache: *mut c_void) {
    if let Some(global) = Global::get()
        && let Some(own) = Threads::existing(global)
    {
        STACKS.set(&NO_STACKS);
        // SAFETY: this is its thread, which has just let go of it.
        unsafe { retire(own.cache, global) };
        global.threads.lists.lock().vacate(own.cache);
        global.settle();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::global::stacks::deepest;
    use crate::pool::{Class, Thrift};

    #[test]
    fn stacks_at_their_deepest_leave_each_other_alone() {
        // SAFETY: it is `Zeroable`.
        let stacks = unsafe { Box::<Stacks>::new_zeroed().assume_init() };
        let blocks = |class: Class| (1..=deepest(class)).map(move |number| number << 8 | class.index());
        stacks.open();
        for class in Class::all() {
            (0..12).for_each(|_| _ = stacks.deepen(class, Thrift::NONE));
            // SAFETY: no other thread has them.
            let push = |block| unsafe { stacks.push(class, block) };
            assert!(blocks(class).all(push) && !push(1));
        }
        for class in Class::all() {
            // SAFETY: no other thread has them.
            assert!(std::iter::from_fn(|| unsafe { stacks.pop(class, 1) }).eq(blocks(class).rev()));
        }
    }
}
