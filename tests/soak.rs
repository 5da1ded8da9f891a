//! Everything at once, with every block stamped and checked, and its key too: threads coming and going, forks, arenas,
//! attach and detach, trim, and the cache. What the process holds must level off.
//!
//! It runs for 15 s. For longer: `SOAK_SECONDS=1200 SOAK_SEED=7 cargo test --test soak -- --nocapture`

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Attachment, Buffer, ErrorKind, RegistrationCache, attach, stats, trim};
use rdma_heap_test_support::*;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

enum Stamped {
    Block(Vec<u8>),
    Buffer(Buffer),
}

/// A block, and the key that it was given when it was made.
struct Kept(Stamped, Option<u32>);

impl Stamped {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Block(block) => block,
            Self::Buffer(buffer) => buffer,
        }
    }
}

/// Every byte of a block is the low byte of its length.
impl Drop for Stamped {
    fn drop(&mut self) {
        let bytes = self.bytes();
        assert!(
            bytes[0] == bytes.len() as u8 && bytes[1..] == bytes[..bytes.len() - 1],
            "a block was overwritten"
        );
    }
}

struct World {
    slots: Vec<Mutex<Option<Kept>>>,
    arena: Mutex<Arena>,
    nic: Attachment<TestDevice>,
    cache: RegistrationCache<TestDevice>,
}

fn new_arena(random: &mut Random) -> Arena {
    Arena::builder().reserve(random.below(3) * MIB).limit((4 + random.below(30)) * MIB).build().unwrap()
}

impl World {
    fn step(&self, random: &mut Random) {
        let bits = if random.below(200) == 0 { 24 } else { 15 };
        let (size, device) = (random.size(bits), self.nic.device());
        let kept = match random.below(1000) {
            0..550 => {
                let mut block = vec![0u8; random.size(bits)];
                assert!(block.iter().step_by(512).all(|&byte| byte == 0), "a zeroed block is not zero");
                block.fill(size as u8);
                block.resize(size, size as u8);
                let key = (random.below(8) == 0).then(|| self.nic.locate(&block).unwrap().lkey());
                Kept(Stamped::Block(block), key)
            }
            550..950 => {
                let arena = self.arena.lock().unwrap().clone();
                match arena.alloc_timeout(size, Duration::from_micros(100)) {
                    Ok(mut buffer) => {
                        buffer.resize(size, size as u8).unwrap();
                        let key = self.nic.try_locate(&buffer).unwrap().lkey();
                        Kept(Stamped::Buffer(buffer), Some(key))
                    }
                    Err(error) => {
                        return assert!(
                            matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::InvalidInput),
                            "{error}"
                        );
                    }
                }
            }
            950..999 => {
                let foreign = memmap2::MmapMut::map_anon(size).unwrap();
                return (0..2).for_each(|_| {
                    device.check_source(&self.cache.register(&foreign[..]).unwrap().source()).unwrap()
                });
            }
            _ => return self.upheaval(random),
        };
        let old = self.slots[random.below(self.slots.len())].lock().unwrap().replace(kept);
        self.retire(old);
    }

    /// A key must be as good on its block's last day as on its first.
    fn retire(&self, kept: Option<Kept>) {
        if let Some(Kept(block, Some(key))) = kept {
            let (address, len) = (block.bytes().as_ptr() as u64, block.bytes().len());
            self.nic.device().check_local(address, len, key, Access::LOCAL_WRITE).unwrap();
        }
    }

    fn upheaval(&self, random: &mut Random) {
        match random.below(9) {
            8 => {
                // A peak, whose survivors the other threads replace as the heap drains.
                let burst = Vec::from_iter((0..300).map(|_| random.size(19)).map(|it| vec![it as u8; it]));
                for block in burst.into_iter().step_by(10) {
                    let key = self.nic.locate(&block).unwrap().lkey();
                    let slot = &self.slots[random.below(self.slots.len())];
                    let old = slot.lock().unwrap().replace(Kept(Stamped::Block(block), Some(key)));
                    self.retire(old);
                }
            }
            0 | 1 => trim(),
            2 | 3 => drop(std::mem::replace(&mut *self.arena.lock().unwrap(), new_arena(random))),
            4 => {
                let nic = attach(TestDevice::new().with_unique_keys()).unwrap();
                let exposed = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build().unwrap();
                let target = exposed.alloc_zeroed(random.size(20)).unwrap();
                nic.device().check_remote(&target.descriptor(&nic).unwrap(), Access::REMOTE_WRITE).unwrap();
                nic.reserve(random.size(24)).unwrap();
            }
            5 => self.cache.flush(),
            6 => self
                .slots
                .iter()
                .take(random.below(self.slots.len()))
                .for_each(|slot| self.retire(slot.lock().unwrap().take())),
            _ => {
                let child = || {
                    let blocks =
                        (0..200).map(|_| random.size(20)).map(|size| Stamped::Block(vec![size as u8; size]));
                    drop(blocks.collect::<Vec<_>>());
                    drop(new_arena(random).alloc_zeroed(MIB).unwrap());
                    trim();
                };
                assert_eq!(in_fork(child), 0);
            }
        }
    }

    /// Runs, frees everything, and returns the resident bytes, mappings, descriptors and registrations.
    fn phase(&self, random: &mut Random, length: Duration) -> [usize; 4] {
        let start = Instant::now();
        while start.elapsed() < length {
            std::thread::scope(|scope| {
                let mut spawn = |_| {
                    let mut random = Random(random.below(usize::MAX) as u64);
                    scope.spawn(move || (0..random.size(13)).for_each(|_| self.step(&mut random)))
                };
                // Joining by hand waits for the threads' exit hooks too.
                [(); 6].map(&mut spawn).into_iter().for_each(|thread| thread.join().unwrap());
            });
        }
        self.slots.iter().for_each(|slot| self.retire(slot.lock().unwrap().take()));
        *self.arena.lock().unwrap() = Arena::builder().build().unwrap();
        self.cache.flush();
        trim();
        [
            resident(),
            mappings(),
            std::fs::read_dir("/proc/self/fd").unwrap().count(),
            self.nic.device().live().len(),
        ]
    }
}

#[test]
fn everything_at_once_levels_off() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (seconds, mut random) = (setting("SOAK_SECONDS", 15), Random(setting("SOAK_SEED", 1)));
    let errors = alone().set("INITIAL", "16M").run(|| {
        let nic = attach(TestDevice::new().with_unique_keys()).unwrap();
        let (slots, cache) =
            ((0..4000).map(|_| Mutex::new(None)).collect(), RegistrationCache::new(&nic).unwrap());
        let world = World { slots, arena: Mutex::new(new_arena(&mut random)), nic, cache };
        let phases = [(); 5].map(|()| world.phase(&mut random, Duration::from_secs(seconds) / 5));
        println!(
            "[resident, mappings, descriptors, registrations] after each fifth: {phases:?}\n{}",
            stats()
        );
        // A long-lived allocation of the test's own may keep a region or two.
        let slack = [48 * MIB, 40, 0, 3];
        assert!((0..4).all(|figure| phases[4][figure] <= phases[0][figure] + slack[figure]));
    });
    assert_eq!(errors.unwrap_or_default(), "");
}
