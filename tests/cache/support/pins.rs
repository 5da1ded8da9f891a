//! Real pins: a ring's fixed buffers, which keep showing the old pages after a remap, as a NIC would.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode::WriteFixed, types::Fd};
use rdma_heap::io_uring::Ring;
use rdma_heap::{Attachment, Source};

pub struct Pins {
    pub nic: Attachment<Ring>,
    ring: IoUring,
    pipe: (PipeReader, PipeWriter),
}

impl Pins {
    pub fn new() -> Self {
        let ring = IoUring::new(2).unwrap();
        Self { nic: rdma_heap::attach(Ring::new(&ring).unwrap()).unwrap(), ring, pipe: io::pipe().unwrap() }
    }

    /// The eight bytes at `offset`, as the device sees them.
    pub fn peek(&mut self, source: Source<'_, u16>, offset: usize) -> u64 {
        let write = WriteFixed::new(
            Fd(self.pipe.1.as_raw_fd()),
            source.as_ptr().wrapping_add(offset),
            8,
            source.key(),
        );
        // SAFETY: the write is over when we return, and the kernel checks the range against the buffer.
        unsafe { self.ring.submission().push(&write.build()) }.unwrap();
        self.ring.submit_and_wait(1).unwrap();
        assert_eq!(self.ring.completion().next().unwrap().result(), 8, "the key does not cover the bytes");
        let mut bytes = [0; 8];
        self.pipe.0.read_exact(&mut bytes).unwrap();
        u64::from_ne_bytes(bytes)
    }

    /// The ring's pinned bytes, from the kernel's list of its buffers.
    pub fn pinned(&self) -> usize {
        loop {
            let info =
                std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.ring.as_raw_fd())).unwrap();
            // The list is left out while another thread changes it.
            if let Some((_, list)) = info.split_once("UserBufs:").filter(|_| info.contains(": 0x")) {
                return list.lines().filter_map(|line| line.split_once('/')?.1.parse::<usize>().ok()).sum();
            }
        }
    }
}
