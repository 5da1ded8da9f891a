//! After a peak, memory comes back as its survivors are replaced.

use std::hint::black_box;
use std::sync::{Barrier, mpsc};
use std::time::Duration;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Attachment, Buffer, ExposedArena, ExposedBuffer, should_move};
use rdma_heap_test_support::*;

use crate::{first_region, lean_nic};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Heap,
    Unattached,
    Arena,
    UnattachedArena,
    Exposed,
}

enum Value {
    Vec(Vec<u8>),
    Buffer(Buffer),
    Exposed(ExposedBuffer),
}

impl Value {
    fn place(&self) -> (*const u8, usize) {
        match self {
            Self::Vec(it) => (it.as_ptr(), it.capacity()),
            Self::Buffer(it) => (it.as_ptr(), it.capacity()),
            Self::Exposed(it) => (it.as_ptr(), it.len()),
        }
    }
}

struct Server {
    kind: Kind,
    nic: Option<Attachment<TestDevice>>,
    arena: Option<Arena>,
    exposed: Option<ExposedArena>,
    /// What was resident before the heap had anything of ours.
    baseline: usize,
}

impl Server {
    fn new(kind: Kind) -> Self {
        let nic = matches!(kind, Kind::Heap | Kind::Arena | Kind::Exposed).then(lean_nic);
        let arena =
            matches!(kind, Kind::Arena | Kind::UnattachedArena).then(|| Arena::builder().build().unwrap());
        let expose = |nic| Arena::builder().expose(nic, Access::REMOTE_READ).build().unwrap();
        let exposed = nic.as_ref().filter(|_| kind == Kind::Exposed).map(expose);
        Self { kind, nic, arena, exposed, baseline: resident() }
    }

    /// A value that has been located if there is a device, and otherwise written.
    fn make(&self, size: usize) -> Value {
        let check = |sink| self.nic.as_ref().unwrap().device().check_sink(&sink).unwrap();
        match (self.kind, &self.nic) {
            (Kind::Heap, Some(nic)) => {
                let mut value = Vec::with_capacity(size);
                check(nic.locate_mut(value.spare_capacity_mut()).unwrap());
                Value::Vec(value)
            }
            (Kind::Arena, Some(nic)) => {
                let mut value = self.arena.as_ref().unwrap().alloc(size).unwrap();
                check(nic.try_locate_mut(value.spare_capacity_mut()).unwrap());
                Value::Buffer(value)
            }
            (Kind::Exposed, Some(nic)) => {
                let value = self.exposed.as_ref().unwrap().alloc(size).unwrap();
                nic.device().check_remote(&value.descriptor(nic).unwrap(), Access::REMOTE_READ).unwrap();
                Value::Exposed(value)
            }
            (Kind::UnattachedArena, _) => {
                let mut value = self.arena.as_ref().unwrap().alloc(size).unwrap();
                value.resize(size, 1).unwrap();
                Value::Buffer(value)
            }
            _ => Value::Vec(vec![1; size]),
        }
    }

    fn burst(&self, bytes: usize, sizes: Sizes, random: &mut Random) -> Vec<Value> {
        let sizes = Vec::from_iter(std::iter::repeat_with(|| sizes(random) as u32).scan(0, |total, size| {
            *total += size as usize;
            (*total <= bytes).then_some(size)
        }));
        // Made first, so that it is not itself a survivor in the middle of the burst.
        let mut values = Vec::with_capacity(sizes.len());
        values.extend(sizes.iter().map(|&size| self.make(size as usize)));
        values
    }

    fn held(&self) -> usize {
        match &self.nic {
            Some(nic) => nic.device().registered_bytes(),
            None => resident().saturating_sub(self.baseline),
        }
    }

    /// Goes on with traffic that never leaves the fast path, until the promise holds.
    #[track_caller]
    fn settles(&self, values: &mut Vec<Value>) {
        values.shrink_to_fit();
        let live = values.iter().map(|value| value.place().1).sum::<usize>() + size_of_val(&values[..]);
        let bound =
            promised(first_region(), live, values.iter().map(|value| value.place().1).max().unwrap_or(0));
        eventually(
            &format!("{} MiB for {} live comes to {}", self.held() / MIB, live / MIB, bound / MIB),
            || {
                (0..100).for_each(|_| drop(black_box(self.make(100))));
                self.held() <= bound
            },
        );
    }
}

type Sizes = fn(&mut Random) -> usize;

const SIZES: [(&str, Sizes); 5] = [
    ("8,000", |_| 8000),
    ("small", |random| 200 + random.below(2000)),
    ("mixed", |random| 300 + random.size(22)),
    ("over half a grain", |_| 1100 * KIB),
    ("very large", |random| 5 * MIB + random.below(8 * MIB)),
];

/// A twentieth of a burst survives, and each survivor is replaced just once.
fn survivors_are_replaced(kind: Kind, sizes: &[usize]) {
    for &(name, sizes) in sizes.iter().map(|&which| &SIZES[which]) {
        alone().with_defaults().case(name).run(|| {
            let (server, mut random) = (Server::new(kind), Random(1));
            let mut values = server.burst(480 * MIB, sizes, &mut random);
            assert!(server.held() > 440 * MIB);
            random.shuffle(&mut values);
            values.truncate(values.len() / 20);
            values.iter_mut().for_each(|value| *value = server.make(value.place().1));
            server.settles(&mut values);
        });
    }
}

#[test]
fn the_heap_is_unpinned_as_survivors_are_replaced() {
    survivors_are_replaced(Kind::Heap, &[0, 1, 2, 3, 4]);
}

#[test]
fn an_arena_is_unpinned_as_survivors_are_replaced() {
    survivors_are_replaced(Kind::Arena, &[0, 2, 3]);
}

#[test]
fn an_exposed_arena_is_unpinned_as_survivors_are_replaced() {
    survivors_are_replaced(Kind::Exposed, &[1, 2]);
}

#[test]
fn with_no_thread_of_ours_pages_go_as_survivors_are_replaced() {
    survivors_are_replaced(Kind::Unattached, &[0, 1, 2, 3]);
}

#[test]
fn an_unattached_arenas_pages_go_as_survivors_are_replaced() {
    survivors_are_replaced(Kind::UnattachedArena, &[2]);
}

#[test]
fn threads_that_made_and_freed_a_burst_and_then_idle_keep_none_of_it() {
    for kind in [Kind::Heap, Kind::Unattached, Kind::Arena] {
        alone().with_defaults().case(kind).run(|| {
            let server: &Server = Box::leak(Box::new(Server::new(kind)));
            let (to_main, from_workers) = mpsc::sync_channel(16);
            // A channel allocates when it is made, and when a thread first waits on it. During another thread's burst,
            // that would be a survivor that is never replaced.
            let wait_once = |on: &mpsc::Receiver<Vec<Value>>| drop(on.recv_timeout(Duration::from_millis(5)));
            wait_once(&from_workers);
            let all_made: &Barrier = Box::leak(Box::new(Barrier::new(16)));
            let workers = Vec::from_iter((0..16).map(|seed| {
                let ((to_worker, from_main), to_main) =
                    (mpsc::sync_channel::<Vec<Value>>(1), to_main.clone());
                std::thread::spawn(move || {
                    wait_once(&from_main);
                    all_made.wait();
                    to_main
                        .send(server.burst(30 * MIB, |random| 100 + random.size(16), &mut Random(seed)))
                        .unwrap();
                    let mut values = from_main.recv().unwrap();
                    values.truncate(values.len() / 30);
                    to_main.send(values).unwrap();
                    drop(from_main.recv());
                });
                to_worker
            }));
            let mut values = Vec::from_iter(from_workers.iter().take(16).flatten());
            Random(1).shuffle(&mut values);
            let share = values.len() / 16;
            workers.iter().for_each(|worker| worker.send(values.split_off(values.len() - share)).unwrap());
            values = Vec::from_iter(from_workers.iter().take(16).flatten());
            values = Vec::from_iter(values.iter().map(|value| server.make(value.place().1)));
            server.settles(&mut values);
        });
    }
}

/// Keeps `bytes` live while the values, in a random order, give way to values of each of these sizes in turn.
fn drift(server: &Server, bytes: usize, sizes: [usize; 3]) -> Vec<Value> {
    let mut random = Random(2);
    let mut values = server.burst(bytes, |_| 1000, &mut random);
    for size in sizes {
        random.shuffle(&mut values);
        let (mut next, mut room) = (Vec::with_capacity(bytes / size), 0);
        while let Some(old) = values.pop() {
            room += old.place().1;
            drop(old);
            next.extend((0..room / size).map(|_| server.make(size)));
            room %= size;
        }
        values = next;
    }
    values
}

#[test]
fn a_mix_of_sizes_that_drifts_leaves_nothing_behind() {
    for kind in [Kind::Heap, Kind::Unattached, Kind::Arena] {
        alone().with_defaults().case(kind).run(|| {
            let server = Server::new(kind);
            server.settles(&mut drift(&server, 150 * MIB, [6000, 100 * KIB, 2000]));
        });
    }
}

/// Slabs of small values empty only at the very end, one here and one there, and the last new values fall into the gaps.
#[test]
fn values_that_a_drift_has_scattered_gather_when_they_are_replaced() {
    for kind in [Kind::Heap, Kind::Unattached, Kind::Arena] {
        alone().with_defaults().case(kind).run(|| {
            let server = Server::new(kind);
            let mut values = drift(&server, 300 * MIB, [300 * KIB, 500, 40 * KIB]);
            Random(3).shuffle(&mut values);
            values.iter_mut().for_each(|value| *value = server.make(40 * KIB));
            server.settles(&mut values);
        });
    }
}

#[test]
fn small_blocks_do_not_move_into_the_registration_of_a_huge_one() {
    for kind in [Kind::Heap, Kind::Arena] {
        alone().with_defaults().case(kind).run(|| {
            let server = Server::new(kind);
            drop(server.make(GIB));
            server.settles(&mut server.burst(120 * MIB, |_| 5000, &mut Random(3)));
        });
    }
}

#[test]
fn what_swings_have_earned_is_given_back_when_they_stop() {
    alone().with_defaults().run(|| {
        let server = Server::new(Kind::Unattached);
        let mut values = server.burst(100 * MIB, |_| MIB, &mut Random(4));
        (0..6).for_each(|_| drop(black_box(server.make(250 * MIB))));
        assert!(server.held() > 300 * MIB, "the swings earned nothing");
        server.settles(&mut values);
    });
}

#[test]
fn a_cache_compacts_itself_by_moving_what_it_is_told_to() {
    for kind in [Kind::Heap, Kind::Unattached, Kind::Arena] {
        alone().with_defaults().case(kind).run(|| {
            let (server, mut random) = (Server::new(kind), Random(5));
            let mut values = server.burst(600 * MIB, |random| 500 + random.below(16_000), &mut random);
            assert!(!values.iter().any(|value| should_move(value.place().0)), "a dense heap needs no moves");
            values.retain(|_| random.below(20) == 0);
            let mut moved = 0;
            for value in values.iter_mut().filter(|value| should_move(value.place().0)) {
                *value = server.make(value.place().1);
                moved += 1;
            }
            assert!(moved < values.len(), "those in the first region are best left there");
            server.settles(&mut values);
            assert!(!should_move(&[0u8; 8][..]) && !should_move("static"));
        });
    }
}

#[test]
fn steady_traffic_makes_no_registration() {
    for kind in [Kind::Heap, Kind::Arena] {
        alone().with_defaults().case(kind).run(|| {
            let (server, mut random) = (Server::new(kind), Random(6));
            let size = |random: &mut Random| 300 + random.size(17);
            let mut values = server.burst(200 * MIB, size, &mut random);
            let mut turn_over = |seconds: f64| {
                let start = std::time::Instant::now();
                for replaced in 0.. {
                    let (which, size) = (random.below(values.len()), size(&mut random));
                    values[which] = server.make(size);
                    if replaced > 20 * values.len() && start.elapsed().as_secs_f64() > seconds {
                        break;
                    }
                }
                server.nic.as_ref().unwrap().device().registrations()
            };
            let warm = turn_over(0.5);
            // Live memory wanders, and may yet reach one step more than it has.
            assert!(turn_over(2.0) <= warm + 1);
        });
    }
}

#[test]
fn a_refusal_for_fragmentation_says_so_with_the_bytes_held() {
    alone().set("LIMIT", "128M").run_saying(&["fragmented", "holds 128 MiB", "should_move"], || {
        let mut values = Vec::with_capacity(16_000);
        values.extend((0..16_000).map(|_| Vec::<u8>::with_capacity(8000)));
        let mut number = 0;
        values.retain(|_| (number += 1, number % 16 == 0).1);
        assert!(Vec::<u8>::new().try_reserve_exact(20 * MIB).is_err());

        let arena = Arena::builder().pages(rdma_heap::Pages::Base).limit(32 * MIB).build().unwrap();
        let buffers = Vec::from_iter(std::iter::from_fn(|| arena.alloc(100 * KIB).ok()));
        let _kept = Vec::from_iter(buffers.into_iter().step_by(8));
        assert_mentions(&arena.alloc(8 * MIB).unwrap_err(), &["fragmented", "holds 32 MiB", "should_move"]);
    });
}
