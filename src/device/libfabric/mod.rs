//! The heap on a libfabric domain: any fabric that has a provider.
//!
//! The calls that we need are reached through the domain itself, so nothing is linked or loaded, and
//! the domain may come from any binding and any release of libfabric since 1.5.
//!
//! ```no_run
//! use rdma_heap::libfabric::Domain;
//!
//! # let (fid_domain, fi_info) = (std::ptr::null_mut(), std::ptr::null());
//! // SAFETY: the domain was opened from that info, and is never closed.
//! let fabric = rdma_heap::attach(unsafe { Domain::from_raw(fid_domain, fi_info, ()) }?)?;
//! let data = vec![7u8; 1 << 20];
//! let source = fabric.locate(&data)?;
//! let (buf, len, desc) = (source.as_ptr(), source.len(), source.key().desc()); // for fi_send or fi_write
//! assert_eq!((buf, len), (data.as_ptr(), 1 << 20));
//! # Ok::<(), rdma_heap::Error>(())
//! ```

mod endpoint;
mod ffi;
mod mode;
mod region;
#[doc(hidden)]
pub mod survey;

use std::ffi::{c_int, c_void};
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use crate::device::{Access, Descriptor, Device, Limits, RemoteKey, verbs};
use crate::error::{Error, ErrorKind};
use crate::os::fork::Process;
use crate::size::Size;
use mode::{Implied, Mode};
pub use region::MemoryRegion;

/// How many keys we try before we take it that none is free.
const ATTEMPTS: usize = 64;

/// A `struct fid_domain` of the caller's.
///
/// Every combination of virtual or offset addresses and provider's or caller's keys is served. Where the
/// caller chooses keys, ours are random, so they are hard to guess and keep clear of the program's own.
///
/// ```no_run
/// use rdma_heap::{Access, Arena, libfabric::Domain};
///
/// # let (fid_domain, fi_info) = (std::ptr::null_mut(), std::ptr::null());
/// // SAFETY: the domain was opened from that info, and is never closed.
/// let fabric = rdma_heap::attach(unsafe { Domain::from_raw(fid_domain, fi_info, ()) }?)?;
/// assert_eq!(fabric.device().as_raw(), fid_domain);
///
/// let inboxes = Arena::builder().expose(&fabric, Access::REMOTE_WRITE).build()?;
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct Domain {
    raw: NonNull<ffi::FidDomain>,
    name: String,
    mode: Mode,
    message_flags: u64,
    /// Empty once the caller has accepted them.
    implied: Vec<Implied>,
    accepts_implied: bool,
    /// Only where the mode binds regions to one.
    endpoint: Option<NonNull<ffi::Fid>>,
    /// Whether a key of a bound region would reach more than that region.
    caches_keys: bool,
    /// It is the `verbs` provider, with its own cache on.
    caches_registrations: bool,
    process: Process,
    /// What keeps the endpoint open, and then the domain: the order in which they are dropped.
    owners: ManuallyDrop<Vec<Box<dyn Send>>>,
}

// SAFETY: registering is thread-safe in every mode that `Mode::of` accepts, or else is done under `lock`.
// The endpoint is kept only under `FI_THREAD_SAFE`, and the owners are only dropped.
unsafe impl Send for Domain {}
// SAFETY: a shared `Domain` only registers and deregisters, which is thread-safe or done under `lock`, and it never
// reaches the owners.
unsafe impl Sync for Domain {}

/// What libfabric needs to use some memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key {
    desc: usize,
    rkey: u64,
    /// The local address that peers call zero.
    origin: u64,
}

impl Key {
    /// The `desc` argument of `fi_send`, `fi_write` and the rest. Null for an empty segment, and on an `lnx`
    /// domain, unless its only link is `shm` or `cxi`.
    #[inline]
    pub fn desc(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.desc)
    }

    /// The `key` argument of a peer's `fi_read` or `fi_write`. Take the address that goes with it from
    /// a [`Descriptor`], since it may be an offset.
    #[inline]
    pub fn rkey(&self) -> u64 {
        self.rkey
    }
}

impl RemoteKey for Key {
    type Rkey = u64;

    fn describe(&self, address: u64, length: u64) -> Descriptor<u64> {
        Descriptor { address: address.wrapping_sub(self.origin), length, rkey: self.rkey }
    }
}

impl Domain {
    /// Uses a `struct fid_domain *`. `info` is the `struct fi_info *` that was given to `fi_domain`,
    /// and is read during this call only.
    ///
    /// `owner` is whatever keeps the domain open. It is dropped after the last registration has been
    /// undone, on any thread, and never in a forked child.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported), with the name, for `FI_MR_RAW`, `FI_MR_MMU_NOTIFY`,
    /// `FI_THREAD_DOMAIN` and `FI_PROGRESS_CONTROL_UNIFIED`; for `opx`; for `ofi_rxm` with `FI_MR_LOCAL` but not
    /// `FI_MR_VIRT_ADDR`; and for `lnx` with `FI_MR_LOCAL`, unless its only link is `shm` or `cxi`.
    ///
    /// # Safety
    /// Each pointer is null or as described. The domain stays open until `owner` is dropped, and is
    /// never bound to an event queue with `FI_REG_MR`, which would make registering asynchronous. On `lnx`,
    /// which registers with no lock, the program opens and closes no region of its own in that time.
    pub unsafe fn from_raw(
        domain: *mut c_void,
        info: *const c_void,
        owner: impl Send + 'static,
    ) -> Result<Self, Error> {
        let invalid = |text| Error::fixed(ErrorKind::InvalidInput, text);
        let raw = NonNull::new(domain.cast::<ffi::FidDomain>())
            // SAFETY: the pointer is not null here, so it is an open libfabric object, each of which begins with its
            // class.
            .filter(|raw| unsafe { raw.cast::<ffi::Fid>().as_ref() }.fclass == ffi::FI_CLASS_DOMAIN)
            .ok_or(invalid(
                "the libfabric domain is null or not a fid_domain; check the result of fi_domain",
            ))?;
        // SAFETY: `info` is null or the `fi_info` that opened the domain, so each pointer in it is null or valid
        // during this call.
        let described = unsafe {
            info.cast::<ffi::Info>()
                .as_ref()
                .and_then(|info| Some((info.domain_attr.as_ref()?, info.mode, info.names())))
        };
        let (attributes, info_mode, [provider, domain]) = described
            .ok_or(invalid("the fi_info or its domain_attr is null; pass the one given to fi_domain"))?;
        let name = format!("libfabric {provider} on {domain}");
        let mode = Mode::of(&provider, &domain, attributes, info_mode)
            .map_err(|why| Error::new(ErrorKind::Unsupported, format_args!("{name} {why}")))?;
        let mut this = Self {
            raw,
            name,
            mode,
            message_flags: mode::message_flags(&provider, mode),
            implied: Vec::new(),
            accepts_implied: false,
            endpoint: None,
            caches_keys: false,
            caches_registrations: false,
            process: Process::current(),
            owners: ManuallyDrop::new(vec![Box::new(owner)]),
        };
        let is_verbs = provider.split(';').next() == Some("verbs");
        // A full cache would pass the probe, and the variables may have been set after libfabric read them.
        this.caches_registrations = is_verbs && (!Implied::caches_are_off() || this.shares_keys());
        if this.caches_registrations {
            this.implied.push(Implied::VERBS_CACHE);
        }
        // The provider names a domain after its device, with a suffix for the kinds that iWARP does not have.
        this.implied.extend((is_verbs && verbs::is_iwarp(&domain)).then_some(Implied::IWARP));
        this.implied.extend(Implied::by_rendezvous(&provider, mode));
        Ok(this)
    }

    /// Accepts the rights that the provider gives peers unasked.
    ///
    /// The `verbs` provider opens every registration to remote reads and writes while its own cache is on, and on
    /// iWARP opens to remote writes whatever may be received into.
    /// `efa`, and `ofi_rxm` under `FI_MR_LOCAL`, open to remote reads whatever may be sent, and `efa` opens to
    /// remote writes whatever may be received into. While `cxi` caches its keys, any key with remote rights
    /// reads and writes all registered memory. Without this call, a registration that would get more than it
    /// asks for is refused.
    ///
    /// # Safety
    /// This exposes the heap as [`attach_exposed`](crate::attach_exposed) does. A peer that learns or guesses a key
    /// reaches a whole region, and must touch only what the program has set aside for it. The same goes for the whole
    /// pages of any foreign buffer given to a cache, even after its guard, unless the cache has `watch(false)`.
    #[must_use]
    pub unsafe fn with_implied_rights(mut self) -> Self {
        self.implied.clear();
        self.accepts_implied = true;
        self
    }

    /// The `struct fid_domain *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }

    /// Whether the provider answers a second registration of the same page with the first.
    fn shares_keys(&self) -> bool {
        let Ok(page) = memmap2::MmapMut::map_anon(1) else { return true };
        // SAFETY: the page is ours, and both registrations are closed before it goes.
        let tries = [(); 2].map(|()| unsafe {
            MemoryRegion::register(self.raw, NonNull::from(&page[..]), ffi::FI_WRITE, 0)
        });
        let keys = tries.each_ref().map(|tried| tried.as_ref().map(MemoryRegion::key));
        // ofi_rxm may refuse a key that it has seen.
        let same = matches!(keys, [Ok(a), Ok(b)] if a == b) || keys[1] == Err(&ffi::FI_ENOKEY);
        for region in tries.into_iter().flatten() {
            _ = region.close();
        }
        same
    }

    /// Fails in a forked child.
    fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str =
            "this libfabric domain belongs to the parent of this forked process. Open a new one.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// Keeps our other threads out of a provider that has no lock of its own. The lock is the process's, since
    /// one domain may be behind several of these values.
    fn lock(&self) -> Option<MutexGuard<'static, ()>> {
        static LOCK: Mutex<()> = Mutex::new(());
        self.mode.needs_lock.then(|| LOCK.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Fails if the provider would give peers more than `access`, and the program has not accepted that.
    fn check_rights(&self, access: Access) -> Result<(), Error> {
        let Some(Implied { access: implied, cause, .. }) =
            self.implied.iter().find(|it| access.contains(it.added_to) && !access.contains(it.access))
        else {
            return Ok(());
        };
        let verb = match *implied {
            Access::REMOTE_READ => "read",
            Access::REMOTE_WRITE => "write",
            _ => "read and write",
        };
        let text = format_args!(
            "{} would let peers {verb} memory that is to be registered for {access:?} only: {cause}, or accept \
             this with `Domain::with_implied_rights` (in C, RDMA_HEAP_ATTACH_IMPLIED_RIGHTS).",
            self.name
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// Explains one of libfabric's own error numbers. An `errno` is left for the heap to explain.
    fn refusal(&self, code: c_int, len: usize) -> io::Error {
        let advice = match code {
            1..ffi::FI_ERRNO_OFFSET => return io::Error::from_raw_os_error(code),
            ffi::FI_ENOKEY => "No key is free: hold fewer registrations, or ask for a larger mr_key_size.",
            _ => "See rdma/fi_errno.h; FI_LOG_LEVEL=warn may say why.",
        };
        let text =
            format_args!("{} refused to register {}: libfabric error {code}. {advice}", self.name, Size(len));
        io::Error::other(Error::new(ErrorKind::Device, text))
    }
}

impl Device for Domain {
    type Key = Key;
    type Registration = MemoryRegion;

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        Limits {
            pins: self.mode.pins,
            ends_keys: !self.caches_registrations && !self.caches_keys,
            ..Limits::new()
        }
    }

    /// The keys that we choose ourselves count up.
    fn reusable_rkey(&self, key: &Key) -> Option<u64> {
        self.mode.key_mask.is_none().then_some(key.rkey)
    }

    fn identity(&self) -> Option<u128> {
        let refuses_nothing = self.implied.is_empty() && (self.accepts_implied || !self.caches_keys);
        // An endpoint is aligned, which leaves its lowest bit free.
        let rights = self.endpoint.map_or(0, |endpoint| endpoint.addr().get()) | usize::from(refuses_nothing);
        Some((rights as u128) << 64 | self.raw.addr().get() as u128)
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Key, MemoryRegion)> {
        self.check_process().map_err(io::Error::other)?;
        self.check_rights(access).map_err(io::Error::other)?;
        let endpoint = self.endpoint_for(access).map_err(io::Error::other)?;
        let _lock = self.lock();
        let (flags, random) = (mode::flags(access, self.message_flags), RandomState::new());
        let attempts = if self.mode.key_mask.is_some() { ATTEMPTS } else { 1 };
        let mut outcome = Err(ffi::FI_ENOKEY);
        for attempt in 0..attempts {
            // A key of all ones is FI_KEY_NOTAVAIL.
            let key = random.hash_one(attempt) % self.mode.key_mask.unwrap_or(1);
            // SAFETY: the domain outlasts its registrations. The memory is mapped, and the caller may grant `access`.
            outcome = unsafe { MemoryRegion::register(self.raw, memory, flags, key) };
            if !matches!(outcome, Err(ffi::FI_ENOKEY)) {
                break;
            }
        }
        let mut region = outcome.map_err(|code| self.refusal(code, memory.len()))?;
        if let Some(endpoint) = endpoint {
            // SAFETY: both are this domain's.
            region =
                unsafe { self.bind_and_enable(region, endpoint, memory.len()) }.map_err(io::Error::other)?;
        }
        let desc = if self.mode.hides_descriptors { 0 } else { region.desc() };
        let origin = if self.mode.virtual_addresses { 0 } else { memory.addr().get() as u64 };
        Ok((Key { desc, rkey: region.key(), origin }, region))
    }

    unsafe fn deregister(&self, region: MemoryRegion) -> io::Result<()> {
        let _lock = self.lock();
        region.close().map_err(io::Error::from_raw_os_error)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: only this drops the owners, and nothing uses them afterwards.
            unsafe { ManuallyDrop::drop(&mut self.owners) };
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").field("name", &self.name).field("mode", &self.mode).finish_non_exhaustive()
    }
}
