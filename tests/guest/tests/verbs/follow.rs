//! The kernel's count of pinned bytes follows the live ones, while transfers are in flight.

use std::collections::VecDeque;
use std::ops::DerefMut;

use rdma_heap::Arena;
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap_guest_tests::*;
use rdma_heap_test_support::*;

const IN_FLIGHT: usize = 8;
const SIZE: usize = 32_000;

/// Only the start of each value travels, since the guest's CPU is slow.
const SENT: usize = 200;

type Value = Box<dyn DerefMut<Target = [u8]>>;

/// Transfers that are posted, and not yet reaped.
struct Traffic<'a> {
    rig: &'a Rig,
    posted: VecDeque<(u64, Value, Value)>,
    next: u64,
}

impl Traffic<'_> {
    /// Sends `old` into `new`. Once enough are in flight, returns the `new` of the oldest, and frees its `old`.
    fn replace(&mut self, mut old: Value, mut new: Value) -> Option<Value> {
        let (Rig { nic, wire, .. }, seed) = (self.rig, self.next);
        self.next += 1;
        old[..SENT].copy_from_slice(&pattern(seed, SENT));
        // SAFETY: both are bytes, and `posted` keeps them untouched until the transfer is over.
        unsafe {
            wire.far.receive(nic.locate_mut(&mut new[..SENT]).unwrap(), seed).unwrap();
            wire.near.send(nic.locate(&old[..SENT]).unwrap(), seed).unwrap();
        }
        self.posted.push_back((seed, old, new));
        if self.posted.len() > IN_FLIGHT { self.reap() } else { None }
    }

    fn reap(&mut self) -> Option<Value> {
        let ((seed, _old, new), wire) = (self.posted.pop_front()?, &self.rig.wire);
        assert_eq!([wire.near.wait().unwrap().wr_id(), wire.far.wait().unwrap().wr_id()], [seed; 2]);
        assert!(is_pattern(seed, &new[..SENT]), "message {seed} arrived damaged");
        Some(new)
    }
}

fn a_peak_drains(rig: &Rig, make: impl Fn() -> Value) {
    let mut values = Vec::with_capacity(400 * MIB / SIZE);
    values.extend((0..values.capacity()).map(|_| make()).inspect(|it| _ = rig.nic.locate(it).unwrap()));
    let peak = kernel::pinned();
    assert!(peak >= 400 * MIB);

    let mut survivors = VecDeque::with_capacity(values.len() / 20 + 1);
    survivors.extend(values.into_iter().step_by(20));
    let (count, mut traffic) = (survivors.len(), Traffic { rig, posted: VecDeque::new(), next: 0 });
    let mut turn = || {
        let replaced = traffic.replace(survivors.pop_front().unwrap(), make());
        survivors.extend(replaced);
    };
    (0..count + IN_FLIGHT).for_each(|_| turn());
    let bound = 64 * MIB + count * SIZE * 3 / 2 + 16 * MIB;
    eventually("pinned memory follows live memory", || (turn(), kernel::pinned() <= bound).1);
    println!("{} MiB pinned for {} live, from {}", kernel::pinned() / MIB, count * SIZE / MIB, peak / MIB);

    let before = kernel::registrations();
    (0..count).for_each(|_| turn());
    assert_eq!(kernel::registrations(), before, "steady traffic was registered");
    while traffic.reap().is_some() {}
}

#[test]
fn the_heap_is_unpinned_under_traffic() {
    fresh().run(|| a_peak_drains(&Rig::new("rxe0"), || Box::new(vec![0; SIZE])));
}

#[test]
fn an_arena_is_unpinned_under_traffic() {
    fresh().run(|| {
        let (rig, arena) = (Rig::new("rxe0"), Arena::builder().build().unwrap());
        a_peak_drains(&rig, || Box::new(arena.alloc_zeroed(SIZE).unwrap()));
    });
}

#[test]
fn a_small_message_from_a_large_heap_pins_little() {
    for (fresh, most) in [(fresh(), 16 * MIB), (fresh().user(8 * MIB), 2 * MIB)] {
        fresh.run(|| {
            let rig = Rig::new("rxe0");
            let mut traffic = Traffic { rig: &rig, posted: VecDeque::new(), next: 0 };
            let mut values = Vec::from_iter((0..3000).map(|_| vec![0u8; 100_000]));
            let small = || Box::new(vec![0; SENT]);
            (0..IN_FLIGHT).for_each(|_| drop(traffic.replace(small(), small())));
            let before = kernel::pinned();
            traffic.replace(Box::new(values.swap_remove(2000)), small());
            assert!((1..=most).contains(&(kernel::pinned() - before)), "{} pinned", kernel::pinned());
            while traffic.reap().is_some() {}
        });
    }
}
