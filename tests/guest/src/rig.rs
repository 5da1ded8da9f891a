//! Checks that many tests make of a heap that is attached.

use rdma_heap::{Attachment, Error, Verbs};

use crate::{Failed, Loopback, Port, is_pattern, pattern};

/// The heap, attached to one of the guest's devices, and a connection from that device to itself.
pub struct Rig {
    /// The connection.
    pub wire: Loopback,
    /// The attachment.
    pub nic: Attachment,
    /// The device.
    pub port: Port,
}

impl Rig {
    /// Attaches `rxe0` or `rxe1`.
    #[track_caller]
    pub fn new(name: &str) -> Self {
        Self::with(name, Ok)
    }

    /// Attaches it with options, such as `Verbs::with_relaxed_ordering`.
    #[track_caller]
    pub fn with(name: &str, options: fn(Verbs) -> Result<Verbs, Error>) -> Self {
        let port = crate::port(name);
        let nic = rdma_heap::attach(options(port.verbs().unwrap()).unwrap()).unwrap();
        Self { wire: port.loopback().unwrap(), nic, port }
    }

    /// Sends a new `Vec` of `len` bytes into another, and checks what arrives.
    #[track_caller]
    pub fn carry(&self, seed: u64, len: usize) {
        self.carry_into(seed, &mut vec![0; len]);
    }

    /// Sends a new `Vec` into `memory`, and checks what arrives.
    #[track_caller]
    pub fn carry_into(&self, seed: u64, memory: &mut [u8]) {
        let message = pattern(seed, memory.len());
        let (source, sink) = (self.nic.locate(&message).unwrap(), self.nic.locate_mut(memory).unwrap());
        // SAFETY: both are bytes.
        assert_eq!(unsafe { self.wire.send(source, sink) }.unwrap(), message.len());
        assert!(is_pattern(seed, memory), "message {seed} arrived damaged");
    }
}

/// Checks that a transfer was posted, and that the peer's NIC refused it access.
#[track_caller]
pub fn assert_denied(transfer: crate::Result) {
    let status = ibverbs::ibv_wc_status::IBV_WC_REM_ACCESS_ERR;
    assert_eq!(transfer.unwrap_err().downcast_ref(), Some(&Failed { status }));
}
