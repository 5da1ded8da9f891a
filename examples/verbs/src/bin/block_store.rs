//! A cache of equal blocks, as for an LLM's keys and values, in one stable arena.
//!
//! ```sh
//! cargo run -p verbs-examples --bin block_store [FOLDER]
//! ```
//!
//! The first process keeps more blocks than its tier holds. It evicts the oldest to a file in `FOLDER`, by `O_DIRECT`
//! through io_uring, and brings them back when they are asked for. The second reads them by RDMA. It has a lease on
//! each block meanwhile, so even one that is evicted stays as it is. No block is registered or copied on the way.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, io};

use io_uring::opcode::{ReadFixed, WriteFixed};
use io_uring::{IoUring, types::Fd};
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::io_uring::Ring;
use rdma_heap::{Access, Arena, Attachment, Descriptor, ErrorKind, ExposedArena, ExposedBuffer, Lease};
use verbs_examples::{Link, Peer, Port, Result, is_pattern, or_exit, pattern};

/// 516 KiB: no power of two, but a multiple of 4 KiB, as `O_DIRECT` needs.
const BLOCK: usize = 528_384;
/// Room for 3 blocks. It is this small so that an ordinary user may pin it on both devices.
const TIER: usize = 2 << 20;
const KEYS: u64 = 6;

/// The reader's requests. Each comes with a key.
const GET: u64 = 1;
const RELEASE: u64 = 2;
const DONE: u64 = 3;

fn main() -> ExitCode {
    verbs_examples::run(|| {
        let folder = env::args_os().nth(1).map_or_else(env::temp_dir, PathBuf::from);
        let port = Port::open_best()?;
        let nic = rdma_heap::attach(port.verbs()?)?;
        let mut peer = Peer::start()?;
        let link = port.connect(&mut peer)?;
        match peer.rank() {
            0 => serve(&mut peer, &nic, &folder)?,
            _ => read_all(&mut peer, &nic, &link)?,
        }
        peer.finish()
    })
}

/// A file with a place for each key's block.
struct Disk {
    file: File,
    ring: IoUring,
    attachment: Attachment<Ring>,
}

impl Disk {
    fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(format!("block_store.{}", std::process::id()));
        let file =
            File::options().read(true).write(true).create_new(true).custom_flags(libc::O_DIRECT).open(&path);
        // The file needs no name, and one that was refused O_DIRECT has been made all the same.
        if file.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::InvalidInput) {
            fs::remove_file(&path)?;
        }
        let file = file.map_err(|error| {
            format!("{}: {error}. Name a folder on a disk with O_DIRECT.", path.display())
        })?;
        let ring = IoUring::new(1)?;
        Ok(Self { attachment: rdma_heap::attach(Ring::new(&ring)?)?, file, ring })
    }

    fn write(&mut self, key: u64, block: &ExposedBuffer) -> Result {
        let source = block.source(&self.attachment, ..)?;
        let write = WriteFixed::new(Fd(self.file.as_raw_fd()), source.as_ptr(), BLOCK as u32, source.key());
        // SAFETY: the block is borrowed until the write is over, or else the process ends.
        unsafe { self.ring.submission().push(&write.offset(key * BLOCK as u64).build()) }?;
        self.wait()
    }

    fn read(&mut self, key: u64, block: &mut ExposedBuffer) -> Result {
        let sink = block.sink(&self.attachment, ..)?;
        let read = ReadFixed::new(Fd(self.file.as_raw_fd()), sink.as_mut_ptr(), BLOCK as u32, sink.key());
        // SAFETY: the block is borrowed until the read is over, or else the process ends.
        unsafe { self.ring.submission().push(&read.offset(key * BLOCK as u64).build()) }?;
        self.wait()
    }

    fn wait(&mut self) -> Result {
        or_exit(|| Ok(self.ring.submit_and_wait(1)?));
        match self.ring.completion().next().ok_or("the disk did not answer")?.result() {
            errno @ ..0 => Err(io::Error::from_raw_os_error(-errno).into()),
            count if count as usize != BLOCK => {
                Err(format!("the disk moved {count} bytes of {BLOCK}").into())
            }
            _ => Ok(()),
        }
    }
}

struct Store {
    tier: ExposedArena,
    /// Oldest first. The store's own hold on a block is a lease like any reader's.
    resident: VecDeque<(u64, Lease)>,
    disk: Disk,
    on_disk: HashSet<u64>,
    evicted_while_read: usize,
    loaded: usize,
}

impl Store {
    fn put(&mut self, key: u64, value: &[u8]) -> Result {
        let mut block = self.free_block()?;
        block.copy_in(0, value)?;
        self.resident.push_back((key, block.share()));
        Ok(())
    }

    fn get(&mut self, key: u64) -> Result<Lease> {
        if let Some((_, lease)) = self.resident.iter().find(|entry| entry.0 == key) {
            return Ok(lease.clone());
        }
        let mut block = self.free_block()?;
        self.disk.read(key, &mut block)?;
        self.loaded += 1;
        let lease = block.share();
        self.resident.push_back((key, lease.clone()));
        Ok(lease)
    }

    /// Evicts until a block is free. Evicting one that a reader holds frees nothing yet.
    fn free_block(&mut self) -> Result<ExposedBuffer> {
        loop {
            match self.tier.alloc(BLOCK) {
                Err(error) if error.kind() == ErrorKind::ArenaFull => {}
                block => return Ok(block?),
            }
            let (key, lease) = self.resident.pop_front().ok_or("readers hold every block")?;
            if self.on_disk.insert(key) {
                self.disk.write(key, &lease)?;
            }
            self.evicted_while_read += usize::from(lease.holders() > 1);
        }
    }
}

fn serve(peer: &mut Peer, nic: &Attachment, folder: &Path) -> Result {
    let builder = Arena::builder().name("tier").reserve(TIER).limit(TIER).block_size(BLOCK);
    let tier = builder.expose(nic, Access::REMOTE_READ).build()?;
    // A device that comes later reaches the tier too.
    let disk = Disk::open(folder)?;
    let mut store = Store {
        tier,
        resident: VecDeque::new(),
        disk,
        on_disk: HashSet::new(),
        evicted_while_read: 0,
        loaded: 0,
    };
    for key in 0..KEYS {
        store.put(key, &pattern(key, BLOCK))?;
    }

    let mut lent = HashMap::new();
    loop {
        match peer.exchange([0; 2])? {
            [GET, key] if key < KEYS => {
                let lease = store.get(key)?;
                let Descriptor { address, rkey, .. } = lease.descriptor(nic)?;
                lent.insert(key, lease);
                peer.exchange([address, rkey.into()])?;
            }
            [RELEASE, key] => drop(lent.remove(&key)),
            [DONE, _] => break,
            request => return Err(format!("{request:?} is no request").into()),
        }
    }

    let (spilled, loaded, evicted_while_read) = (store.on_disk.len(), store.loaded, store.evicted_while_read);
    println!("{spilled} blocks spilled, {loaded} loaded again, {evicted_while_read} evicted under a lease");
    assert!(loaded > 0 && evicted_while_read > 0);
    for device in rdma_heap::stats().devices {
        println!("registrations made with {}: {}", device.name, device.registrations_made);
        assert_eq!(device.registrations_made, 1);
    }
    Ok(())
}

fn read_all(peer: &mut Peer, nic: &Attachment, link: &Link) -> Result {
    let mut buffer = Arena::builder().build()?.alloc_zeroed(BLOCK)?;
    let mut verify = |key: u64, remote: Descriptor| -> Result {
        // SAFETY: the buffer is left alone until the read is over, or else the process ends.
        unsafe { link.rdma_read(nic.locate_mut(&mut buffer)?, remote, 0) }?;
        link.wait()?;
        if is_pattern(key, &buffer) { Ok(()) } else { Err(format!("block {key} has the wrong bytes").into()) }
    };
    let get = |peer: &mut Peer, key: u64| -> Result<Descriptor> {
        peer.exchange([GET, key])?;
        let [address, rkey] = peer.exchange([0; 2])?;
        Ok(Descriptor { address, length: BLOCK as u64, rkey: rkey as u32 })
    };

    // The first block is read last, long after the others have pushed it out of the store.
    let first = get(peer, 0)?;
    for key in 1..KEYS {
        verify(key, get(peer, key)?)?;
        peer.exchange([RELEASE, key])?;
    }
    verify(0, first)?;
    peer.exchange([DONE, 0])?;
    println!("read {KEYS} blocks by RDMA, and each has its own bytes");
    Ok(())
}
