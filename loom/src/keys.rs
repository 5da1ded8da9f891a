//! Publishing a key, and `locate` against purge, release and detach. Loom fails any test in which a
//! key or the pages are written while another thread may be reading them.

use std::mem::MaybeUninit;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Mutex};
use loom::thread::spawn;

use crate::pins::Pins;
use crate::slot::Slot;

struct Region {
    pins: Pins,
    slot: Slot<u32>,
    /// Changes whenever the pages are dropped. A key is the value that it was registered with.
    pages: UnsafeCell<u32>,
    /// The pool's lock, and its count of blocks here. `None` once the region has left the pool.
    blocks: Mutex<Option<usize>>,
}

impl Region {
    fn new(blocks: usize) -> Arc<Self> {
        let slot = Slot { grains: <_>::default(), key: UnsafeCell::new(MaybeUninit::uninit()) };
        let region =
            Self { pins: Pins::default(), slot, pages: UnsafeCell::new(1), blocks: Mutex::new(Some(blocks)) };
        region.pins.open();
        Arc::new(region)
    }

    fn pages(&self) -> u32 {
        // SAFETY: loom checks it.
        self.pages.with(|pages| unsafe { *pages })
    }

    fn drop_pages(&self) {
        // SAFETY: loom checks it.
        self.pages.with_mut(|pages| unsafe { *pages += 1 });
    }

    fn register(&self) {
        assert!(self.pins.pin());
        // SAFETY: each test has one thread that registers.
        unsafe { self.slot.publish(self.pages(), 4..6) };
    }

    /// Asserts that any key that it finds is fresh.
    fn locate(&self) -> Option<u32> {
        // SAFETY: each caller has a block in the region.
        unsafe { self.slot.get(4, 5) }.inspect(|&key| assert_eq!(key, self.pages()))
    }

    fn deregister(&self) {
        self.slot.clear();
        self.pins.unpin();
    }
}

#[test]
fn a_key_is_whole_and_fresh_whenever_it_is_seen_beside_a_purge() {
    loom::model(|| {
        let region = Region::new(1);
        let [purging, reading] = [region.clone(), region.clone()];
        let purger = spawn(move || drop(purging.pins.exclude().inspect(|_| purging.drop_pages())));
        let reader = spawn(move || _ = reading.locate());
        region.register();
        assert!(region.locate().is_some());
        purger.join().unwrap();
        reader.join().unwrap();
    });
}

#[test]
fn locate_never_meets_the_release_of_its_region_or_the_reuse_of_its_number() {
    loom::model(|| {
        let region = Region::new(1);
        region.register();
        let theirs = region.clone();
        let user = spawn(move || {
            assert_eq!(theirs.locate(), Some(1));
            *theirs.blocks.lock().unwrap() = Some(0);
            // A second block, from whichever region has this number now.
            if theirs.blocks.lock().unwrap().as_mut().map(|blocks| *blocks += 1).is_some() {
                theirs.locate();
            }
        });
        if region.blocks.lock().unwrap().take_if(|blocks| *blocks == 0).is_some() {
            region.deregister();
            assert!(region.pins.close());
            region.drop_pages();
            region.pins.open();
            *region.blocks.lock().unwrap() = Some(0);
            region.register();
        }
        user.join().unwrap();
    });
}

#[test]
fn locate_never_meets_a_detach_or_the_purge_that_follows_it() {
    struct Handle(Arc<Region>);
    impl Drop for Handle {
        fn drop(&mut self) {
            self.0.deregister();
        }
    }
    loom::model(|| {
        let region = Region::new(1);
        region.register();
        let handle = Arc::new(Handle(region.clone()));
        let users =
            [handle.clone(), handle].map(|handle| spawn(move || assert_eq!(handle.0.locate(), Some(1))));
        drop(region.pins.exclude().inspect(|_| region.drop_pages()));
        users.into_iter().for_each(|user| user.join().unwrap());
    });
}

#[test]
fn a_region_is_either_pinned_or_closed() {
    loom::model(|| {
        let region = Region::new(0);
        let theirs = region.clone();
        let pinner = spawn(move || theirs.pins.pin());
        assert_ne!(region.pins.close(), pinner.join().unwrap());
    });
}

#[test]
fn a_reader_whose_block_was_split_off_never_takes_the_next_key_in_the_old_slot() {
    for reused_at in [0..4, 6..9] {
        loom::model(move || {
            let region = Region::new(0);
            let theirs = region.clone();
            let reader = spawn(move || assert_eq!(theirs.locate(), None));
            // SAFETY: the slot is clear.
            unsafe { region.slot.publish(9, reused_at.clone()) };
            reader.join().unwrap();
        });
    }
}
