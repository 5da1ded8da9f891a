//! The devices whose key is one word: a ring, a GPU, and a caller's callbacks.
//!
//! They are one type, so that the library has one more copy of the generic code, and not three.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;

use rdma_heap::cuda::{Gpu, Pinned};
use rdma_heap::io_uring::{Ring, Slot};
use rdma_heap::{Access, Descriptor, Device, Limits, RemoteKey};

use crate::boundary::{output, required, status};
use crate::nic::{self, AnyNic, rdma_heap_nic};

/// Registers all of `len` bytes for `access`, or none, and returns 0 or an errno. `ENOMEM` has the heap
/// release idle registrations and try again.
///
/// `*key` is yours to choose: a handle, or a pointer to keys of any length. It is given to whoever asks
/// for this memory's key, and at last to the `rdma_heap_deregister_fn`.
///
/// Both callbacks may run on any thread, and on several at once. They may allocate, but not from an arena.
pub type rdma_heap_register_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        addr: *mut c_void,
        len: usize,
        access: c_uint,
        key: *mut usize,
    ) -> c_int,
>;

/// Undoes a registration, and returns 0 or an errno. After a failure the heap never reuses those pages.
pub type rdma_heap_deregister_fn = Option<unsafe extern "C" fn(context: *mut c_void, key: usize) -> c_int>;

/// Gives the number that peers know a live key by.
pub type rdma_heap_rkey_fn = Option<unsafe extern "C" fn(context: *mut c_void, key: usize) -> u64>;

/// The key of some memory on a ring, a GPU or a device of callbacks.
#[derive(Default)]
#[repr(C)]
pub struct rdma_heap_device_keys {
    /// A request's `buf_index`, or what the callback chose. It is 0 on a GPU, and for no bytes.
    pub key: usize,
    /// For `rdma_heap_device_release`.
    pub hold: *mut c_void,
}

pub(crate) struct Callbacks {
    pub(crate) name: String,
    pub(crate) limits: Limits,
    /// The caller's pointer, with its provenance exposed.
    pub(crate) context: usize,
    pub(crate) register: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, c_uint, *mut usize) -> c_int,
    pub(crate) deregister: unsafe extern "C" fn(*mut c_void, usize) -> c_int,
    pub(crate) reusable_rkey: rdma_heap_rkey_fn,
}

impl Callbacks {
    fn call(&self, callback: impl FnOnce(*mut c_void) -> c_int) -> io::Result<()> {
        match callback(std::ptr::with_exposed_provenance_mut(self.context)) {
            0 => Ok(()),
            // Many libraries return an errno negated.
            errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
        }
    }
}

pub(crate) enum Other {
    Ring(Ring),
    Gpu(Gpu),
    Callbacks(Callbacks),
}

pub(crate) enum Undo {
    Slot(Slot),
    Pinned(Pinned),
    Key(usize),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Word(usize);

impl RemoteKey for Word {
    type Rkey = u64;

    fn describe(&self, address: u64, length: u64) -> Descriptor<u64> {
        Descriptor { address, length, rkey: self.0 as u64 }
    }
}

impl Device for Other {
    type Key = Word;
    type Registration = Undo;

    fn name(&self) -> &str {
        match self {
            Self::Ring(ring) => ring.name(),
            Self::Gpu(gpu) => gpu.name(),
            Self::Callbacks(device) => &device.name,
        }
    }

    fn limits(&self) -> Limits {
        match self {
            Self::Ring(ring) => ring.limits(),
            Self::Gpu(gpu) => gpu.limits(),
            Self::Callbacks(device) => device.limits,
        }
    }

    fn identity(&self) -> Option<u128> {
        if let Self::Gpu(gpu) = self { gpu.identity() } else { None }
    }

    fn numa_node(&self) -> Option<u32> {
        if let Self::Gpu(gpu) = self { gpu.numa_node() } else { None }
    }

    fn reusable_rkey(&self, &Word(key): &Word) -> Option<u64> {
        let Self::Callbacks(device) = self else { return None };
        let context = std::ptr::with_exposed_provenance_mut(device.context);
        // SAFETY: the callback and its context are usable, and the heap asks only about a key that is live.
        device.reusable_rkey.map(|rkey_of| unsafe { rkey_of(context, key) })
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Word, Undo)> {
        match self {
            Self::Ring(ring) => {
                // SAFETY: the caller's promises are this call's.
                let (index, slot) = unsafe { ring.register(memory, access) }?;
                Ok((Word(index.into()), Undo::Slot(slot)))
            }
            // SAFETY: the caller's promises are this call's.
            Self::Gpu(gpu) => Ok((Word(0), Undo::Pinned(unsafe { gpu.register(memory, access) }?.1))),
            Self::Callbacks(device) => {
                let (start, flags, mut key) = (memory.as_ptr().cast(), nic::flags(access), 0);
                // SAFETY: whoever attached it keeps the callback and its context usable, on any thread.
                device.call(|context| unsafe {
                    (device.register)(context, start, memory.len(), flags, &mut key)
                })?;
                Ok((Word(key), Undo::Key(key)))
            }
        }
    }

    unsafe fn deregister(&self, undo: Undo) -> io::Result<()> {
        // SAFETY: each came from the `register` of this device, whose callback and context are still usable.
        unsafe {
            match (self, undo) {
                (Self::Ring(ring), Undo::Slot(slot)) => ring.deregister(slot),
                (Self::Gpu(gpu), Undo::Pinned(pinned)) => gpu.deregister(pinned),
                (Self::Callbacks(device), Undo::Key(key)) => device.call(|it| (device.deregister)(it, key)),
                _ => unreachable!("a registration is ended by the device that made it"),
            }
        }
    }
}

/// Like `rdma_heap_register`, for a ring, a GPU or a device of callbacks. `access` is made of
/// `RDMA_HEAP_LOCAL_WRITE` and the `RDMA_HEAP_REMOTE_` flags.
///
/// On a GPU, memory that is not an arena's is pinned exactly, until `rdma_heap_device_release`.
///
/// # Safety
/// The memory is not freed or unmapped before `rdma_heap_device_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_device_register(
    nic: *mut rdma_heap_nic,
    addr: *const c_void,
    len: usize,
    access: c_uint,
    keys: *mut rdma_heap_device_keys,
) -> c_int {
    status(|| {
        // SAFETY: `keys` is null, which is refused, or has room for the struct.
        let keys = unsafe { output(keys, "keys") }?;
        // SAFETY: `nic` is null, which is refused, or is attached, and it cannot be detached while it has a hold.
        let any = unsafe { required(nic, "nic") }?;
        let AnyNic::Other(nic) = &any.0 else { return Err(any.other_kind()) };
        any.check_has_peers(access)?;
        // SAFETY: the caller keeps the memory until `rdma_heap_device_release`, and has chosen these rights.
        let (Word(key), hold) = unsafe { nic.register(addr, len, access) }?;
        *keys = rdma_heap_device_keys { key, hold };
        Ok(())
    })
}

/// Like `rdma_heap_release`, for the keys of `rdma_heap_device_register`.
///
/// # Safety
/// No transfer is using the keys, and no copy of them is released too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_device_release(keys: *mut rdma_heap_device_keys) {
    // SAFETY: `keys` is null, or points to a struct that registering has filled or cleared.
    let Some(keys) = (unsafe { keys.as_mut() }) else { return };
    let hold = std::mem::take(keys).hold;
    // SAFETY: the hold is null or came from `register`. It has just been cleared, and no copy is released too.
    unsafe { nic::Nic::<Other>::release(hold) }
}

/// On a ring with `IORING_SETUP_SINGLE_ISSUER`, unpins the memory that other threads have released. Call
/// it on the ring's thread when that is idle. On any other device it does nothing.
///
/// # Safety
/// `nic` is attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_flush(nic: *mut rdma_heap_nic) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or is attached, so it lasts for this call.
        if let AnyNic::Other(nic) = &unsafe { required(nic, "nic") }?.0
            && let Other::Ring(ring) = nic.attachment.device()
        {
            ring.flush()?;
        }
        Ok(())
    })
}
