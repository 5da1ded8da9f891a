//! The crate's entry points, which start the heap and its upkeep if nothing has yet.

use std::path::Path;
use std::ptr::NonNull;

use crate::arena::{Arena, ArenaBuilder};
use crate::attach::{Attachment, ExposedAttachment, Terms};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::memory;
use crate::os::notice::{self, Topic};
use crate::settings::{Pages, Settings};
use crate::stats::{self, Stats};
use crate::{start, upkeep, watch};

/// Registers the heap with a device, for local access.
///
/// The arenas' memory is registered now, and so is the first region if the program has allocated from the heap itself.
/// The rest is registered as [`locate`](Attachment::locate) asks for it. Several devices may be attached at once.
///
/// ```
/// use rdma_heap::testing::TestDevice;
///
/// #[global_allocator]
/// static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
///
/// fn main() -> Result<(), rdma_heap::Error> {
///     // With a NIC, this is `attach(Verbs::open_best()?)`.
///     let nic = rdma_heap::attach(TestDevice::new())?;
///     let data = vec![7u8; 4096];
///     let source = nic.locate(&data[100..])?;
///     assert_eq!((source.as_ptr(), source.len()), (data[100..].as_ptr(), 3996));
///     assert_eq!(nic.device().registrations(), 1);
///     Ok(())
/// }
/// ```
///
/// # Errors
/// If that cannot be registered, most often for [`Memlock`](ErrorKind::Memlock). Nothing stays
/// registered then, and allocation goes on.
pub fn attach<D: Device>(device: D) -> Result<Attachment<D>, Error> {
    let terms = Terms { access: Access::LOCAL_WRITE, lazy: false, for_library: false };
    // SAFETY: only remote rights put a condition on the caller, and these are local.
    unsafe { Attachment::new(start::heap_with_upkeep()?, device, terms) }
}

/// Like [`attach`], but registers nothing until it is asked, so that a protection domain for each tenant costs
/// what that tenant uses.
///
/// [`locate`](Attachment::locate) registers the 2 MiB around its first block, and widens later ones by no more than
/// is pinned already. That goes for the buffers of local arenas too, so locating one may block. An arena that is
/// [exposed](ArenaBuilder::expose) on this attachment is registered as it grows, as on any other.
///
/// It shares no registration with an [`attach`] of the same device.
///
/// ```
/// use rdma_heap::{Access, Arena, testing::TestDevice};
///
/// let tenant = rdma_heap::attach_lazily(TestDevice::new())?;
/// assert_eq!(tenant.device().registered_bytes(), 0);
///
/// let mailboxes = Arena::builder().limit(32 << 10).expose(&tenant, Access::REMOTE_WRITE).build()?;
/// let mailbox = mailboxes.alloc_zeroed(4096)?;
/// assert_eq!(tenant.device().registered_bytes(), 64 << 10);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
///
/// # Errors
/// Only if the kernel gives no memory for the heap's tables. A device's refusal comes at the first use.
pub fn attach_lazily<D: Device>(device: D) -> Result<Attachment<D>, Error> {
    let terms = Terms { access: Access::LOCAL_WRITE, lazy: true, for_library: false };
    // SAFETY: only remote rights put a condition on the caller, and these are local.
    unsafe { Attachment::new(start::heap_with_upkeep()?, device, terms) }
}

/// Like [`attach`], but gives peers `access` to the whole heap: every `Vec` and every local arena.
///
/// ```
/// use rdma_heap::{Access, Arena, testing::TestDevice};
///
/// // SAFETY: a test device has no peers.
/// let nic = unsafe { rdma_heap::attach_exposed(TestDevice::new(), Access::REMOTE_READ) }?;
/// let table = Arena::builder().build()?.alloc_zeroed(4096)?;
/// let descriptor = nic.descriptor(&table)?;
/// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_ok());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
///
/// # Errors
/// If `access` has no remote right, or the first region or an arena cannot be registered, most often for
/// [`Memlock`](ErrorKind::Memlock).
///
/// # Safety
/// One rkey reaches a whole registration, with the program's every secret and pointer in it. Peers must
/// read and write only memory that the program has set aside for that, while it is set aside.
pub unsafe fn attach_exposed<D: Device>(device: D, access: Access) -> Result<ExposedAttachment<D>, Error> {
    if !access.is_remote() {
        let text = format_args!("{access:?} gives peers nothing. Name a remote right, or call `attach`.");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let terms = Terms { access: access | Access::LOCAL_WRITE, lazy: false, for_library: false };
    // SAFETY: peers get `access` to whole registrations, and the caller answers for their touching only what is set
    // aside.
    unsafe { Attachment::new(start::heap_with_upkeep()?, device, terms) }.map(ExposedAttachment)
}

impl<B> ArenaBuilder<B> {
    /// Makes the arena, and takes and registers its reserve. A stable arena's pages are touched first, on many threads,
    /// unless there are devices and none of them pins.
    ///
    /// ```
    /// let arena = rdma_heap::Arena::builder().name("replies").limit(1 << 20).build()?;
    /// assert_eq!(arena.stats().limit, Some(1 << 20));
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the description contradicts itself, or the reserve cannot be had or registered. One that the machine or the
    /// cgroup has no room for gets [`OutOfMemory`](ErrorKind::OutOfMemory) before it is touched.
    pub fn build(self) -> Result<Arena<B>, Error> {
        self.build_in(start::heap_with_upkeep()?)
    }
}

/// The heap's statistics. It makes no system call, so a metrics scraper may call it often.
///
/// ```
/// #[global_allocator]
/// static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
///
/// fn main() {
///     let data = std::hint::black_box(vec![7u8; 1 << 20]);
///     assert!(rdma_heap::stats().in_use.current >= data.len());
/// }
/// ```
pub fn stats() -> Stats {
    stats::snapshot(Global::get())
}

/// Like [`stats`], after asking the kernel how much of the heap is on huge pages. That reads
/// `/proc/self/smaps`, which takes milliseconds in a large process.
///
/// ```
/// let _buffer = rdma_heap::Arena::builder().build()?.alloc_zeroed(4096)?;
/// assert_eq!(rdma_heap::stats().huge, None);
/// assert!(rdma_heap::measure_stats().huge.is_some());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub fn measure_stats() -> Stats {
    stats::measured_snapshot(Global::get())
}

/// Writes a heap profile of what is live now, which `rdma-heap profile` and `pprof` read. The program must have
/// been started with `RDMA_HEAP_PROFILE` set, since only then are allocations sampled.
///
/// ```
/// let path = std::env::temp_dir().join("after-setup.heap");
/// match rdma_heap::write_profile(&path) {
///     Ok(()) => assert!(path.exists()),
///     // This program was started without RDMA_HEAP_PROFILE.
///     Err(error) => assert_eq!(error.kind(), rdma_heap::ErrorKind::InvalidInput),
/// }
/// ```
///
/// # Errors
/// [`InvalidInput`](ErrorKind::InvalidInput) if nothing is being sampled, or if the file cannot be written, and then
/// with the [system's error](Error::raw_os_error). A file that was there already is then as it was.
pub fn write_profile(path: impl AsRef<Path>) -> Result<(), Error> {
    const OFF: &str =
        "no heap profile is being taken. Start the program with RDMA_HEAP_PROFILE set to a folder.";
    start::heap()?;
    if !watch::Mode::Profiling.is_on() {
        return Err(Error::fixed(ErrorKind::InvalidInput, OFF));
    }
    let path = path.as_ref();
    watch::write_profile(path).map_err(|error| {
        let text = format_args!("cannot write the heap profile {path:?}: {error}.");
        Error::new(ErrorKind::InvalidInput, text).with_errno(error.raw_os_error())
    })
}

/// Gives back now all the idle memory that may go, deregistering it first.
///
/// It empties every thread's cache and the arenas' caches. The first region and arenas' reserves stay.
///
/// ```
/// #[global_allocator]
/// static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
///
/// fn main() {
///     let burst = std::hint::black_box(vec![0u8; 256 << 20]);
///     let at_the_peak = rdma_heap::stats().committed.current;
///     drop(burst);
///     rdma_heap::trim();
///     assert!(rdma_heap::stats().committed.current < at_the_peak);
/// }
/// ```
pub fn trim() {
    crate::gpu::trim();
    if let Some(global) = Global::get() {
        upkeep::trim(global);
    }
}

/// Whether copying `value` to a new block, and freeing the old, would help sparse memory to go.
///
/// One live block keeps its whole registration pinned. So a cache that has evicted most of its values should
/// pass over the rest and copy those that this names. It works on the heap and on arenas, costs three loads,
/// and never blocks. For other memory, and while the heap is dense, it is `false`.
///
/// ```
/// # #[global_allocator]
/// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
/// fn compact(values: &mut [Vec<u8>]) {
///     for value in values {
///         if rdma_heap::should_move(&value[..]) {
///             *value = value.clone();
///         }
///     }
/// }
///
/// # fn main() {
/// let mut values = [vec![1, 2, 3]];
/// compact(&mut values);
/// assert!(!rdma_heap::should_move(&values[0][..]));
/// # }
/// ```
#[inline]
pub fn should_move<T: ?Sized>(value: *const T) -> bool {
    Global::get().is_some_and(|global| global.should_move(value.addr()))
}

/// The settings in force: the program's, as the `RDMA_HEAP_*` variables have changed them.
///
/// ```
/// let limit = rdma_heap::settings()?.get_limit().unwrap_or(1 << 30);
/// let sends = rdma_heap::Arena::builder().limit(limit / 4).build()?;
/// assert_eq!(sends.stats().limit, Some(limit / 4));
/// # Ok::<(), rdma_heap::Error>(())
/// ```
///
/// # Errors
/// If the kernel gave the heap no addresses.
pub fn settings() -> Result<Settings, Error> {
    Ok(start::heap()?.settings)
}

/// Whether every setting is in force. A program that depends on one, such as the base address,
/// should call this first.
///
/// ```
/// use rdma_heap::{RdmaHeap, Settings};
///
/// // A base must be a multiple of the heap's size.
/// #[global_allocator]
/// static HEAP: RdmaHeap = RdmaHeap::with(Settings::new().base(4096));
///
/// fn main() {
///     let error = rdma_heap::check_settings().unwrap_err();
///     assert!(error.to_string().contains("RDMA_HEAP_BASE"));
/// }
/// ```
///
/// # Errors
/// The lines that the heap printed about settings that it could not honour, or why there is no heap.
pub fn check_settings() -> Result<(), Error> {
    let global = start::heap()?;
    let Settings { initial, limit, numa_node, pages, .. } = global.settings;
    // Only mapping it shows whether these hold. Otherwise a program that has only arenas does without it.
    if initial.or(limit).is_some() || numa_node.is_some() || pages != Pages::Auto {
        global.first_region()?;
    }
    let problems: Vec<_> =
        notice::kept().filter(|(topic, _)| *topic == Topic::Setting).map(|(_, line)| line).collect();
    if problems.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::InvalidInput, problems.join("\n"))) }
}

/// The heap's first address, a multiple of [`size`]. Null if the kernel gave no addresses at all.
///
/// ```
/// assert!(rdma_heap::base().addr().is_multiple_of(rdma_heap::size()));
/// ```
#[inline]
pub fn base() -> *mut u8 {
    memory::pointer(start::heap().map_or(0, |global| global.space().base()))
}

/// The span of addresses that the heap may use, a power of two: 1 TiB on most machines.
///
/// ```
/// assert!(rdma_heap::size().is_power_of_two());
/// ```
#[inline]
pub fn size() -> usize {
    start::heap().map_or(0, |global| global.space().size())
}

/// How far `pointer` is from [`base`], if it is in the heap. An offset is as aligned as its address.
///
/// ```
/// let buffer = rdma_heap::Arena::builder().build()?.alloc_zeroed(4096)?;
/// let offset = rdma_heap::offset_of(buffer.as_ptr()).unwrap();
/// assert_eq!(rdma_heap::base().addr() + offset, buffer.as_ptr().addr());
///
/// let on_the_stack = 0u8;
/// assert_eq!(rdma_heap::offset_of(&on_the_stack), None);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[inline]
pub fn offset_of<T: ?Sized>(pointer: *const T) -> Option<usize> {
    Some(pointer.addr().wrapping_sub(base().addr())).filter(|&offset| offset < size())
}

/// The address `offset` bytes from [`base`], if that is in the heap. There may be no block there.
///
/// ```
/// let address = rdma_heap::at_offset(4096).unwrap();
/// assert_eq!(rdma_heap::offset_of(address.as_ptr()), Some(4096));
/// assert_eq!(rdma_heap::at_offset(rdma_heap::size()), None);
/// ```
#[inline]
pub fn at_offset(offset: usize) -> Option<NonNull<u8>> {
    NonNull::new(base().wrapping_add(offset)).filter(|_| offset < size())
}
