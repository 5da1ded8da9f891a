//! A list of values that live for ever, so that it is read with no lock. One that falls vacant serves the next comer.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::fork::Phase;
use super::{Lock, Zeroable};

/// What a value needs to be on a [`Roster`]. Each link is null or a `&'static T`.
pub(crate) struct Links<T> {
    older: AtomicPtr<T>,
    next_vacant: AtomicPtr<T>,
}

// SAFETY: null pointers.
unsafe impl<T> Zeroable for Links<T> {}

impl<T> Default for Links<T> {
    fn default() -> Self {
        Self { older: AtomicPtr::default(), next_vacant: AtomicPtr::default() }
    }
}

pub(crate) trait Listed: Sized + Sync + 'static {
    fn links(&self) -> &Links<Self>;

    /// The one that was added before it.
    fn older(&self) -> Option<&'static Self> {
        follow(&self.links().older)
    }
}

fn follow<T: Listed>(link: &AtomicPtr<T>) -> Option<&'static T> {
    // SAFETY: only `point` writes a link. Acquire: pairs with that, so the value is whole.
    unsafe { link.load(Acquire).as_ref() }
}

fn point<T: Listed>(link: &AtomicPtr<T>, to: Option<&'static T>) {
    link.store(to.map_or(ptr::null_mut(), |value| ptr::from_ref(value).cast_mut()), Release);
}

pub(crate) struct Roster<T: Listed> {
    newest: AtomicPtr<T>,
    counts: Lock<Counts<T>>,
}

struct Counts<T: Listed> {
    added: usize,
    vacant: usize,
    last_vacated: Option<&'static T>,
}

impl<T: Listed> Roster<T> {
    pub(crate) const fn new() -> Self {
        let counts = Lock::new(Counts { added: 0, vacant: 0, last_vacated: None });
        Self { newest: AtomicPtr::new(ptr::null_mut()), counts }
    }

    /// Every value, vacant or not, newest first.
    pub(crate) fn all(&self) -> impl Iterator<Item = &'static T> + use<T> {
        std::iter::successors(follow(&self.newest), |value| value.older())
    }

    /// Adds what `make` gives. That is told how many came before, runs under the lock, and must not allocate.
    pub(crate) fn add<E>(&self, make: impl FnOnce(usize) -> Result<&'static T, E>) -> Result<&'static T, E> {
        let mut counts = self.counts.lock();
        let value = make(counts.added)?;
        counts.added += 1;
        point(&value.links().older, follow(&self.newest));
        point(&self.newest, Some(value));
        Ok(value)
    }

    /// Takes back a value that was added, and is not vacant yet.
    pub(crate) fn vacate(&self, value: &'static T) {
        let mut counts = self.counts.lock();
        point(&value.links().next_vacant, counts.last_vacated.replace(value));
        counts.vacant += 1;
        debug_assert!(counts.vacant <= counts.added);
    }

    /// The value that fell vacant last.
    pub(crate) fn take_vacant(&self) -> Option<&'static T> {
        let mut counts = self.counts.lock();
        let value = counts.last_vacated?;
        (counts.last_vacated, counts.vacant) = (follow(&value.links().next_vacant), counts.vacant - 1);
        Some(value)
    }

    pub(crate) fn vacancies(&self) -> usize {
        self.counts.lock().vacant
    }

    /// Nothing is added while a fork holds this.
    pub(crate) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.counts);
    }
}
