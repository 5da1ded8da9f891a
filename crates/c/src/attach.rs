//! Attaching a device of any kind: one call with options, and its two short forms.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;

use rdma_heap::cuda::Gpu;
use rdma_heap::internal::system;
use rdma_heap::io_uring::Ring;
use rdma_heap::libfabric::Domain;
use rdma_heap::{Device, Limits, Verbs};

use crate::boundary::{Failure, output, read_sized, required, status};
use crate::device::{Callbacks, Other, rdma_heap_deregister_fn, rdma_heap_register_fn, rdma_heap_rkey_fn};
use crate::fabric::{fi_info, fid_domain, fid_ep};
use crate::nic::{AnyNic, Nic, checked_rights, rdma_heap_nic};
use crate::verbs::ibv_pd;

/// For the `kind` of a device: a NIC. Keys come from `rdma_heap_register`.
pub const RDMA_HEAP_VERBS: c_uint = 0;
/// A libfabric domain. Keys come from `rdma_heap_fabric_register`.
pub const RDMA_HEAP_FABRIC: c_uint = 1;
/// An io_uring's fixed buffers. For this and the next two, keys come from `rdma_heap_device_register`.
pub const RDMA_HEAP_IO_URING: c_uint = 2;
/// A CUDA GPU, which pins arenas, and not the heap.
pub const RDMA_HEAP_CUDA: c_uint = 3;
/// A device of your own, such as UCX.
pub const RDMA_HEAP_CALLBACKS: c_uint = 4;

/// For the `flags` of any device: registers nothing until it is asked, and then the 2 MiB around a block
/// or as much again as is pinned. An arena that is exposed on it is registered as it grows.
pub const RDMA_HEAP_ATTACH_LAZILY: c_uint = 2;
/// libfabric: accepts the remote rights that some providers add unasked. A peer that has a key can then
/// reach a whole region of the heap, or the pages of a cached foreign buffer.
pub const RDMA_HEAP_ATTACH_IMPLIED_RIGHTS: c_uint = 1;
/// Verbs: the NIC may reorder its writes, so a message's last byte may arrive before the rest.
/// Completions keep their meaning. The newest mlx5 devices register nothing without this.
pub const RDMA_HEAP_ATTACH_RELAXED_ORDERING: c_uint = 4;
/// Verbs: pins nothing, and the NIC faults pages in. Callbacks: says that the device does so.
pub const RDMA_HEAP_ATTACH_ON_DEMAND: c_uint = 8;
/// Verbs: grants of heap memory use memory windows, and register nothing. Attaching fails with
/// `EOPNOTSUPP` if the NIC has none, or fails their self-test as Soft-RoCE does. Leave the flag out then.
pub const RDMA_HEAP_ATTACH_WINDOWS: c_uint = 16;
/// Verbs: the same, but accepts a NIC on which a peer's key may reach the heap around its grant. It is
/// for tests on Soft-RoCE.
pub const RDMA_HEAP_ATTACH_UNBOUNDED_WINDOWS: c_uint = 32;
/// CUDA: pins any block of the heap, with its neighbours. All code in the process must then wait for an
/// asynchronous copy before it touches or frees the host's side, which some of NVIDIA's libraries do not.
pub const RDMA_HEAP_ATTACH_WHOLE_HEAP: c_uint = 64;
/// Callbacks: peers may keep their access after a deregistration, as under a cache of the device's own.
/// Grants and `rdma_heap_arena_revoke` then fail.
pub const RDMA_HEAP_ATTACH_KEYS_LINGER: c_uint = 128;
/// Callbacks: the heap's own threads never deregister idle memory. That waits for `rdma_heap_trim`.
pub const RDMA_HEAP_ATTACH_NO_BACKGROUND: c_uint = 256;

/// For `rdma_heap_fabric_attach`: as `RDMA_HEAP_ATTACH_IMPLIED_RIGHTS`.
pub const RDMA_HEAP_FABRIC_IMPLIED_RIGHTS: c_uint = 1;
/// For `rdma_heap_fabric_attach`: as `RDMA_HEAP_ATTACH_LAZILY`.
pub const RDMA_HEAP_FABRIC_LAZILY: c_uint = 2;

const _: () = assert!(
    RDMA_HEAP_FABRIC_IMPLIED_RIGHTS == RDMA_HEAP_ATTACH_IMPLIED_RIGHTS
        && RDMA_HEAP_FABRIC_LAZILY == RDMA_HEAP_ATTACH_LAZILY
);

/// Describes a device. Zero is the default for every field, and those of other kinds must be zero.
/// Later versions may add fields at the end.
#[derive(Default)]
#[repr(C)]
pub struct rdma_heap_attach_options {
    /// `RDMA_HEAP_VERBS`, `_FABRIC`, `_IO_URING`, `_CUDA` or `_CALLBACKS`.
    pub kind: c_uint,
    /// `RDMA_HEAP_ATTACH_` flags.
    pub flags: c_uint,
    /// Verbs: the NIC to open, if there is no `pd`. With neither, it is that of `rdma_heap_best_device`.
    /// Callbacks: names the device in errors. It is copied.
    pub name: *const c_char,
    /// Verbs: your own domain, from the shared libibverbs.
    pub pd: *mut ibv_pd,
    /// libfabric: a domain that is never bound with `FI_REG_MR`. On `lnx`, which registers with no lock,
    /// open and close no region of your own while it is attached.
    pub domain: *mut fid_domain,
    /// libfabric: what was given to `fi_domain`. It is read during the call only.
    pub info: *const fi_info,
    /// libfabric: the endpoint through which peers will come. A provider with `FI_MR_ENDPOINT`, such as
    /// `cxi`, gives remote rights only with this, and only under `FI_THREAD_SAFE`. Others ignore it.
    pub endpoint: *mut fid_ep,
    /// io_uring: the ring's descriptor, which is duplicated. The heap takes over its table of buffers.
    pub ring_fd: c_int,
    /// io_uring: the size of that table, up to 16384. The default is 4096.
    pub ring_slots: c_uint,
    /// CUDA: the GPU's ordinal. Memory is pinned for all of them, so attach just one.
    pub gpu: c_uint,
    /// `RDMA_HEAP_REMOTE_` flags that open **the whole heap** to any peer that has or guesses a key.
    /// An exposed arena or a grant opens only what you choose.
    pub expose_heap: c_uint,
    /// Callbacks: registers memory.
    pub register_memory: rdma_heap_register_fn,
    /// Callbacks: undoes that.
    pub deregister_memory: rdma_heap_deregister_fn,
    /// Callbacks: set it if the device may give an ended key's number to a later registration, as mlx5
    /// does. The heap then keeps a revoked key from opening anything else for a while.
    pub reusable_rkey: rdma_heap_rkey_fn,
    /// Callbacks: their first argument.
    pub context: *mut c_void,
    /// Callbacks: the most bytes in one registration.
    pub max_len: usize,
    /// Callbacks: the most registrations at one time.
    pub max_registrations: c_uint,
    /// Callbacks: the `RDMA_HEAP_REMOTE_` rights that the device gives peers whatever it is asked for.
    /// It then gets only memory that is meant to have them, so attach it lazily.
    pub added_rights: c_uint,
}

impl rdma_heap_attach_options {
    fn has(&self, flag: c_uint) -> bool {
        self.flags & flag != 0
    }

    /// Refuses a field or a flag that would be ignored, as most are when `kind` has been forgotten.
    fn check(&self) -> Result<(), Failure> {
        const WINDOWS: c_uint = RDMA_HEAP_ATTACH_WINDOWS | RDMA_HEAP_ATTACH_UNBOUNDED_WINDOWS;
        const DESCRIBING: c_uint = RDMA_HEAP_ATTACH_KEYS_LINGER | RDMA_HEAP_ATTACH_NO_BACKGROUND;
        let (kind, flags, fields): (_, _, &[&str]) = match self.kind {
            RDMA_HEAP_VERBS => (
                "VERBS",
                RDMA_HEAP_ATTACH_RELAXED_ORDERING | RDMA_HEAP_ATTACH_ON_DEMAND | WINDOWS,
                &["name", "pd", "expose_heap"],
            ),
            RDMA_HEAP_FABRIC => {
                ("FABRIC", RDMA_HEAP_ATTACH_IMPLIED_RIGHTS, &["domain", "info", "endpoint", "expose_heap"])
            }
            RDMA_HEAP_IO_URING => ("IO_URING", 0, &["ring_fd", "ring_slots"]),
            RDMA_HEAP_CUDA => ("CUDA", RDMA_HEAP_ATTACH_WHOLE_HEAP, &["gpu"]),
            RDMA_HEAP_CALLBACKS => (
                "CALLBACKS",
                RDMA_HEAP_ATTACH_ON_DEMAND | DESCRIBING,
                &[
                    "name",
                    "expose_heap",
                    "register_memory",
                    "deregister_memory",
                    "reusable_rkey",
                    "context",
                    "max_len",
                    "max_registrations",
                    "added_rights",
                ],
            ),
            kind => {
                return Err(Failure::invalid(format_args!("`kind` is {kind}, which is no kind of device.")));
            }
        };
        let set = [
            ("name", !self.name.is_null()),
            ("pd", !self.pd.is_null()),
            ("domain", !self.domain.is_null()),
            ("info", !self.info.is_null()),
            ("endpoint", !self.endpoint.is_null()),
            ("ring_fd", self.ring_fd != 0),
            ("ring_slots", self.ring_slots != 0),
            ("gpu", self.gpu != 0),
            ("expose_heap", self.expose_heap != 0),
            ("register_memory", self.register_memory.is_some()),
            ("deregister_memory", self.deregister_memory.is_some()),
            ("reusable_rkey", self.reusable_rkey.is_some()),
            ("context", !self.context.is_null()),
            ("max_len", self.max_len != 0),
            ("max_registrations", self.max_registrations != 0),
            ("added_rights", self.added_rights != 0),
        ];
        if let Some((field, _)) = set.iter().find(|(field, is_set)| *is_set && !fields.contains(field)) {
            return Err(Failure::invalid(format_args!("`{field}` is set, but `kind` is RDMA_HEAP_{kind}.")));
        }
        match self.flags & !(flags | RDMA_HEAP_ATTACH_LAZILY) {
            0 => Ok(()),
            stray => {
                Err(Failure::invalid(format_args!("RDMA_HEAP_{kind} does not take the flags {stray:#x}.")))
            }
        }
    }

    /// # Safety
    /// For this and the methods below: each field is zero, or as the header describes it until the detach.
    unsafe fn name(&self) -> Option<String> {
        // SAFETY: `name` is not null here, so it is a terminated string. It is copied at once.
        (!self.name.is_null()).then(|| unsafe { CStr::from_ptr(self.name) }.to_string_lossy().into_owned())
    }

    unsafe fn verbs(&self) -> Result<Verbs, Failure> {
        // SAFETY: the caller vouches for the fields.
        let mut device = match (unsafe { self.name() }, self.pd.is_null()) {
            (None, true) => Verbs::open_best()?,
            (Some(name), true) => Verbs::open(&name)?,
            // SAFETY: the domain lives until `rdma_heap_detach` has dropped the device.
            (None, false) => unsafe { Verbs::from_raw_pd(self.pd.cast(), ()) }?,
            (Some(_), false) => {
                return Err(Failure::invalid("`name` and `pd` both choose the NIC. Set one."));
            }
        };
        if self.has(RDMA_HEAP_ATTACH_RELAXED_ORDERING) {
            device = device.with_relaxed_ordering()?;
        }
        if self.has(RDMA_HEAP_ATTACH_ON_DEMAND) {
            device = device.with_on_demand_paging()?;
        }
        if self.has(RDMA_HEAP_ATTACH_UNBOUNDED_WINDOWS) {
            // SAFETY: with this flag, the header has the caller accept that a peer's key may reach around its grant.
            device = unsafe { device.with_unbounded_memory_windows() }?;
        } else if self.has(RDMA_HEAP_ATTACH_WINDOWS) {
            device = device.with_memory_windows()?;
        }
        Ok(device)
    }

    unsafe fn fabric(&self) -> Result<Domain, Failure> {
        // SAFETY: `info` is what opened the domain, which stays open until `rdma_heap_detach` has dropped the device.
        let mut device = unsafe { Domain::from_raw(self.domain.cast(), self.info.cast(), ()) }?;
        if !self.endpoint.is_null() {
            // SAFETY: the endpoint is the domain's, and stays open as long.
            device = unsafe { device.with_endpoint(self.endpoint.cast(), ()) }?;
        }
        if self.has(RDMA_HEAP_ATTACH_IMPLIED_RIGHTS) {
            // SAFETY: with this flag, the header has the caller accept that a peer's key may reach a whole region.
            device = unsafe { device.with_implied_rights() };
        }
        Ok(device)
    }

    unsafe fn ring(&self) -> Result<Ring, Failure> {
        if self.ring_fd < 0 {
            let message = format_args!("`ring_fd` is {}. Check the result of io_uring_setup.", self.ring_fd);
            return Err(Failure::invalid(message));
        }
        // SAFETY: it is not negative, and the caller keeps it open during the call, which duplicates it.
        let ring = unsafe { BorrowedFd::borrow_raw(self.ring_fd) };
        Ok(if self.ring_slots == 0 {
            Ring::new(ring)
        } else {
            Ring::with_slots(ring, self.ring_slots as usize)
        }?)
    }

    unsafe fn gpu(&self) -> Result<Gpu, Failure> {
        let gpu = Gpu::open(self.gpu as usize)?;
        // SAFETY: with this flag, the header has the caller answer for every copy in the process.
        Ok(if self.has(RDMA_HEAP_ATTACH_WHOLE_HEAP) { unsafe { gpu.with_whole_heap() } } else { gpu })
    }

    unsafe fn callbacks(&self) -> Result<Callbacks, Failure> {
        let (Some(register), Some(deregister)) = (self.register_memory, self.deregister_memory) else {
            return Err(Failure::invalid(
                "a device of callbacks needs `register_memory` and `deregister_memory`.",
            ));
        };
        let or_any = |most| if most == 0 { usize::MAX } else { most };
        let mut limits = Limits::new();
        limits.max_len = or_any(self.max_len);
        limits.max_registrations = or_any(self.max_registrations as usize);
        limits.added_rights = checked_rights(self.added_rights)?;
        limits.pins = !self.has(RDMA_HEAP_ATTACH_ON_DEMAND);
        limits.ends_keys = !self.has(RDMA_HEAP_ATTACH_KEYS_LINGER);
        limits.releases_in_background = !self.has(RDMA_HEAP_ATTACH_NO_BACKGROUND);
        // SAFETY: the caller vouches for the fields.
        let name = unsafe { self.name() }.unwrap_or_else(|| "the device of callbacks".into());
        let (context, reusable_rkey) = (self.context.expose_provenance(), self.reusable_rkey);
        Ok(Callbacks { name, limits, context, register, deregister, reusable_rkey })
    }

    unsafe fn nic<D: Device>(&self, device: D) -> Result<Nic<D>, Failure> {
        let access = checked_rights(self.expose_heap)?;
        Ok(Nic::new(match (self.has(RDMA_HEAP_ATTACH_LAZILY), access.is_remote()) {
            (false, false) => rdma_heap::attach(device)?,
            (true, false) => rdma_heap::attach_lazily(device)?,
            // SAFETY: with this field, the header has the caller accept that peers reach the whole heap.
            (false, true) => unsafe { rdma_heap::attach_exposed(device, access) }?.into(),
            (true, true) => {
                return Err(Failure::invalid(
                    "`expose_heap` cannot be combined with RDMA_HEAP_ATTACH_LAZILY.",
                ));
            }
        }))
    }

    unsafe fn attach(&self) -> Result<*mut rdma_heap_nic, Failure> {
        self.check()?;
        // SAFETY: the caller vouches for the fields, which is all that each of these needs.
        let nic = unsafe {
            match self.kind {
                RDMA_HEAP_VERBS => AnyNic::Verbs(self.nic(self.verbs()?)?),
                RDMA_HEAP_FABRIC => AnyNic::Fabric(self.nic(self.fabric()?)?),
                RDMA_HEAP_IO_URING => AnyNic::Other(self.nic(Other::Ring(self.ring()?))?),
                RDMA_HEAP_CUDA => AnyNic::Other(self.nic(Other::Gpu(self.gpu()?))?),
                _ => AnyNic::Other(self.nic(Other::Callbacks(self.callbacks()?))?),
            }
        };
        Ok(Box::into_raw(Box::new(rdma_heap_nic(nic))))
    }
}

/// Registers the heap with a device, for local access. Several may be attached at once. `size` is
/// `sizeof *options`.
///
/// Fails with `ENOMEM` if the limit on pinned memory is too low. Allocation still works then. Fails with
/// `EOPNOTSUPP`, and names it, for an option or a mode that the device cannot serve.
///
/// # Safety
/// Each domain, endpoint, callback and context in `options` lasts until `rdma_heap_detach`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_attach_with(
    options: *const rdma_heap_attach_options,
    size: usize,
    nic: *mut *mut rdma_heap_nic,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or has room for a pointer.
        let nic = unsafe { output(nic, "nic") }?;
        // SAFETY: `options` is null, which is refused, or has `size` bytes. Any bytes are valid in its fields.
        let options = unsafe {
            required(options.cast::<u8>(), "options").and_then(|_| read_sized(options, size, "options"))
        }?;
        // SAFETY: the header has the caller vouch for the fields.
        *nic = unsafe { options.attach() }?;
        Ok(())
    })
}

/// `rdma_heap_attach_with`, for a protection domain and no other option. It registers the heap's first
/// region at once, which that call leaves out while the program has allocated only from arenas.
///
/// # Safety
/// `pd` is from the shared libibverbs, and lives until `rdma_heap_detach`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_attach(pd: *mut ibv_pd, nic: *mut *mut rdma_heap_nic) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or has room for a pointer.
        let nic = unsafe { output(nic, "nic") }?;
        if pd.is_null() {
            return Err(Failure::invalid("`pd` is NULL. Check the result of ibv_alloc_pd."));
        }
        system::first_region()?;
        // SAFETY: the caller vouches for the one field.
        *nic = unsafe { rdma_heap_attach_options { pd, ..Default::default() }.attach() }?;
        Ok(())
    })
}

/// `rdma_heap_attach_with`, for a libfabric domain and its `info`. `flags` is 0, or made of the two
/// `RDMA_HEAP_FABRIC_` flags. Like `rdma_heap_attach`, it registers the first region at once.
///
/// # Safety
/// `domain` stays open until `rdma_heap_detach`, and is as `rdma_heap_attach_options` describes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_fabric_attach(
    domain: *mut fid_domain,
    info: *const fi_info,
    flags: c_uint,
    nic: *mut *mut rdma_heap_nic,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or has room for a pointer.
        let nic = unsafe { output(nic, "nic") }?;
        let options =
            rdma_heap_attach_options { kind: RDMA_HEAP_FABRIC, flags, domain, info, ..Default::default() };
        system::first_region()?;
        // SAFETY: the caller vouches for the domain and its `info`.
        *nic = unsafe { options.attach() }?;
        Ok(())
    })
}
