//! What memory can be registered with: the [`Device`] trait, and one module for each kind.
//!
//! A device knows nothing of the heap. It is handed ranges, and hands back keys.

mod access;
mod keys;
mod loader;
mod padded;
mod segment;

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "ibverbs")]
pub mod ibverbs;
#[cfg(feature = "io-uring")]
pub mod io_uring;
#[cfg(feature = "libfabric")]
pub mod libfabric;
pub(crate) mod ranges;
#[cfg(feature = "testing")]
pub mod testing;
pub(crate) mod verbs;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub use access::Access;
pub use keys::{Descriptor, Keys, RemoteKey};
pub(crate) use segment::within;
pub use segment::{Sink, Source};

/// Something that must be told of memory before it can use it: a NIC, a ring, a GPU.
///
/// Its methods are never called from inside the allocator, so they may allocate and free. They may
/// be called on any thread, and on several at once. A forked child calls none of them on a device
/// that its parent attached, and does not drop it.
///
/// ```
/// use std::io;
/// use std::ptr::NonNull;
///
/// use rdma_heap::{Access, Arena, Device};
///
/// /// A device whose key is the first address of the registration.
/// struct Fpga;
///
/// impl Device for Fpga {
///     type Key = usize;
///     type Registration = ();
///
///     fn name(&self) -> &str {
///         "fpga0"
///     }
///
///     unsafe fn register(&self, memory: NonNull<[u8]>, _: Access) -> io::Result<(usize, ())> {
///         Ok((memory.addr().get(), ()))
///     }
///
///     unsafe fn deregister(&self, (): ()) -> io::Result<()> {
///         Ok(())
///     }
/// }
///
/// let fpga = rdma_heap::attach(Fpga)?;
/// let buffer = Arena::builder().build()?.alloc_zeroed(4096)?;
/// let start = fpga.locate(&buffer)?.key();
/// assert!((rdma_heap::base().addr()..=buffer.as_ptr().addr()).contains(&start));
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub trait Device: Send + Sync + 'static {
    /// What a transfer needs besides the address and the length. An empty segment gets the default.
    type Key: Copy + Default + Send + Sync + 'static;

    /// What the device needs to undo a registration.
    type Registration: Send + 'static;

    /// Names the device in errors and statistics.
    fn name(&self) -> &str;

    /// Read once, when the device is attached.
    fn limits(&self) -> Limits {
        Limits::new()
    }

    /// Two devices of one type with the same identity accept each other's keys, so attaching the
    /// second shares the first one's registrations.
    fn identity(&self) -> Option<u128> {
        None
    }

    /// The NUMA node that it is nearest to. A stable arena that names no node takes its pages from there.
    fn numa_node(&self) -> Option<u32> {
        None
    }

    /// The number that peers know this key by, if the device may give it to a later registration. Once peers have lost
    /// such a key, it is kept from opening anything else for a while. The default knows [`Keys`].
    fn reusable_rkey(&self, key: &Self::Key) -> Option<u64> {
        (key as &dyn Any).downcast_ref::<Keys>().map(|keys| keys.rkey.into())
    }

    /// Registers all of `memory`, or none of it.
    ///
    /// # Errors
    /// Return the system's `errno` where there is one: the heap explains it, and takes `ENOMEM` as
    /// the cue to release idle registrations.
    ///
    /// # Safety
    /// `memory` is mapped, and the caller may grant `access` to it. Its key is used only while the
    /// same pages are there.
    unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Self::Key, Self::Registration)>;

    /// Like [`register`](Self::register), for a GPU's memory, which the CPU must not touch. The default refuses.
    ///
    /// # Errors
    /// As for `register`.
    ///
    /// # Safety
    /// `memory` has the addresses of a device's memory, and `dma_buf` is of the same. The caller may grant `access` to
    /// it, and uses the key only while that memory is there.
    #[expect(unused_variables, reason = "the names are for implementers")]
    unsafe fn register_device_memory(
        &self,
        memory: NonNull<[u8]>,
        dma_buf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> io::Result<(Self::Key, Self::Registration)> {
        let text = format_args!(
            "{:p} is a GPU's device memory, and {} registers only the host's. Use a verbs NIC, or copy it to a \
             buffer of an arena on the host.",
            memory.cast::<u8>(),
            self.name()
        );
        Err(crate::Error::new(crate::ErrorKind::Unsupported, text).into())
    }

    /// Makes a new key that gives peers `access` to `memory` and no more, on top of the registration that has
    /// `key`. [`deregister`](Self::deregister) closes the window. It is called only if the device's limits say
    /// that it [has windows](Limits::has_windows).
    ///
    /// # Errors
    /// If there is no window for these bytes. A [grant](crate::Attachment::grant) then registers them.
    ///
    /// # Safety
    /// `key` is of a registration on this device that covers `memory`, and that lasts until the window is
    /// closed. The caller may grant `access` to `memory`.
    #[expect(unused_variables, reason = "the names are for implementers")]
    unsafe fn open_window(
        &self,
        key: Self::Key,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Self::Key, Self::Registration)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Undoes a registration, or closes a window.
    ///
    /// # Errors
    /// If the device may still reach the memory. The heap then never gives those pages back.
    ///
    /// # Safety
    /// `registration` came from this device.
    unsafe fn deregister(&self, registration: Self::Registration) -> io::Result<()>;
}

/// The dma-buf of some memory, for [`Device::register_device_memory`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DmaBuf<'a> {
    /// Its descriptor, which may be closed once the call has returned.
    pub fd: BorrowedFd<'a>,
    /// Where in it the memory begins.
    pub offset: u64,
}

/// What a GPU's driver knows some memory by. No other memory of the process ever has the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    allocation: u64,
    pages: u64,
}

impl Identity {
    /// That of a range, if it is a GPU's memory and one identity stands for all of it.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn of(range: &std::ops::Range<usize>) -> Option<Self> {
        #[cfg(feature = "cuda")]
        if let Ok(Some(buffer)) = cuda::foreign::Buffer::at(range) {
            return buffer.identity();
        }
        None
    }
}

/// What a [`Device`] can register, and at what cost. Start from [`Limits::new`] and set fields.
///
/// ```
/// use rdma_heap::{Device, Limits, testing::TestDevice};
///
/// let mut limits = Limits::new();
/// limits.max_len = 1 << 30;
/// assert_eq!(TestDevice::new().with_limits(limits).limits().max_len, 1 << 30);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most bytes in one registration.
    pub max_len: usize,
    /// The most registrations at one time.
    pub max_registrations: usize,
    /// Whether registering faults the pages in and pins them. On-demand paging does not.
    pub pins: bool,
    /// Whether a transfer names its registration by key. If not, the device finds it by address, so a
    /// registration of foreign memory must cover exactly the bytes asked for and end with a guard that owns them.
    pub keyed: bool,
    /// Whether the heap's own threads may deregister idle memory, at any moment. If not, that waits for a
    /// call of the program's, such as [`trim`](crate::trim).
    pub releases_in_background: bool,
    /// Whether grants of heap memory should try [`Device::open_window`] before they register anything.
    pub has_windows: bool,
    /// Whether peers lose their access when memory is deregistered. If not, as under a provider that caches
    /// its keys, grants are refused and revoking an arena fails.
    pub ends_keys: bool,
    /// Whether registering changes how memory behaves for code that never asked, as it does with CUDA. Such a
    /// device gets only arenas' memory and what a guard holds, and arenas then share no memory with the heap.
    pub arenas_only: bool,
    /// The rights that it gives peers whatever it is asked for, as UCX does. It then gets only memory that is meant
    /// to have them: an exposed arena's, or a grant's. So attach it [lazily](crate::attach_lazily).
    pub added_rights: Access,
    /// False for those of our own devices that are known not to.
    pub(crate) may_use_libibverbs: bool,
}

impl Limits {
    /// A device that pins, with no limit of its own.
    pub const fn new() -> Self {
        Self {
            max_len: usize::MAX,
            max_registrations: usize::MAX,
            pins: true,
            keyed: true,
            releases_in_background: true,
            has_windows: false,
            ends_keys: true,
            arenas_only: false,
            added_rights: Access::LOCAL_READ,
            may_use_libibverbs: true,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::new()
    }
}
