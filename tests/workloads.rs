//! Generated workloads, checked against the promises on an injected clock.
//!
//! A seed chooses the threads, the sizes, the order of freeing, the periods, where the blocks come from, and whether the
//! heap is preallocated. Each seed has a process to itself. The threads take turns, so a failure repeats.
//!
//! `SEEDS=0..1000 cargo test --test workloads` runs more than the default.

use std::alloc::{GlobalAlloc, Layout};
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::sync::{Mutex, mpsc};

use rdma_heap::internal::{simulation, system};
use rdma_heap::testing::TestDevice;
use rdma_heap::{
    Access, Arena, Attachment, Buffer, ExposedArena, ExposedBuffer, Limits, RdmaHeap, Settings, raw,
};
use rdma_heap_test_support::{KIB, MIB, Random, alone, in_fork, promised};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    /// With this alignment.
    Heap(usize),
    /// This many of them.
    Arenas(usize),
    Exposed(usize),
}

#[derive(Clone, Copy, Debug)]
enum Order {
    Random,
    OldestFirst,
    NewestFirst,
}

#[derive(Clone, Copy, Debug)]
enum Load {
    /// One in `survivors` outlives the peak, and is then replaced `turnovers` times.
    Peak {
        survivors: usize,
        turnovers: usize,
    },
    Repeats {
        period_ms: u64,
    },
    /// Each thread keeps this many values, and replaces them at random with ones of other sizes.
    Steady {
        each: usize,
    },
}

#[derive(Clone, Copy, Debug)]
struct Workload {
    threads: usize,
    /// Each power of two between them is as likely as the next.
    sizes: (usize, usize),
    bytes: usize,
    source: Source,
    order: Order,
    frees_elsewhere: bool,
    load: Load,
    has_device: bool,
    initial: Option<usize>,
}

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

impl Workload {
    fn new(random: &mut Random) -> Self {
        const SIZES: [(usize, usize); 11] = [
            (2000, 2000),
            (8000, 8000),
            (256, 32 * KIB),
            (64 * KIB, 64 * KIB),
            (32 * KIB, MIB),
            (300, 4 * MIB),
            (1100 * KIB, 1100 * KIB),
            (32 * KIB, 8 * MIB),
            (64 * KIB, 16 * MIB),
            (MIB, 8 * MIB),
            (5 * MIB, 24 * MIB),
        ];
        use Source::{Arenas, Exposed, Heap};
        let source = pick(
            random,
            &[Heap(1), Heap(1), Heap(8), Heap(8), Arenas(1), Arenas(40), Exposed(1), Exposed(5)],
        );
        let sizes = pick(random, &SIZES);
        let load = match random.below(4) {
            0 => Load::Repeats { period_ms: pick(random, &[100, 700, 1100, 2000, 5000, 12_000, 30_000]) },
            1 => Load::Steady { each: pick(random, &[1, 8, 16, 64]) },
            _ => Load::Peak {
                survivors: pick(random, &[2, 4, 20, 200]),
                turnovers: pick(random, &[1, 1, 3, 10]),
            },
        };
        // An exposed buffer is zeroed, so those take real memory.
        let most = if matches!(source, Exposed(_)) { 140 * MIB } else { 600 * MIB };
        Self {
            threads: pick(random, &[1, 1, 2, 4, 12, 40]),
            sizes,
            bytes: (100 * MIB + random.below(most - 100 * MIB)).min(60_000 * (sizes.0 + sizes.1) / 2),
            source,
            order: pick(random, &[Order::Random, Order::Random, Order::OldestFirst, Order::NewestFirst]),
            frees_elsewhere: random.below(2) == 0,
            has_device: matches!(source, Exposed(_))
                || matches!(load, Load::Repeats { .. })
                || random.below(3) != 0,
            load,
            initial: pick(random, &[None, None, None, Some(8 * MIB), Some(128 * MIB)]),
        }
    }

    fn size(&self, random: &mut Random) -> usize {
        let (least, most) = self.sizes;
        let base = least << random.below((most / least).ilog2().max(1) as usize);
        (base + random.below(base)).min(most)
    }
}

enum Value {
    Block(usize, Layout),
    Buffer(Buffer),
    Exposed(ExposedBuffer),
}

impl Value {
    fn range(&self) -> std::ops::Range<usize> {
        let (start, len) = match self {
            Self::Block(address, layout) => (*address, layout.size()),
            Self::Buffer(buffer) => (buffer.as_ptr().addr(), buffer.capacity()),
            Self::Exposed(buffer) => (buffer.as_ptr().addr(), buffer.len()),
        };
        start..start + len
    }
}

/// What the bound on memory is reckoned from.
#[derive(Default)]
struct Recent {
    live: usize,
    largest: usize,
    /// The sizes of each arena's small buffers. Each counts for a slab, as it does against the arena's limit.
    small_sizes: BTreeSet<(usize, usize)>,
}

/// The program under test. Its own records are in the system's allocator, so the heap has only the workload's blocks.
struct Program {
    workload: Workload,
    heap: RdmaHeap,
    nic: Option<Attachment<TestDevice>>,
    arenas: Vec<Arena>,
    exposed: Vec<ExposedArena>,
    values: Mutex<Vec<Option<Value>>>,
}

type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

impl Program {
    fn new(workload: Workload) -> Self {
        let heap =
            RdmaHeap::with(workload.initial.map_or(Settings::new(), |bytes| Settings::new().initial(bytes)));
        // SAFETY: the layout has a size, and the block is freed with it. This starts the heap with these settings.
        unsafe { heap.dealloc(heap.alloc(Layout::new::<u8>()), Layout::new::<u8>()) };
        simulation::begin(workload.has_device || !matches!(workload.source, Source::Heap(_)));
        let mut limits = Limits::new();
        limits.pins = false;
        let nic = workload
            .has_device
            .then(|| rdma_heap::attach(TestDevice::new().with_unique_keys().with_limits(limits)).unwrap());
        let (mut arenas, mut exposed) = (Vec::new(), Vec::new());
        let expose = || Arena::builder().expose(nic.as_ref().unwrap(), Access::REMOTE_READ).build().unwrap();
        match workload.source {
            Source::Heap(_) => {}
            Source::Arenas(count) => arenas.resize_with(count, || Arena::builder().build().unwrap()),
            Source::Exposed(count) => exposed.resize_with(count, expose),
        }
        Self { workload, heap, nic, arenas, exposed, values: Mutex::default() }
    }

    /// The value for a place in the list. If there is a device, the key for its last byte covers all of it.
    fn make(&self, place: usize, size: usize) -> Value {
        let value = match self.workload.source {
            Source::Heap(align) => {
                let layout = Layout::from_size_align(size, align).unwrap();
                // SAFETY: no size is zero.
                Value::Block(unsafe { self.heap.alloc(layout) }.expose_provenance(), layout)
            }
            Source::Arenas(count) => Value::Buffer(self.arenas[place % count].alloc(size).unwrap()),
            Source::Exposed(count) => Value::Exposed(self.exposed[place % count].alloc(size).unwrap()),
        };
        let range = value.range();
        assert_ne!(range.start, 0);
        if let Some(nic) = &self.nic {
            // SAFETY: the byte is in the value, which nothing else uses.
            let last: &mut [MaybeUninit<u8>] = unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(range.end - 1), 1)
            };
            // An arena's buffer is registered before it is handed out.
            let sink = if let Value::Block(..) = value {
                nic.locate_mut(last).ok()
            } else {
                nic.try_locate_mut(last).ok()
            };
            nic.device()
                .check_local(range.start as u64, size, sink.unwrap().lkey(), Access::LOCAL_WRITE)
                .unwrap();
        }
        value
    }

    fn free(&self, value: Option<Value>) {
        if let Some(Value::Block(address, layout)) = value {
            // SAFETY: `make` got it with this layout, and it has left the list.
            unsafe { self.heap.dealloc(std::ptr::with_exposed_provenance_mut(address), layout) };
        }
    }

    /// Sets each place to a new value of its size, or with none, empties it. The threads take a few hundred each in turn.
    fn update<'a>(
        &'a self,
        threads: &[mpsc::Sender<Job<'a>>],
        first: usize,
        steps: &[(usize, Option<usize>)],
    ) {
        let share = (steps.len() / threads.len() / 4).clamp(1, 400);
        for (turn, steps) in steps.chunks(share).enumerate() {
            let (steps, (done, is_done)) = (steps.to_vec(), mpsc::channel());
            let job = move || {
                let mut values = self.values.lock().unwrap();
                for (place, size) in steps {
                    let new = size.map(|size| self.make(place, size));
                    self.free(std::mem::replace(&mut values[place], new));
                }
                done.send(()).unwrap();
            };
            threads[(first + turn) % threads.len()].send(Box::new(job)).unwrap();
            is_done.recv().unwrap();
        }
    }

    fn check_that_no_values_overlap(&self) {
        let mut ranges = Vec::from_iter(self.values.lock().unwrap().iter().flatten().map(Value::range));
        ranges.sort_by_key(|range| range.start);
        assert!(ranges.windows(2).all(|two| two[0].end <= two[1].start), "two values overlap");
    }

    /// Lets time pass. With no upkeep thread, the promise holds only while there is some traffic.
    fn wait(&self, milliseconds: u64) {
        for _ in 0..milliseconds / 50 {
            simulation::advance(50);
            if self.nic.is_none() && self.arenas.is_empty() {
                (0..20).for_each(|_| self.free(Some(self.make(0, 100))));
            }
        }
    }

    /// Counts a value towards what is recent.
    fn note(&self, recent: &mut Recent, place: usize, value: &Value) {
        let size = raw::usable_size(value.range().start as *const u8).unwrap();
        recent.largest = recent.largest.max(size);
        if let Some(arena) = place.checked_rem(self.arenas.len() + self.exposed.len()) {
            recent.small_sizes.extend((size <= 32 * KIB).then_some((arena, size)));
        }
    }

    /// What is recent after a quiet spell.
    fn live_now(&self) -> Recent {
        let mut recent = Recent { live: rdma_heap::stats().in_use.current, ..Recent::default() };
        for (place, value) in self.values.lock().unwrap().iter().enumerate() {
            value.iter().for_each(|value| self.note(&mut recent, place, value));
        }
        recent
    }

    /// Replaces `count` values at random for two seconds.
    fn churn(&self, count: usize, random: &mut Random) -> Recent {
        let Workload { threads, frees_elsewhere, .. } = self.workload;
        let (mut values, mut recent) = (self.values.lock().unwrap(), Recent::default());
        let mut sizes = vec![0; count];
        // The bytes that are live and their peak, for each arena with memory of its own.
        let mut tallies = vec![(0, 0); self.exposed.len().max(1)];
        // An exposed buffer is zeroed, which takes time.
        let steps = if self.exposed.is_empty() { 10_000 } else { 500 };
        for step in 0..steps {
            let (place, size) = (random.below(count), self.workload.size(random));
            let owner = place % tallies.len();
            let (live, peak) = &mut tallies[owner];
            *live = *live + size - std::mem::replace(&mut sizes[place], size);
            *peak = *live.max(peak);
            simulation::run_beside_others(place % threads + usize::from(frees_elsewhere));
            self.free(values[place].take());
            simulation::run_beside_others(place % threads);
            self.note(&mut recent, place, values[place].insert(self.make(place, size)));
            if step % (steps / 100) == 0 {
                simulation::advance(20);
            }
        }
        Recent { live: tallies.iter().map(|(_, peak)| peak).sum(), ..recent }
    }

    /// Promise 6.
    fn check_the_bound(&self, recent: &Recent) {
        let slab = |&(_, size): &(usize, usize)| if size <= 4 * KIB { 64 * KIB } else { 256 * KIB };
        let live = recent.live + recent.small_sizes.iter().map(slab).sum::<usize>();
        let is_kept_apart =
            cfg!(feature = "cuda") && !self.arenas.is_empty() && self.workload.initial.is_none();
        let first_regions = system::first_region().unwrap().0 * (1 + usize::from(is_kept_apart));
        let bound = promised(first_regions, live, recent.largest);
        let for_own_memory =
            self.exposed.len() * 2 * MIB + self.exposed.len().saturating_sub(1) * 2 * recent.largest;
        let bound = bound + for_own_memory;
        let held = self
            .nic
            .as_ref()
            .map_or_else(simulation::bytes_with_pages, |nic| nic.device().registered_bytes());
        assert!(held <= bound, "{} MiB are held for {} live, over {}", held / MIB, live / MIB, bound / MIB);
    }

    fn run<'a>(&'a self, threads: &[mpsc::Sender<Job<'a>>], random: &mut Random) {
        let (workload, mut total) = (self.workload, 0);
        let sizes = std::iter::repeat_with(|| workload.size(random));
        let burst = Vec::from_iter(
            sizes.take_while(|size| (total += size, total <= workload.bytes).1).map(Some).enumerate(),
        );
        self.values.lock().unwrap().resize_with(burst.len(), || None);
        let mut frees = Vec::from_iter((0..burst.len()).map(|place| (place, None)));
        match workload.order {
            Order::Random => random.shuffle(&mut frees),
            Order::OldestFirst => {}
            Order::NewestFirst => frees.reverse(),
        }
        let freer = usize::from(workload.frees_elsewhere);
        match workload.load {
            Load::Peak { survivors, turnovers } => {
                self.update(threads, 0, &burst);
                self.check_that_no_values_overlap();
                let survives = Vec::from_iter(burst.iter().map(|_| random.below(survivors) == 0));
                frees.retain(|&(place, _)| !survives[place]);
                self.update(threads, freer, &frees);
                let mut survivors = Vec::from_iter(burst.into_iter().filter(|&(place, _)| survives[place]));
                for _ in 0..turnovers {
                    self.wait(pick(random, &[0, 50, 300]));
                    random.shuffle(&mut survivors);
                    self.update(threads, freer, &survivors);
                }
                self.check_that_no_values_overlap();
                self.wait(3000);
            }
            Load::Repeats { period_ms } => {
                let made = || self.nic.as_ref().unwrap().device().registrations();
                let made_after = [(); 6].map(|()| {
                    self.update(threads, 0, &burst);
                    self.update(threads, freer, &frees);
                    self.wait(period_ms);
                    made()
                });
                // Promise 10. Blocks fall differently in memory that is registered already, which may take a little more.
                let [_, second, .., last] = made_after;
                assert!(last <= second + 4, "a load that repeats still registers: {made_after:?}");
                // A grain that only some bursts used has seen gaps of several periods.
                self.wait((6 * period_ms).min(40_000) + 3000);
            }
            Load::Steady { each } => {
                let recent = self.churn((each * workload.threads).min(burst.len()), random);
                self.check_that_no_values_overlap();
                return self.check_the_bound(&recent);
            }
        }
        self.check_the_bound(&self.live_now());
    }
}

fn run_seed(seed: u64) {
    let mut random = Random(seed);
    run(Workload::new(&mut random), random);
}

fn run(workload: Workload, mut random: Random) {
    let program = Program::new(workload);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..program.workload.threads).map(|number| {
            let (jobs, queue) = mpsc::channel::<Job<'_>>();
            scope.spawn(move || {
                (simulation::run_beside_others(number), queue.into_iter().for_each(|job| job()))
            });
            jobs
        }));
        program.run(&threads, &mut random);
    });
}

#[test]
fn generated_workloads_keep_the_promises() {
    alone().with_defaults().run(|| {
        let seeds = std::env::var("SEEDS").unwrap_or("0..100".into());
        let [first, end] =
            <[&str; 2]>::from(seeds.split_once("..").unwrap()).map(|it| it.parse::<u64>().unwrap());
        let fails = |&seed: &u64| in_fork(|| run_seed(seed)) != 0;
        let describe = |&seed: &u64| eprintln!("seed {seed}: {:?}", Workload::new(&mut Random(seed)));
        assert_eq!(Vec::from_iter((first..end).filter(fails).inspect(describe)), [], "these seeds fail");
    });
}

/// A heap with a device, whose values are in the test's hands.
fn plain_heap() -> Program {
    let workload = Workload::new(&mut Random(1));
    Program::new(Workload { source: Source::Heap(1), has_device: true, initial: None, ..workload })
}

/// The oldest grains are draining by the time that the newest are sparse. Those too must close before they get new blocks.
#[test]
fn large_blocks_that_are_halved_from_the_oldest_keep_the_bound() {
    alone().with_defaults().run(|| {
        let workload = Workload {
            threads: 1,
            sizes: (32 * KIB, 8 * MIB),
            bytes: 500 * MIB,
            source: Source::Heap(8),
            order: Order::OldestFirst,
            frees_elsewhere: false,
            load: Load::Peak { survivors: 2, turnovers: 1 },
            has_device: true,
            initial: Some(8 * MIB),
        };
        let fails = |&seed: &u64| in_fork(|| run(workload, Random(seed))) != 0;
        assert_eq!(Vec::from_iter((0..40).filter(fails)), [], "these seeds fail");
    });
}

/// Two threads' messages begin side by side. Shards that went on sharing grains would slow each other down.
#[test]
fn threads_that_keep_their_messages_come_to_share_no_grain() {
    alone().with_defaults().run(|| {
        let (program, mut random) = (plain_heap(), Random(1));
        let workload = Workload { sizes: (32 * KIB, MIB), ..program.workload };
        let mut values = Vec::from_iter((0..128).map(|place| Some(program.make(place, 256 * KIB))));
        let grains = |value: &Value| value.range().start / (2 * MIB)..value.range().end.div_ceil(2 * MIB);
        let shared = [(); 20].map(|()| {
            for _ in 0..2000 {
                let place = random.below(values.len());
                simulation::run_beside_others(place % 2);
                program.free(values[place].take());
                values[place] = Some(program.make(place, workload.size(&mut random)));
            }
            let [even, odd] = [0, 1].map(|first| {
                BTreeSet::from_iter(values[first..].iter().step_by(2).flatten().flat_map(grains))
            });
            even.intersection(&odd).count()
        });
        // They meet for a moment whenever a grain changes hands. With one CPU there is one shard.
        let are_apart = shared.iter().filter(|&&count| count == 0).count() >= 15;
        assert_eq!(are_apart, std::thread::available_parallelism().unwrap().get() > 1, "{shared:?}");
    });
}

/// What shards borrow must not cut up the long runs that the largest blocks need.
#[test]
fn a_wide_mix_of_large_blocks_is_packed_well() {
    alone().with_defaults().run(|| {
        let mut program = plain_heap();
        program.workload =
            Workload { sizes: (64 * KIB, 16 * MIB), threads: 1, frees_elsewhere: false, ..program.workload };
        program.values.lock().unwrap().resize_with(256, || None);
        let peak = program.churn(256, &mut Random(2)).live;
        let pinned = program.nic.as_ref().unwrap().device().registered_bytes();
        assert!(pinned <= peak + peak / 3, "{} MiB are pinned, for a peak of {}", pinned / MIB, peak / MIB);
    });
}
