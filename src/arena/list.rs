//! Every arena that still has a handle or a buffer, for upkeep, statistics and `fork`.

use std::sync::Arc;

use super::stats::ArenaStats;
use super::store::Store;
use crate::attach::{self, IdleIn};
use crate::os::Lock;

pub(super) struct List {
    /// In order of their numbers.
    pub(super) arenas: Vec<(u64, Arc<Store>)>,
    next_number: u64,
}

pub(super) static LIST: Lock<List> = Lock::new(List { arenas: Vec::new(), next_number: 0 });

pub(super) fn insert(store: Arc<Store>) {
    attach::on_shortage(IdleIn::Arenas, empty_all_caches);
    let mut list = LIST.lock();
    let number = list.next_number;
    list.next_number += 1;
    list.arenas.push((number, store));
}

/// Takes an arena off the list. The caller has a reference of its own, so none is dropped under the lock.
pub(super) fn remove(store: &Store) {
    let mut list = LIST.lock();
    if let Some(position) = list.arenas.iter().rposition(|(_, listed)| std::ptr::eq(&**listed, store)) {
        list.arenas.remove(position);
    }
}

/// Empties the arenas' caches, and lets their zones drain. It does not allocate, and an arena that has been
/// idle since the last call costs two loads.
pub(crate) fn empty_all_caches() {
    let mut next_number = 0;
    loop {
        let list = LIST.lock();
        let from = list.arenas.partition_point(|(number, _)| *number < next_number);
        let Some((number, store)) = list.arenas[from..].iter().find(|it| it.1.needs_upkeep()).cloned() else {
            return;
        };
        drop(list);
        next_number = number + 1;
        store.upkeep();
    }
}

pub(crate) fn all_stats() -> Vec<ArenaStats> {
    LIST.lock().arenas.iter().map(|(_, store)| store.stats()).collect()
}
