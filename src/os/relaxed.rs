//! Integers that one thread at a time writes (it holds a lock, or owns them) and any thread may read.
//!
//! They compile to plain loads and stores, and let the side tables be shared with no `unsafe`.

use std::sync::atomic::Ordering::Relaxed;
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
