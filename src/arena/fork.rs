//! Holding every arena's locks across `fork`, so that a child finds none of them taken.
//!
//! They are taken in two layers. A thread may allocate under the outer ones, and never under the inner ones.

use super::list::LIST;
use super::store::Store;
use crate::os::fork::{self, Phase};

pub(super) fn watch_forks() {
    fork::watch(fork::Layer::Arenas, hold_list);
    fork::watch(fork::Layer::ArenaPools, hold_pools);
}

fn hold_list(phase: Phase) {
    phase.hold_and(&LIST, |list| {
        for (_, store) in &list.arenas {
            store.hold_outer_locks(phase);
        }
    });
}

fn hold_pools(phase: Phase) {
    // SAFETY: this thread holds the lock, from `hold_list` before this call until `hold_list` after it.
    let list = unsafe { &*LIST.data_ptr() };
    for (_, store) in &list.arenas {
        store.hold_inner_locks(phase);
    }
}

impl Store {
    fn hold_outer_locks(&self, phase: Phase) {
        phase.hold_and(&self.background, |background| background.is_running &= !phase.is_child());
        self.waiters.around_fork(phase);
    }

    fn hold_inner_locks(&self, phase: Phase) {
        self.resting.iter().for_each(|resting| resting.around_fork(phase));
        self.pool().around_fork(phase);
    }
}
