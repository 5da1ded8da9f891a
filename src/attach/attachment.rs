//! [`Attachment`], and its calls that find a key.
//!
//! A hit reads one slot and takes no lock. Everything else is out of line, behind `miss`.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::cover::Covered;
use super::lifetime::Attached;
use super::slot::Slot;
use super::terms::{Asker, Terms};
use super::{registry, workers};
use crate::device::ranges::DeviceRange;
use crate::device::verbs::Verbs;
use crate::device::{Device, Sink, Source};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::NoFork;
use crate::os::{Essential, SparseRef};
use crate::registrar::Registrar;
use crate::space::GRAIN;

/// A device with the heap registered on it. Made by [`attach`](crate::attach()).
///
/// Clones share the registrations, and dropping the last one deregisters everything. In a forked
/// child, every call on a parent's attachment fails with [`ErrorKind::Forked`].
///
/// ```
/// use rdma_heap::{RdmaHeap, testing::TestDevice};
///
/// #[global_allocator]
/// static HEAP: RdmaHeap = RdmaHeap::new();
///
/// fn main() -> Result<(), rdma_heap::Error> {
///     let nic = rdma_heap::attach(TestDevice::new())?; // With a NIC: `Verbs::open_best()?`.
///     let (request, reply) = (vec![1u8; 100], vec![2u8; 5000]);
///     assert_eq!(nic.locate(&request)?.lkey(), nic.locate(&reply)?.lkey());
///     assert_eq!(nic.device().registrations(), 1);
///     Ok(())
/// }
/// ```
pub struct Attachment<D: Device = Verbs> {
    /// Copies of what `attached` leads to, which save `locate` three dependent loads. The slots are borrowed
    /// from it, so their `'static` is true only while it lives.
    base: usize,
    slots: SparseRef<'static, Slot<D::Key>>,
    pub(super) attached: Arc<Attached<D>>,
}

impl<D: Device> Attachment<D> {
    /// Attaches a device, or joins its attachment on the same terms.
    ///
    /// # Safety
    /// If `terms` give remote access, the caller answers for what peers do with it.
    pub(crate) unsafe fn new(global: &'static Global, device: D, terms: Terms) -> Result<Self, Error> {
        let attached = Attached::find_or_make(global, device, terms)?;
        // SAFETY: the slots live as long as `attached`, which is kept beside them, and no borrow of them
        // leaves a method.
        let slots = unsafe { &*std::ptr::from_ref(&attached.table.slots) }.borrow();
        Ok(Self { base: global.space().base(), slots, attached })
    }

    /// The device. If one with the same [identity](Device::identity) was attached already, it is that one.
    pub fn device(&self) -> &D {
        self.registrar().device()
    }

    /// The segment for sending `data`, which may be any part of any block of the heap.
    ///
    /// In registered memory this is a table look-up: no lock and no system call. Otherwise the block is
    /// registered first, with up to 16 MiB of its neighbours or an eighth of what is pinned already.
    ///
    /// The key is valid for the whole block, for as long as the block and the attachment live. Only where the
    /// block is too large for the device or for `ulimit -l` does it cover just `data`.
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let data = vec![7u8; 4096];
    /// let source = nic.locate(&data[100..])?;
    /// assert_eq!((source.addr(), source.len()), (data[100..].as_ptr() as u64, 3996));
    ///
    /// let on_the_stack = [7u8; 64];
    /// assert_eq!(nic.locate(&on_the_stack).unwrap_err().kind(), rdma_heap::ErrorKind::NotInHeap);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`NotInHeap`](ErrorKind::NotInHeap) for a stack, static or foreign buffer, and whatever
    /// stopped the registration, such as [`Memlock`](ErrorKind::Memlock).
    #[inline]
    pub fn locate<'a, T: Copy>(&'a self, data: &'a [T]) -> Result<Source<'a, D::Key>, Error> {
        self.source(data, Asker::Locate)
    }

    /// The segment for receiving into `data`, which may be uninitialised. See [`locate`](Self::locate).
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let mut inbox = Vec::<u8>::with_capacity(4096);
    /// let sink = nic.locate_mut(inbox.spare_capacity_mut())?; // Post it, and `set_len` on completion.
    /// assert!(nic.device().check_sink(&sink).is_ok());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for `locate`.
    #[inline]
    pub fn locate_mut<'a, T: Copy>(&'a self, data: &'a mut [T]) -> Result<Sink<'a, D::Key>, Error> {
        self.sink(data, Asker::Locate)
    }

    /// Like [`locate`](Self::locate), for one value, such as a boxed header or a field of one.
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let (sequence, key) = (Box::new(7u64), String::from("user:42"));
    /// let parts = [nic.locate_value(&*sequence)?, nic.locate_str(&key)?];
    /// assert_eq!(parts.map(|part| part.len()), [8, 7]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for `locate`.
    #[inline]
    pub fn locate_value<'a, T: Copy>(&'a self, value: &'a T) -> Result<Source<'a, D::Key>, Error> {
        self.locate(std::slice::from_ref(value))
    }

    /// Like [`locate_mut`](Self::locate_mut), for one value.
    ///
    /// # Errors
    /// As for [`locate`](Self::locate).
    #[inline]
    pub fn locate_value_mut<'a, T: Copy>(&'a self, value: &'a mut T) -> Result<Sink<'a, D::Key>, Error> {
        self.locate_mut(std::slice::from_mut(value))
    }

    /// Like [`locate`](Self::locate), for the bytes of a `String`. A literal is not in the heap.
    ///
    /// # Errors
    /// As for `locate`.
    #[inline]
    pub fn locate_str<'a>(&'a self, text: &'a str) -> Result<Source<'a, D::Key>, Error> {
        self.locate(text.as_bytes())
    }

    /// Like [`locate`](Self::locate), but never registers, and so never blocks.
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// let nic = rdma_heap::attach_lazily(rdma_heap::testing::TestDevice::new())?;
    /// let data = vec![7u8; 4096];
    /// assert_eq!(nic.try_locate(&data).unwrap_err().kind(), rdma_heap::ErrorKind::NotRegistered);
    /// nic.locate(&data)?;
    /// assert!(nic.try_locate(&data).is_ok());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`NotRegistered`](ErrorKind::NotRegistered) where `locate` would have registered.
    #[inline]
    pub fn try_locate<'a, T: Copy>(&'a self, data: &'a [T]) -> Result<Source<'a, D::Key>, Error> {
        self.source(data, Asker::TryLocate)
    }

    /// Like [`locate_mut`](Self::locate_mut), but never registers, and so never blocks.
    ///
    /// # Errors
    /// As for [`try_locate`](Self::try_locate).
    #[inline]
    pub fn try_locate_mut<'a, T: Copy>(&'a self, data: &'a mut [T]) -> Result<Sink<'a, D::Key>, Error> {
        self.sink(data, Asker::TryLocate)
    }

    /// Like [`locate`](Self::locate), but another thread does any faulting and registering. It works on any
    /// runtime, and may be cancelled. In registered memory it is ready at once.
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let send = async {
    ///     let message = vec![7u8; 8 << 20];
    ///     let source = nic.locate_async(&message).await?;
    ///     assert!(nic.device().check_source(&source).is_ok());
    ///     Ok::<(), rdma_heap::Error>(())
    /// };
    /// # let mut task = std::pin::pin!(send);
    /// # let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    /// # while task.as_mut().poll(&mut context)?.is_pending() { std::thread::yield_now() }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for `locate`, and [`OutOfMemory`](ErrorKind::OutOfMemory) if no thread can be started.
    pub async fn locate_async<'a, T: Copy>(&'a self, data: &'a [T]) -> Result<Source<'a, D::Key>, Error> {
        let (address, len) = (data.as_ptr().expose_provenance(), size_of_val(data));
        // SAFETY: a slice does not wrap around, and this future borrows it, which keeps its block live.
        let key = unsafe { self.key_async(address, len) }.await?;
        Ok(Source::new(address, len, key))
    }

    /// Like [`locate_mut`](Self::locate_mut), in the manner of [`locate_async`](Self::locate_async).
    ///
    /// # Errors
    /// As for `locate_async`.
    pub async fn locate_mut_async<'a, T: Copy>(
        &'a self,
        data: &'a mut [T],
    ) -> Result<Sink<'a, D::Key>, Error> {
        let (address, len) = (data.as_mut_ptr().expose_provenance(), size_of_val(data));
        // SAFETY: a slice does not wrap around, and this future borrows it, which keeps its block live.
        let key = unsafe { self.key_async(address, len) }.await?;
        Ok(Sink::new(address, len, key))
    }

    /// The key for a range, after having a worker register it if need be.
    ///
    /// # Safety
    /// As for [`key`](Self::key), while the future is polled.
    async unsafe fn key_async(&self, address: usize, len: usize) -> Result<D::Key, Error> {
        // SAFETY: this runs within a poll, during which the caller keeps the block live.
        match unsafe { self.key(address, len, Asker::TryLocate) } {
            Err(error) if error.kind() == ErrorKind::NotRegistered => {
                workers::cover(&self.attached.table, address..address + len).await
            }
            known => known,
        }
    }

    #[inline(always)]
    fn source<'a, T>(&'a self, data: &'a [T], asker: Asker) -> Result<Source<'a, D::Key>, Error> {
        let (address, len) = (data.as_ptr().expose_provenance(), size_of_val(data));
        // SAFETY: a slice does not wrap around, and the borrow keeps its block live.
        let key = unsafe { self.key(address, len, asker) }?;
        Ok(Source::new(address, len, key))
    }

    #[inline(always)]
    fn sink<'a, T>(&'a self, data: &'a mut [T], asker: Asker) -> Result<Sink<'a, D::Key>, Error> {
        let (address, len) = (data.as_mut_ptr().expose_provenance(), size_of_val(data));
        // SAFETY: a slice does not wrap around, and the borrow keeps its block live.
        let key = unsafe { self.key(address, len, asker) }?;
        Ok(Sink::new(address, len, key))
    }

    /// The key for a range, after registering it if need be and the asker allows.
    ///
    /// # Safety
    /// The range does not wrap around. If it begins in the heap, it does so in a block that stays live.
    #[inline(always)]
    pub(crate) unsafe fn key(&self, address: usize, len: usize, asker: Asker) -> Result<D::Key, Error> {
        // SAFETY: the range does not wrap, and the caller keeps live any block that it begins in.
        match unsafe { self.known_key(address, len) } {
            Some(key) => Ok(key),
            None => self.miss(address, len, asker),
        }
    }

    /// The key for a range that is not empty, if it is in the table.
    ///
    /// # Safety
    /// As for [`key`](Self::key).
    #[inline(always)]
    pub(crate) unsafe fn known_key(&self, address: usize, len: usize) -> Option<D::Key> {
        if len == 0 {
            return None;
        }
        let offset = address.wrapping_sub(self.base);
        let slot = self.slots.get(offset / GRAIN)?;
        // SAFETY: only an address in the heap has a slot, so the caller keeps a block in this slot's grain.
        unsafe { slot.get((offset + (len - 1)) / GRAIN) }
    }

    #[cold]
    #[inline(never)]
    fn miss(&self, address: usize, len: usize, asker: Asker) -> Result<D::Key, Error> {
        self.registrar().check_process()?;
        if len == 0 {
            return Ok(D::Key::default());
        }
        Ok(self.cover(address..address + len, asker)?.key)
    }

    fn cover(&self, range: Range<usize>, asker: Asker) -> Result<Covered<D::Key>, Error> {
        const UNREGISTERED: &str =
            "this memory is not registered with this device yet. Call `locate`, or `reserve` ahead of time.";
        // Callers meet this in loops, where they fall back to the cache, so it takes no lock.
        if self.attached.table.global.tables.zone_at(range.start).is_none() {
            return Err(Error::not_in_heap(range.start, range.len(), false));
        }
        self.attached.table.cover(&range, asker)?.ok_or(Error::fixed(ErrorKind::NotRegistered, UNREGISTERED))
    }

    /// Registers `bytes` of free memory in one piece, growing the heap if need be, so that allocating and
    /// locating that much later makes no system call.
    ///
    /// What is in use already is registered too, if that is no more than `bytes`, or than 16 MiB. In a heap
    /// with more than that unregistered, small blocks may still come from the slabs that are there.
    ///
    /// The memory waits for its first use. After that, or on [`trim`](crate::trim), it goes back
    /// when empty like any other. For memory that stays, raise `RDMA_HEAP_INITIAL`.
    ///
    /// ```
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// nic.reserve(32 << 20)?;
    /// let registrations = nic.device().registrations();
    ///
    /// let frame = vec![0u8; 16 << 20];
    /// nic.locate(&frame)?;
    /// assert_eq!(nic.device().registrations(), registrations);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the heap cannot grow, or the memory cannot be registered.
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        self.attached.table.reserve(bytes)
    }

    /// The key for all of an arena on a GPU. It lasts as long as both do.
    pub(crate) fn key_of(&self, memory: &DeviceRange) -> Result<D::Key, Error> {
        memory.check_process()?;
        loop {
            match memory.key(self.serial()) {
                Some(key) => return Ok(key),
                None => registry::AnyTable::register_range(&*self.attached.table, memory, self.serial())?,
            }
        }
    }

    /// Ends idle registrations of every kind, and returns whether there were any.
    pub(crate) fn make_room(&self) -> bool {
        let _essential = Essential::begin();
        let _no_fork = NoFork::new();
        registry::make_room(self.attached.table.global)
    }

    pub(crate) fn registrar(&self) -> &Arc<Registrar<D>> {
        &self.attached.table.registrar
    }

    /// Whether peers may reach all that it registers.
    pub(crate) fn is_exposed(&self) -> bool {
        self.attached.table.terms.access.is_remote()
    }

    /// Tells this attachment from every other, past and future.
    pub(crate) fn serial(&self) -> u64 {
        self.attached.serial
    }
}

impl<D: Device> Clone for Attachment<D> {
    fn clone(&self) -> Self {
        Self { base: self.base, slots: self.slots, attached: self.attached.clone() }
    }
}

impl<D: Device> fmt::Debug for Attachment<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attachment").field("device", &self.registrar().name).finish_non_exhaustive()
    }
}
