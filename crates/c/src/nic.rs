//! An attached device of any kind, and the holds that keep its keys valid.
//!
//! A device is detached only with no hold left, so that its caller may then destroy the domain.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rdma_heap::internal::views;
use rdma_heap::libfabric::Domain;
use rdma_heap::{Access, Attachment, Device, Error, RawGuard, RegistrationCache, Verbs};

use crate::boundary::{Failure, keeping_errno, required, status};
use crate::device::Other;

/// The local device may write the memory, as for a receive. It can always read.
/// These four have the values of the `IBV_ACCESS_` flags of the same names.
pub const RDMA_HEAP_LOCAL_WRITE: c_uint = 1;
/// Peers may write the memory. Implies local writes.
pub const RDMA_HEAP_REMOTE_WRITE: c_uint = 2;
/// Peers may read the memory.
pub const RDMA_HEAP_REMOTE_READ: c_uint = 4;
/// Peers may do atomic operations on the memory. Implies local writes.
pub const RDMA_HEAP_REMOTE_ATOMIC: c_uint = 8;

const RIGHTS: [(c_uint, Access); 4] = [
    (RDMA_HEAP_LOCAL_WRITE, Access::LOCAL_WRITE),
    (RDMA_HEAP_REMOTE_WRITE, Access::REMOTE_WRITE),
    (RDMA_HEAP_REMOTE_READ, Access::REMOTE_READ),
    (RDMA_HEAP_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
];

/// The flags that name these rights.
pub(crate) fn flags(access: Access) -> c_uint {
    RIGHTS.into_iter().filter(|&(_, right)| access.contains(right)).map(|(flag, _)| flag).sum()
}

/// The rights that these flags name, unless there is another flag among them.
#[doc(hidden)]
pub fn rights(flags: c_uint) -> Option<Access> {
    let named = RIGHTS.into_iter().filter(|(flag, _)| flags & flag != 0);
    (flags < 2 * RDMA_HEAP_REMOTE_ATOMIC)
        .then(|| named.fold(Access::LOCAL_READ, |sum, (_, right)| sum | right))
}

pub(crate) fn checked_rights(flags: c_uint) -> Result<Access, Failure> {
    rights(flags).ok_or_else(|| {
        Failure::invalid(format_args!(
            "access {flags:#x} has a flag other than local write (1), remote write (2), remote read (4) and \
             remote atomic (8)."
        ))
    })
}

/// A device with the heap registered on it.
pub struct rdma_heap_nic(pub(crate) AnyNic);

pub(crate) enum AnyNic {
    Verbs(Nic<Verbs>),
    Fabric(Nic<Domain>),
    Other(Nic<Other>),
}

impl rdma_heap_nic {
    /// The error for asking it for another kind's keys.
    #[cold]
    pub(crate) fn other_kind(&self) -> Failure {
        Failure::invalid(match self.0 {
            AnyNic::Verbs(_) => "this is a verbs protection domain. Call `rdma_heap_register`.",
            AnyNic::Fabric(_) => "this is a libfabric domain. Call `rdma_heap_fabric_register`.",
            AnyNic::Other(_) => {
                "this is a ring, a GPU or a device of callbacks. Call `rdma_heap_device_register`."
            }
        })
    }

    /// Refuses remote rights on a device that has no peers.
    pub(crate) fn check_has_peers(&self, flags: c_uint) -> Result<(), Failure> {
        let AnyNic::Other(nic) = &self.0 else { return Ok(()) };
        match nic.attachment.device() {
            device @ (Other::Ring(_) | Other::Gpu(_)) if checked_rights(flags)?.is_remote() => {
                Err(Failure::invalid(format_args!("{} has no peers to give rights to.", device.name())))
            }
            _ => Ok(()),
        }
    }
}

/// Runs the same code on a device of any kind.
macro_rules! either {
    ($kind:expr, $nic:ident => $body:expr) => {
        match $kind {
            $crate::nic::AnyNic::Verbs($nic) => $body,
            $crate::nic::AnyNic::Fabric($nic) => $body,
            $crate::nic::AnyNic::Other($nic) => $body,
        }
    };
}
pub(crate) use either;

pub(crate) struct Nic<D: Device> {
    /// Made when it is first needed: a program that sends only heap memory has no use for its thread.
    cache: OnceLock<RegistrationCache<D>>,
    pub(crate) attachment: Attachment<D>,
    /// The keys and grants that are not yet given up. Adding is Relaxed, since no detach may run at that time.
    pub(crate) holds: AtomicUsize,
}

/// What the `hold` of some keys points to.
struct KeysHold<D: Device> {
    guard: RawGuard<'static, D>,
    nic: &'static Nic<D>,
}

impl<D: Device> Nic<D> {
    pub(crate) fn new(attachment: Attachment<D>) -> Self {
        Self { cache: OnceLock::new(), attachment, holds: AtomicUsize::new(0) }
    }

    /// The device's cache of foreign memory, which the first call makes.
    pub(crate) fn cache(&self) -> Result<&RegistrationCache<D>, Error> {
        if let Some(cache) = self.cache.get() {
            return Ok(cache);
        }
        let cache = RegistrationCache::new(&self.attachment)?;
        Ok(self.cache.get_or_init(|| cache))
    }

    /// The key for a range, and the hold to give to [`Self::release`]. The heap's own keys need none.
    ///
    /// # Safety
    /// The memory is not freed or unmapped until the keys are given up, and peers may be given the rights in `flags`.
    pub(crate) unsafe fn register(
        &'static self,
        start: *const c_void,
        len: usize,
        flags: c_uint,
    ) -> Result<(D::Key, *mut c_void), Failure> {
        let access = checked_rights(flags)?;
        if !access.is_remote() {
            // SAFETY: if the range is a block of the heap, the caller keeps it live, and so its registration too.
            if let Some(key) = unsafe { views::known_key(&self.attachment, start.addr(), len) } {
                return Ok((key, ptr::null_mut()));
            }
        }
        // SAFETY: the memory stays mapped until `release` drops the guard, and the caller has chosen these rights.
        let guard = unsafe { self.cache()?.register_raw(start.cast(), len, access) }?;
        self.holds.fetch_add(1, Relaxed);
        Ok((guard.key(), Box::into_raw(Box::new(KeysHold { guard, nic: self })).cast()))
    }

    /// Gives up a hold, and with it the keys.
    ///
    /// # Safety
    /// `hold` is null, or came from [`Self::register`] and is not used again.
    pub(crate) unsafe fn release(hold: *mut c_void) {
        if !hold.is_null() {
            // SAFETY: it came from the box in `register` for this kind of device, and is taken back only once.
            let KeysHold { guard, nic } = *unsafe { Box::from_raw(hold.cast::<KeysHold<D>>()) };
            keeping_errno(|| drop(guard));
            // Release: the guard has gone before a detach can see no hold.
            nic.holds.fetch_sub(1, Release);
        }
    }

    fn detach(self) -> Result<(), Error> {
        drop(self.cache);
        self.attachment.detach()
    }
}

/// Has `nic` keep registrations of foreign memory after their release, also on Linux 6.13 and later. There it does
/// not by default, because it cannot see `madvise(MADV_GUARD_INSTALL)`. You promise never to use that on memory
/// that you have registered.
///
/// Call it straight after attaching. It fails with `EBUSY` once the cache is in use.
///
/// # Safety
/// `nic` is attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_watch_foreign(nic: *mut rdma_heap_nic) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or is attached.
        let nic = unsafe { required(nic, "nic") }?;
        let builder = RegistrationCache::builder().watch(true);
        if either!(&nic.0, nic => nic.cache.set(builder.build(&nic.attachment)?).is_err()) {
            let message = format_args!(
                "this device's cache is in use already. Make this call straight after attaching."
            );
            return Err(Failure::new(libc::EBUSY, message));
        }
        Ok(())
    })
}

/// Deregisters everything and frees `nic`. Its domain may be destroyed afterwards.
///
/// Fails with `EBUSY`, and changes nothing, while a grant or keys with a `hold` are left.
/// After any other failure `nic` is freed all the same. `EINVAL` means that the same device is attached
/// through another `nic` too, so no key has ended.
///
/// # Safety
/// No other call is using `nic`, and no transfer is using its keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_detach(nic: *mut rdma_heap_nic) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or is attached, so it lasts for this call.
        let attached = unsafe { required(nic, "nic") }?;
        // Acquire: pairs with the release of each hold.
        let holds = either!(&attached.0, nic => nic.holds.load(Acquire));
        if holds != 0 {
            let message = format_args!("{holds} of this device's keys are still held. Release them first.");
            return Err(Failure::new(libc::EBUSY, message));
        }
        // SAFETY: it came from the box in `attach`, and nothing borrows it.
        Ok(either!(unsafe { Box::from_raw(nic) }.0, nic => nic.detach())?)
    })
}

/// Makes `nic` forget its cached registrations of foreign memory that touch these bytes.
///
/// `free`, `munmap` and the like are seen without this. It is for the few operations that the kernel
/// does not report. The manual's page on the cache lists them.
///
/// # Safety
/// `nic` is attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_invalidate(
    nic: *mut rdma_heap_nic,
    addr: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or is attached, so it lasts for this call.
        let nic = unsafe { required(nic, "nic") }?;
        either!(&nic.0, nic => if let Some(cache) = nic.cache.get() { cache.invalidate(addr.cast(), len) });
        Ok(())
    })
}
