//! The flag by which any layer asks the upkeep thread to look around, without knowing of it.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::futex;

pub(crate) static UPKEEP: Signal = Signal { state: AtomicU32::new(LOWERED), heard: AtomicBool::new(false) };

const LOWERED: u32 = 0;
const RAISED: u32 = 1;
const ASLEEP: u32 = 2;

pub(crate) struct Signal {
    state: AtomicU32,
    heard: AtomicBool,
}

impl Signal {
    /// Call it after, or under the same lock as, the change that the listener should see.
    pub(crate) fn raise(&self) {
        // Release: the listener that takes this signal sees what came before it.
        if self.state.swap(RAISED, Release) == ASLEEP {
            futex::wake_one(&self.state);
        }
    }

    /// Sleeps until the signal is raised, and lowers it.
    pub(crate) fn wait(&self) {
        while self.state.compare_exchange(LOWERED, ASLEEP, Relaxed, Relaxed) != Err(RAISED) {
            futex::wait(&self.state, ASLEEP);
        }
        self.state.swap(LOWERED, AcqRel);
    }

    /// Whether a thread listens. If none does, slow paths must tidy up for themselves.
    pub(crate) fn is_heard(&self) -> bool {
        self.heard.load(Relaxed)
    }

    /// Returns the earlier value.
    pub(crate) fn set_heard(&self, heard: bool) -> bool {
        self.heard.swap(heard, Relaxed)
    }
}
