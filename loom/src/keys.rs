//! A grain's key against everything that ends its registration. Loom fails any test in which the key or the
//! pages are written while another thread may be reading them.
//!
//! The slot is the real one. The rest takes the steps of `attach::cover`, `attach::withdraw` and the zone's
//! release, under the same locks.

use std::mem::MaybeUninit;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread::spawn;

use crate::slot::Slot;

const GRAIN: usize = 4;

#[derive(Default)]
struct Zone {
    blocks: usize,
    pins: usize,
    is_withdrawing: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Record {
    None,
    Registering,
    Live(u32),
    Deregistering,
}

struct Grain {
    slot: Slot<u32>,
    /// Changes whenever the pages are dropped. A key is the value that it was registered with.
    pages: UnsafeCell<u32>,
    /// The device's side: the key that it would accept.
    valid: UnsafeCell<Option<u32>>,
    record: Mutex<Record>,
    /// The real code polls, but loom would let two pollers starve a third thread.
    changed: Condvar,
    zone: Mutex<Zone>,
}

impl Grain {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            slot: Slot { end: <_>::default(), key: UnsafeCell::new(MaybeUninit::uninit()) },
            pages: UnsafeCell::new(1),
            valid: UnsafeCell::new(None),
            record: Mutex::new(Record::None),
            changed: Condvar::new(),
            zone: Mutex::default(),
        })
    }

    /// One that is registered, and empty.
    fn used() -> Arc<Self> {
        let grain = Self::new();
        grain.send_a_block();
        grain
    }

    fn pages(&self) -> u32 {
        // SAFETY: loom checks it.
        self.pages.with(|pages| unsafe { *pages })
    }

    fn set_valid(&self, key: Option<u32>) {
        // SAFETY: loom checks it.
        self.valid.with_mut(|valid| unsafe { *valid = key });
    }

    /// Allocates, unless the grain is barred. Then locates, uses the key, and frees.
    fn send_a_block(&self) {
        let mut zone = self.zone.lock().unwrap();
        if zone.is_withdrawing {
            return;
        }
        zone.blocks += 1;
        drop(zone);
        // SAFETY: we have a block in the grain.
        let key = unsafe { self.slot.get(GRAIN) }.unwrap_or_else(|| self.cover());
        // SAFETY: loom checks it.
        assert_eq!((key, self.valid.with(|valid| unsafe { *valid })), (self.pages(), Some(key)));
        self.zone.lock().unwrap().blocks -= 1;
    }

    fn cover(&self) -> u32 {
        loop {
            let mut record = self.record.lock().unwrap();
            match *record {
                Record::Live(key) => {
                    // SAFETY: under the lock on the record.
                    unsafe { self.slot.publish(key, GRAIN + 1) };
                    return key;
                }
                Record::Registering | Record::Deregistering => drop(self.changed.wait(record)),
                Record::None => {
                    self.zone.lock().unwrap().pins += 1;
                    *record = Record::Registering;
                    drop(record);
                    let key = self.pages();
                    self.set_valid(Some(key));
                    *self.record.lock().unwrap() = Record::Live(key);
                    self.changed.notify_all();
                }
            }
        }
    }

    fn withdraw(&self) {
        let (mut record, mut zone) = (self.record.lock().unwrap(), self.zone.lock().unwrap());
        if !matches!(*record, Record::Live(_)) || zone.blocks != 0 {
            return;
        }
        self.slot.clear();
        (*record, zone.is_withdrawing) = (Record::Deregistering, true);
        drop((zone, record));
        self.set_valid(None);
        let mut zone = self.zone.lock().unwrap();
        (zone.pins, zone.is_withdrawing) = (zone.pins - 1, false);
        drop(zone);
        *self.record.lock().unwrap() = Record::None;
        self.changed.notify_all();
    }

    fn release(&self) {
        let zone = self.zone.lock().unwrap();
        if zone.blocks == 0 && zone.pins == 0 {
            // SAFETY: loom checks it.
            self.pages.with_mut(|pages| unsafe { *pages += 1 });
        }
    }
}

#[test]
fn a_key_is_whole_whichever_thread_registered_it() {
    loom::model(|| {
        let grain = Grain::new();
        let theirs = grain.clone();
        let sender = spawn(move || theirs.send_a_block());
        grain.send_a_block();
        sender.join().unwrap();
    });
}

#[test]
fn a_key_stays_valid_while_its_block_lives_whenever_upkeep_comes() {
    for start in [Grain::new, Grain::used] {
        loom::model(move || {
            let grain = start();
            let theirs = grain.clone();
            let sender = spawn(move || (0..2).for_each(|_| theirs.send_a_block()));
            grain.withdraw();
            grain.release();
            sender.join().unwrap();
        });
    }
}

#[test]
fn a_reader_never_sees_the_old_key_of_a_grain_that_another_thread_registers_again() {
    crate::bounded(2, || {
        let grain = Grain::used();
        let senders = [grain.clone(), grain.clone()].map(|grain| spawn(move || grain.send_a_block()));
        grain.withdraw();
        grain.release();
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    });
}
