//! The stand-in for the CUDA driver. Once it is loaded, it is what `libcuda.so.1` means in this process.

use std::ffi::{CStr, c_int};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rdma_heap_test_support::Native;

static C: LazyLock<Native> =
    LazyLock::new(|| Native::compile("cuda", include_str!("stand_in.c"), &["-Wl,-soname,libcuda.so.1"]));

/// A word of the stand-in's state, in the order of its `stand_in` structure.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "they are named as in the C")]
pub enum State {
    InitStatus,
    CannotRegister,
    NoReadOnly,
    PinLimit,
    PinnedBytes,
    Registrations,
    DirectCopies,
    Retained0,
    Retained1,
    DeviceBytes,
    Events,
    NoDmaBuf,
}

impl State {
    fn word(self) -> &'static AtomicUsize {
        // SAFETY: the structure is that many words.
        let words: &'static [AtomicUsize; Self::NoDmaBuf as usize + 1] = unsafe { C.symbol(c"stand_in") };
        &words[self as usize]
    }

    /// Its value.
    pub fn get(self) -> usize {
        self.word().load(SeqCst)
    }

    /// Changes it until the result is dropped.
    #[must_use]
    pub fn set(self, value: usize) -> impl Drop {
        struct Restore(State, usize);
        impl Drop for Restore {
            fn drop(&mut self) {
                self.0.word().store(self.1, SeqCst);
            }
        }
        Restore(self, self.word().swap(value, SeqCst))
    }
}

/// Calls the driver as the program's own CUDA code would, and gives the status.
///
/// # Safety
/// The function takes these arguments, each an integer or a pointer. It ignores any left over.
pub unsafe fn call(name: &CStr, [a, b, c, d]: [usize; 4]) -> c_int {
    // SAFETY: the function takes at most these four integers or pointers, as this requires. Every 64-bit ABI
    // passes them in registers, so any left over do no harm.
    unsafe { C.symbol::<unsafe extern "C" fn(usize, usize, usize, usize) -> c_int>(name)(a, b, c, d) }
}
