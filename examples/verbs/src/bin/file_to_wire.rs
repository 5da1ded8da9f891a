//! Reads a file with io_uring's `READ_FIXED`, and sends that same buffer over RDMA.
//!
//! ```sh
//! cargo run -p verbs-examples --bin file_to_wire [FILE]
//! ```
//!
//! The heap is attached to the ring and to the NIC, so one buffer has a key for each. A second process
//! receives the file, which is this program unless you name another, and compares it with its own reading.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::ExitCode;

use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::io_uring::Ring;
use rdma_heap::{Arena, Attachment, Buffer, RdmaHeap};
use verbs_examples::{Link, Peer, Port, Result};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const CHUNK: usize = 256 << 10;
/// Enough for `O_DIRECT` on any disk.
const ALIGN: usize = 4096;

fn main() -> ExitCode {
    verbs_examples::run(|| {
        let path = std::env::args_os().nth(1).map_or_else(std::env::current_exe, |path| Ok(path.into()))?;
        let file = open_regular(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let port = Port::open_best()?;
        let nic = rdma_heap::attach(port.verbs()?)?;
        let mut buffer = Arena::builder().build()?.alloc_aligned(CHUNK, ALIGN)?;

        let mut peer = Peer::start()?;
        let link = port.connect(&mut peer)?;
        let [their_len] = peer.exchange([file.metadata()?.len()])?;
        match peer.rank() {
            0 => send(&bypass_cache(&path).unwrap_or(file), their_len, &mut buffer, &nic, &link)?,
            _ => receive(&file, file.metadata()?.len(), &mut buffer, &nic, &link)?,
        }
        peer.finish()
    })
}

/// Both processes read it, which a pipe would not allow.
fn open_regular(path: &Path) -> io::Result<File> {
    if path.metadata()?.is_file() { File::open(path) } else { Err(io::Error::other("not a regular file")) }
}

/// With `O_DIRECT` the disk itself fills the buffer.
fn bypass_cache(path: &Path) -> Option<File> {
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
    direct.inspect_err(|error| println!("no O_DIRECT ({error}), so the kernel copies from its cache")).ok()
}

fn send(file: &File, len: u64, buffer: &mut Buffer, nic: &Attachment, link: &Link) -> Result {
    let mut ring = IoUring::new(1)?;
    let disk = rdma_heap::attach(Ring::new(&ring)?)?;
    let mut offset = 0;
    while offset < len {
        buffer.clear();
        let sink = disk.locate_mut(&mut buffer.spare_capacity_mut()[..CHUNK])?;
        let read = ReadFixed::new(Fd(file.as_raw_fd()), sink.as_mut_ptr(), CHUNK as u32, sink.key());
        // SAFETY: the buffer is left alone until the read is over.
        unsafe { ring.submission().push(&read.offset(offset).build()) }?;
        ring.submit_and_wait(1)?;
        match ring.completion().next().ok_or("the read did not complete")?.result() {
            0 => return Err("the file shrank".into()),
            errno @ ..0 => return Err(io::Error::from_raw_os_error(-errno).into()),
            // SAFETY: the kernel has written that many bytes.
            count => unsafe { buffer.set_len(count as usize) },
        }

        // SAFETY: the buffer is left alone until the send is over.
        unsafe { link.send(nic.locate(buffer)?, 0) }?;
        link.wait()?;
        offset += buffer.len() as u64;
    }
    println!("sent {offset} bytes from the buffer at {:p}", buffer.as_ptr());
    for device in rdma_heap::stats().devices {
        println!("registrations made with {}: {}", device.name, device.registrations_made);
    }
    Ok(())
}

fn receive(mut file: &File, len: u64, buffer: &mut Buffer, nic: &Attachment, link: &Link) -> Result {
    let (mut expected, mut offset) = (vec![0; CHUNK], 0);
    while offset < len {
        buffer.clear();
        // SAFETY: the buffer is left alone until the message is in, and it then holds that many bytes.
        unsafe {
            link.receive(nic.locate_mut(buffer.spare_capacity_mut())?, 0)?;
            buffer.set_len(link.wait()?.len());
        }
        let expected = &mut expected[..buffer.len()];
        file.read_exact(expected)?;
        if buffer[..] != *expected {
            return Err(format!("the bytes from {offset} on are not the file's").into());
        }
        offset += buffer.len() as u64;
    }
    println!("received {offset} bytes, and they are the file's");
    Ok(())
}
