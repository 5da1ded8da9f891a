//! Trying a device's memory windows before any peer is trusted to them.
//!
//! It runs in a context of its own, since each refused access raises an event that the program's handler would
//! otherwise get. An access counts as refused only if it fails, moves no byte, and follows one that worked.

use std::ffi::c_uint;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::context::Context;
use super::domain::Domain;
use super::request::{IBV_SEND_SIGNALED, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, Rdma, SendWr, Sge, Target};
use super::windows::{OpenWindow, Windows};
use super::{ffi, refused, without_windows};
use crate::device::{Access, Keys};
use crate::error::Error;

/// Whether a device must enforce a window's bounds to pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bounds {
    Required,
    Waived,
}

/// The window's place in the test's memory. Its ends are not aligned, to catch a device that rounds them.
const START: usize = 101;
const END: usize = 203;
/// The local side of every transfer.
const LOCAL: usize = 300;
const LEN: usize = 512;

/// Fails unless the device enforces the rights and the end of a window, and its bounds if those are required.
/// `options` are the access flags that each of its registrations gets.
pub(super) fn run(context: &Context, options: c_uint, bounds: Bounds) -> Result<(), Error> {
    let name = &context.name;
    if context.is_iwarp() {
        return Err(without_windows(
            name,
            "is iWARP, where we cannot make the queue pair that binds memory windows",
        ));
    }
    let context = context.reopen().map_err(|error| refused(name, "be opened for a self-test", &error))?;
    let domain = Arc::new(Domain::allocate(context)?);
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let windows = Windows::new(domain.clone(), rights)?;
    let cannot =
        |error| without_windows(name, format_args!("could not run the self-test of memory windows: {error}"));

    // A mapping, since after `ibv_fork_init` a registration hides whole pages from children, and fails on hugetlb.
    let mut mapping = memmap2::MmapMut::map_anon(LEN).map_err(cannot)?;
    let memory = NonNull::from(&mut mapping[..]);
    let flags = Access::LOCAL_WRITE.ibv_bits() | ffi::IBV_ACCESS_MW_BIND | options;
    // SAFETY: the mapping outlasts the region, and the rights are local.
    let (keys, region) =
        unsafe { domain.register(memory, flags) }.map_err(|error| error.downcast().unwrap_or_else(cannot))?;
    windows.add_region(keys, &region);
    let fault = Test { windows: &windows, keys, memory: memory.cast() }.find_fault(bounds);
    drop(windows);
    if let Err(error) = domain.deregister(region) {
        std::mem::forget(mapping);
        return Err(cannot(error));
    }
    match fault.map_err(cannot)? {
        Some(fault) => {
            Err(without_windows(name, format_args!("failed the self-test of memory windows: {fault}")))
        }
        None => Ok(()),
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

struct Test<'a> {
    windows: &'a Windows,
    keys: Keys,
    memory: NonNull<u8>,
}

impl Test<'_> {
    /// What is wrong with the device's windows, if anything. An error means that the test could not be run.
    fn find_fault(&self, bounds: Bounds) -> io::Result<Option<&'static str>> {
        use Direction::{Read, Write};
        for (direction, other) in [(Read, Write), (Write, Read)] {
            let (rkey, window) = self.open(direction)?;
            let fault = self.find_fault_while_open(rkey, direction, other, bounds);
            self.windows.close(window)?;
            if let Some(fault) = fault? {
                return Ok(Some(fault));
            }
            // Closing was the request that worked.
            if self.has_any_effect(rkey, direction, START)? {
                return Ok(Some("a key still works after its window is closed"));
            }
        }
        Ok(None)
    }

    fn find_fault_while_open(
        &self,
        rkey: u32,
        allowed: Direction,
        forbidden: Direction,
        bounds: Bounds,
    ) -> io::Result<Option<&'static str>> {
        const OUTSIDE: &str =
            "it does not enforce their bounds, so a peer could reach the heap around a grant";
        let probes = [
            (forbidden, START, "it does not enforce their rights"),
            (allowed, START - 1, OUTSIDE),
            (allowed, END, OUTSIDE),
        ];
        for (direction, offset, fault) in
            probes.into_iter().take(if bounds == Bounds::Waived { 1 } else { 3 })
        {
            for inside in [START, END - 1] {
                if self.transfer(rkey, allowed, inside)? != (true, true) {
                    return Ok(Some("a transfer inside a window did not arrive"));
                }
            }
            if self.has_any_effect(rkey, direction, offset)? {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    fn open(&self, direction: Direction) -> io::Result<(u32, OpenWindow)> {
        let access = match direction {
            Direction::Read => Access::REMOTE_READ,
            Direction::Write => Access::REMOTE_WRITE,
        };
        let bytes = NonNull::slice_from_raw_parts(self.byte(START), END - START);
        // SAFETY: the region covers the bytes and outlasts the test, and no peer is in its domain.
        unsafe { self.windows.open(self.keys, bytes, access) }
    }

    fn has_any_effect(&self, rkey: u32, direction: Direction, offset: usize) -> io::Result<bool> {
        Ok(self.transfer(rkey, direction, offset)? != (false, false))
    }

    /// Moves one byte. Returns whether the request succeeded, and whether the byte arrived.
    fn transfer(&self, rkey: u32, direction: Direction, offset: usize) -> io::Result<(bool, bool)> {
        let (local, remote) = (self.byte(LOCAL), self.byte(offset));
        let (opcode, from, to) = match direction {
            Direction::Read => (IBV_WR_RDMA_READ, remote, local),
            Direction::Write => (IBV_WR_RDMA_WRITE, local, remote),
        };
        let entry = Sge { addr: local.addr().get() as u64, length: 1, lkey: self.keys.lkey };
        let mut request = SendWr {
            wr_id: 0,
            next: 0,
            sg_list: &entry,
            num_sge: 1,
            opcode,
            send_flags: IBV_SEND_SIGNALED,
            imm_data: 0,
            wr: Target { rdma: Rdma { remote_addr: remote.addr().get() as u64, rkey } },
            qp_type: [0; _],
        };
        // SAFETY: both bytes are in the test's memory, which is all that this domain's keys reach. The device
        // touches it only during `transfer`.
        unsafe {
            from.write_volatile(1);
            to.write_volatile(0);
            let has_succeeded = self.windows.transfer(&mut request)?;
            Ok((has_succeeded, to.read_volatile() != 0))
        }
    }

    fn byte(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < LEN);
        // SAFETY: the memory has `LEN` bytes.
        unsafe { self.memory.add(offset) }
    }
}
