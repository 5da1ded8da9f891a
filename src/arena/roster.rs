//! Every arena that still has a handle or a buffer, for upkeep, statistics and `fork`.

use std::sync::Arc;

use super::ArenaStats;
use super::store::Store;
use crate::os::Lock;
use crate::os::fork::{self, Phase};
use crate::pool::Patience;

static ARENAS: Lock<Vec<Arc<Store>>> = Lock::new(Vec::new());

pub(super) fn enrol(store: Arc<Store>) {
    fork::watch(fork::Layer::Arena, around_fork);
    ARENAS.lock().push(store);
}

/// The caller has a reference of its own.
pub(super) fn strike(store: &Store) {
    ARENAS.lock().retain(|listed| !std::ptr::eq(&**listed, store));
}

/// One round of upkeep for every arena. Returns whether another is needed.
pub(crate) fn tend_all(patience: Patience) -> bool {
    let arenas = ARENAS.lock().clone();
    arenas.iter().filter(|store| store.tend(patience)).count() != 0
}

pub(crate) fn all_stats() -> Vec<ArenaStats> {
    ARENAS.lock().iter().map(|store| store.stats()).collect()
}

fn around_fork(phase: Phase) {
    phase.hold_and(&ARENAS, |arenas| arenas.iter().for_each(|store| store.around_fork(phase)));
}
