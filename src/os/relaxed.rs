//! Integers that one thread at a time writes (it holds a lock, or owns them) and any thread may read.
//!
//! They compile to plain loads and stores, and let the side tables be shared with no `unsafe`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use super::Zeroable;

macro_rules! relaxed {
    ($($name:ident($atomic:ty, $int:ty);)*) => {$(
        #[derive(Default)]
        #[repr(transparent)]
        pub(crate) struct $name($atomic);

        // SAFETY: zero is an integer.
        unsafe impl Zeroable for $name {}

        impl $name {
            #[inline(always)]
            pub(crate) fn get(&self) -> $int {
                self.0.load(Relaxed)
            }

            #[inline(always)]
            pub(crate) fn set(&self, value: $int) {
                self.0.store(value, Relaxed);
            }
        }
    )*};
}

relaxed! {
    Relaxed8(AtomicU8, u8);
    Relaxed16(AtomicU16, u16);
    Relaxed32(AtomicU32, u32);
    Relaxed64(AtomicU64, u64);
    RelaxedUsize(AtomicUsize, usize);
}

impl Relaxed16 {
    /// Makes it at least `value`. Several threads may do this at once.
    #[inline(always)]
    pub(crate) fn raise(&self, value: u16) {
        if self.get() < value {
            self.0.fetch_max(value, Relaxed);
        }
    }
}

impl Relaxed32 {
    /// Sets it so that a thread which [observes](Self::observe) the value sees all that came before.
    #[inline(always)]
    pub(crate) fn publish(&self, value: u32) {
        self.0.store(value, Release);
    }

    /// Reads it, and sees all that came before the value was [published](Self::publish).
    #[inline(always)]
    pub(crate) fn observe(&self) -> u32 {
        self.0.load(Acquire)
    }
}

impl RelaxedUsize {
    /// Sets it so that a thread which [observes](Self::observe) the value sees all that came before.
    #[inline(always)]
    pub(crate) fn publish(&self, value: usize) {
        self.0.store(value, Release);
    }

    /// Reads it, and sees all that came before the value was [published](Self::publish).
    #[inline(always)]
    pub(crate) fn observe(&self) -> usize {
        self.0.load(Acquire)
    }

    /// Shows the values as plain integers.
    ///
    /// # Safety
    /// No thread writes them during the call.
    #[inline(always)]
    pub(crate) unsafe fn read<T>(values: &[Self], look: impl FnOnce(&[usize]) -> T) -> T {
        // SAFETY: a `RelaxedUsize` has the layout of a `usize`, and the caller rules out any write.
        look(unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), values.len()) })
    }

    /// Lends out the values as plain integers.
    ///
    /// # Safety
    /// No other access to them, from any thread, happens during the call.
    #[inline(always)]
    pub(crate) unsafe fn edit<T>(values: &[Self], change: impl FnOnce(&mut [usize]) -> T) -> T {
        // SAFETY: a `RelaxedUsize` has the layout of a `usize` in a cell, so it may be written through a shared
        // reference. The caller rules out any other access, so the slice is unique.
        change(unsafe {
            std::slice::from_raw_parts_mut(values.as_ptr().cast::<usize>().cast_mut(), values.len())
        })
    }
}
