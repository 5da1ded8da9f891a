//! A device for unit tests, which needs no NIC, no library and no privilege.
//!
//! [`TestDevice`] has the key type of [`Verbs`](crate::Verbs), so code that is generic over `Device<Key = Keys>` runs
//! on both. It moves no data and pins nothing. It records registrations as a NIC would, and judges a work request as
//! a NIC would. Nothing ever chooses it for you.
//!
//! ```
//! use rdma_heap::testing::{Fault, TestDevice};
//! use rdma_heap::{Access, RdmaHeap};
//!
//! #[global_allocator]
//! static HEAP: RdmaHeap = RdmaHeap::new();
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let device = TestDevice::new();
//!     let nic = rdma_heap::attach(device.clone())?;
//!
//!     let message = vec![7u8; 4096];
//!     let source = nic.locate(&message)?;
//!     device.check_source(&source)?;
//!     assert_eq!(device.registrations(), 1);
//!
//!     let grant = nic.grant(message, Access::REMOTE_READ)?;
//!     let by_a_peer = device.check_remote(&grant.descriptor(), Access::REMOTE_WRITE);
//!     assert!(matches!(by_a_peer, Err(Fault::AccessDenied(_))));
//!     Ok(())
//! }
//! ```

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use crate::device::{Access, Descriptor, Device, DmaBuf, Keys, Limits, Sink, Source};

/// A pretend NIC. Clones are the same device, so keep one to look at after attaching another.
///
/// It reuses keys as mlx5 does: a registration gets the key that ended last among those of about its size. So a stale
/// key may open other memory, unless you ask for [`with_unique_keys`](Self::with_unique_keys). Another device's key
/// is always caught.
///
/// ```
/// use rdma_heap::testing::TestDevice;
///
/// #[global_allocator]
/// static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
///
/// let device = TestDevice::new();
/// let nic = rdma_heap::attach(device.clone())?;
/// assert_eq!(device.live().len(), 1);
///
/// nic.detach()?;
/// assert_eq!(device.registered_bytes(), 0);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TestDevice {
    name: Arc<str>,
    identity: u32,
    state: Arc<Mutex<State>>,
}

/// All that the clones of one device share.
#[derive(Debug, Default)]
struct State {
    limits: Limits,
    max_bytes: Option<usize>,
    /// By `lkey`, each with the count of registrations before it.
    live: BTreeMap<u32, (Registered, u64)>,
    /// A stack of ended keys for each size class.
    ended: BTreeMap<usize, Vec<Keys>>,
    has_unique_keys: bool,
    /// By their own keys, each with the `lkey` of the registration under it.
    windows: BTreeMap<u32, (Registered, u32)>,
    bytes: usize,
    registrations: u64,
    register_failures: Failures,
    deregister_failures: Failures,
}

/// How many more calls are to fail, and how.
#[derive(Debug, Default)]
struct Failures {
    left: usize,
    errno: i32,
}

impl Failures {
    fn take(&mut self) -> io::Result<()> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(()) };
        self.left = left;
        Err(io::Error::from_raw_os_error(self.errno))
    }
}

/// A registration that a [`TestDevice`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registered {
    /// The first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: usize,
    /// The rights that were granted.
    pub access: Access,
    /// The keys that were handed out.
    pub keys: Keys,
}

/// Why a NIC would fail a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The key is stale, another device's, or an `rkey` in place of an `lkey` or the reverse.
    UnknownKey,
    /// Some of the bytes are outside this registration, which is the key's.
    OutOfBounds(Registered),
    /// This registration, which is the key's, lacks a right.
    AccessDenied(Registered),
}

/// An `rkey` is its `lkey` with this bit set, so that mixing the two up is caught.
const REMOTE: u32 = 1 << 31;

/// mlx5's classes are powers of two, from 4 pages up. The heap's pages are of 2 MiB.
fn size_class(len: usize) -> usize {
    len.div_ceil(2 << 20).max(4).next_power_of_two()
}

fn new_keys() -> io::Result<Keys> {
    static NEXT_KEY: AtomicU32 = AtomicU32::new(1);
    // Relaxed: the keys need only differ.
    let lkey = NEXT_KEY.fetch_update(Relaxed, Relaxed, |key| (key < REMOTE).then_some(key + 1));
    let lkey = lkey.map_err(|_| io::Error::from_raw_os_error(libc::ENOSPC))?;
    Ok(Keys { lkey, rkey: lkey | REMOTE })
}

impl TestDevice {
    /// A device called `test`, with no limits.
    pub fn new() -> Self {
        Self::named("test")
    }

    /// A device with this name in errors and statistics.
    pub fn named(name: &str) -> Self {
        // Relaxed: the numbers need only differ.
        static DEVICES: AtomicU32 = AtomicU32::new(0);
        Self { name: name.into(), identity: DEVICES.fetch_add(1, Relaxed), state: Arc::default() }
    }

    /// Never uses a key twice, so that every use of a stale one is caught. No NIC promises that.
    #[must_use]
    pub fn with_unique_keys(self) -> Self {
        self.state().has_unique_keys = true;
        self
    }

    /// Reports these limits and enforces them: `EINVAL` for too long a registration, and `ENOMEM` for one
    /// too many. Set them before attaching. With [`has_windows`](Limits::has_windows), it opens windows.
    #[must_use]
    pub fn with_limits(self, limits: Limits) -> Self {
        self.state().limits = limits;
        self
    }

    /// Gives `ENOMEM` rather than hold more than `bytes` in all. Callers see
    /// [`Device`](crate::ErrorKind::Device): only the process's real limit makes it `Memlock`.
    #[must_use]
    pub fn with_max_bytes(self, bytes: usize) -> Self {
        self.state().max_bytes = Some(bytes);
        self
    }

    /// Fails the next `count` registrations with `errno`. A count of 0 ends the failures.
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// let device = rdma_heap::testing::TestDevice::new();
    /// device.fail_registrations(usize::MAX, libc::EIO);
    /// assert_eq!(rdma_heap::attach(device).unwrap_err().raw_os_error(), Some(libc::EIO));
    /// ```
    pub fn fail_registrations(&self, count: usize, errno: i32) {
        self.state().register_failures = Failures { left: count, errno };
    }

    /// Fails the next `count` deregistrations with `errno`. Those registrations stay for good.
    pub fn fail_deregistrations(&self, count: usize, errno: i32) {
        self.state().deregister_failures = Failures { left: count, errno };
    }

    /// How many registrations have ever succeeded.
    pub fn registrations(&self) -> u64 {
        self.state().registrations
    }

    /// How many of those have been undone.
    pub fn deregistrations(&self) -> u64 {
        let state = self.state();
        state.registrations - state.live.len() as u64
    }

    /// The registrations held now, oldest first.
    pub fn live(&self) -> Vec<Registered> {
        let mut live = Vec::from_iter(self.state().live.values().copied());
        live.sort_unstable_by_key(|&(_, order)| order);
        live.into_iter().map(|(registered, _)| registered).collect()
    }

    /// The sum of their lengths.
    pub fn registered_bytes(&self) -> usize {
        self.state().bytes
    }

    /// The windows that are open now, oldest first. They do not count as registrations.
    pub fn windows(&self) -> Vec<Registered> {
        self.state().windows.values().map(|(window, _)| *window).collect()
    }

    /// Whether a send from `source` would work.
    ///
    /// # Errors
    /// Why it would not.
    pub fn check_source(&self, source: &Source<'_>) -> Result<(), Fault> {
        self.check_local(source.addr(), source.len(), source.lkey(), Access::LOCAL_READ)
    }

    /// Whether a receive into `sink` would work.
    ///
    /// # Errors
    /// Why it would not.
    pub fn check_sink(&self, sink: &Sink<'_>) -> Result<(), Fault> {
        self.check_local(sink.addr(), sink.len(), sink.lkey(), Access::LOCAL_WRITE)
    }

    /// Whether a scatter entry of these numbers would be given `access`. An empty one always is.
    ///
    /// # Errors
    /// Why it would not.
    pub fn check_local(&self, address: u64, len: usize, lkey: u32, access: Access) -> Result<(), Fault> {
        if len == 0 {
            return Ok(());
        }
        let state = self.state();
        let window = state.windows.get(&lkey).map(|(window, _)| window);
        let held = *state.live.get(&lkey).map(|(held, _)| held).or(window).ok_or(Fault::UnknownKey)?;
        let end = address.checked_sub(held.address).and_then(|offset| offset.checked_add(len as u64));
        if end.is_none_or(|end| end > held.len as u64) {
            return Err(Fault::OutOfBounds(held));
        }
        if held.access.contains(access) { Ok(()) } else { Err(Fault::AccessDenied(held)) }
    }

    /// Whether a peer would be given `access`, one of the remote rights, to all of `target`.
    ///
    /// # Errors
    /// Why it would not.
    pub fn check_remote(&self, target: &Descriptor, access: Access) -> Result<(), Fault> {
        self.check_local(target.address, target.length as usize, target.rkey ^ REMOTE, access)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Default for TestDevice {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for TestDevice {
    type Key = Keys;
    type Registration = Keys;

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        self.state().limits
    }

    fn identity(&self) -> Option<u128> {
        Some(self.identity.into())
    }

    fn reusable_rkey(&self, keys: &Keys) -> Option<u64> {
        (!self.state().has_unique_keys).then_some(keys.rkey.into())
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, Keys)> {
        let len = memory.len();
        let mut state = self.state();
        state.register_failures.take()?;
        if len == 0 || len > state.limits.max_len {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let too_much = state.max_bytes.is_some_and(|most| state.bytes + len > most);
        if too_much || state.live.len() >= state.limits.max_registrations {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let keys = state.ended.get_mut(&size_class(len)).and_then(Vec::pop).map_or_else(new_keys, Ok)?;
        let order = state.registrations;
        state.live.insert(
            keys.lkey,
            (Registered { address: memory.addr().get() as u64, len, access, keys }, order),
        );
        state.bytes += len;
        state.registrations += 1;
        Ok((keys, keys))
    }

    unsafe fn register_device_memory(
        &self,
        memory: NonNull<[u8]>,
        _: Option<DmaBuf<'_>>,
        access: Access,
    ) -> io::Result<(Keys, Keys)> {
        // SAFETY: our `register` touches no memory.
        unsafe { self.register(memory, access) }
    }

    unsafe fn open_window(
        &self,
        key: Keys,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Keys, Keys)> {
        let (address, len) = (memory.addr().get() as u64, memory.len());
        if !self.limits().has_windows {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let needed =
            if access.contains(Access::LOCAL_WRITE) { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
        self.check_local(address, len, key.lkey, needed).map_err(io::Error::other)?;
        let keys = new_keys()?;
        self.state().windows.insert(keys.lkey, (Registered { address, len, access, keys }, key.lkey));
        Ok((Keys { rkey: keys.rkey, ..key }, keys))
    }

    unsafe fn deregister(&self, keys: Keys) -> io::Result<()> {
        let mut state = self.state();
        state.deregister_failures.take()?;
        if state.windows.remove(&keys.lkey).is_some() {
            return Ok(());
        }
        if state.windows.values().any(|(_, under)| *under == keys.lkey) {
            return Err(io::Error::from_raw_os_error(libc::EBUSY));
        }
        let (held, _) = state.live.remove(&keys.lkey).ok_or(io::Error::from_raw_os_error(libc::EINVAL))?;
        state.bytes -= held.len;
        if !state.has_unique_keys {
            state.ended.entry(size_class(held.len)).or_default().push(held.keys);
        }
        Ok(())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownKey => f.write_str("no live registration on this device has that key"),
            Self::OutOfBounds(held) => {
                write!(f, "the key covers only {} bytes at {:#x}", held.len, held.address)
            }
            Self::AccessDenied(held) => write!(f, "the key grants only {:?}", held.access),
        }
    }
}

impl std::error::Error for Fault {}
