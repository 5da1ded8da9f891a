//! Every arena that still has a handle or a buffer, for upkeep, statistics and `fork`.

use std::sync::Arc;

use super::store::{ArenaStats, Store};
use crate::attach::{self, Cause, IdleIn};
use crate::global::Global;
use crate::os::Lock;
use crate::os::fork::{self, Phase};
use crate::watch::Mode;

struct List {
    /// In order of their numbers.
    arenas: Vec<(u64, Arc<Store>)>,
    next_number: u64,
}

static LIST: Lock<List> = Lock::new(List { arenas: Vec::new(), next_number: 0 });

pub(super) fn insert(store: Arc<Store>) {
    fork::watch(fork::Layer::Arenas, hold_list);
    fork::watch(fork::Layer::ArenaPools, hold_pools);
    attach::on_shortage(IdleIn::Arenas, give_up_freed_blocks);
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

/// The arenas' part of a round of maintenance: their resting buffers. It does not allocate. Returns whether there were
/// any to see to.
pub(crate) fn maintain() -> bool {
    for_each_chosen(Store::needs_maintenance, Store::maintain)
}

/// Gives back all the idle memory of the heap and of every arena. What is registered goes only if `may_deregister`.
pub(crate) fn release_all_idle(global: &'static Global, may_deregister: bool) {
    give_up_freed_blocks();
    global.give_up_freed_blocks();
    if may_deregister {
        attach::withdraw(Cause::Trim);
    }
    global.zones.release_all();
}

/// For when memory is short: gives the pools what rests, and what the checked mode has in quarantine.
fn give_up_freed_blocks() {
    if Mode::Checking.is_on() {
        for_each_chosen(|_| true, |store| store.release_quarantined(0));
    }
    for_each_chosen(|store| store.resting.is_some() && store.has_grown(), Store::release_all_resting);
}

/// Calls `each` with the list unlocked. Returns whether it did at all.
fn for_each_chosen(is_chosen: fn(&Store) -> bool, each: fn(&Store)) -> bool {
    let mut next_number = 0;
    loop {
        let list = LIST.lock();
        let from = list.arenas.partition_point(|(number, _)| *number < next_number);
        let Some((number, store)) = list.arenas[from..].iter().find(|it| is_chosen(&it.1)).cloned() else {
            return next_number != 0;
        };
        drop(list);
        next_number = number + 1;
        each(&store);
    }
}

pub(crate) fn all_in_use() -> usize {
    LIST.lock().arenas.iter().map(|(_, store)| store.in_use()).sum()
}

pub(crate) fn all_stats() -> Vec<ArenaStats> {
    LIST.lock().arenas.iter().map(|(_, store)| store.stats()).collect()
}

/// Holds, across `fork`, the locks under which a thread may allocate.
fn hold_list(phase: Phase) {
    phase.hold_and(&LIST, |list| {
        for (_, store) in &list.arenas {
            phase.hold_and(&store.background, |background| background.is_running &= !phase.is_child());
            store.waiters.around_fork(phase);
        }
    });
}

/// Holds, across `fork`, those under which it may not.
fn hold_pools(phase: Phase) {
    // SAFETY: this thread holds the lock, from `hold_list` before this call until `hold_list` after it.
    for (_, store) in unsafe { &(*LIST.data_ptr()).arenas } {
        store.resting.iter().for_each(|resting| resting.around_fork(phase));
        store.pool().around_fork(phase);
    }
}
