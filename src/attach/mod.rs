//! One device's keys for every region of the heap.
//!
//! A region is registered at most once on an attachment, and its key stays in a table until the
//! region is empty and released. So a look-up is three loads, and its answer is never stale.

mod handle;
mod ledger;
pub(crate) mod prefault;
mod refusal;
mod registrar;
mod registry;
mod slot;

use std::alloc::Layout;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) use prefault::populate;
pub(crate) use registrar::{Counters, Registrar, Registration, TOTALS};
pub(crate) use registry::{Audience, Session, Terms, for_each_device, is_exposed_lazily, watch_forks};

use crate::Verbs;
use crate::device::{Device, Sink, Source};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::pool::Fit;
use crate::size::Size;
use crate::space::{Purpose, RegionMap};
use handle::Handle;
use registry::Member;
use slot::Slot;

/// A device with the heap registered on it. Made by [`attach`](crate::attach).
///
/// Clones share the registrations, and dropping the last one deregisters everything. In a forked
/// child, every call on a parent's attachment fails with [`ErrorKind::Forked`].
pub struct Attachment<D: Device = Verbs> {
    /// Copies of what `handle` leads to, which save `locate` two dependent loads.
    map: RegionMap,
    slots: NonNull<Slot<D::Key>>,
    handle: Arc<Handle<D>>,
}

// SAFETY: `slots` points into the handle, which is `Send + Sync`.
unsafe impl<D: Device> Send for Attachment<D> {}
// SAFETY: as above.
unsafe impl<D: Device> Sync for Attachment<D> {}

impl<D: Device> Attachment<D> {
    /// # Safety
    /// If `terms` give remote access, the caller answers for what peers do with it.
    pub(crate) unsafe fn new(global: &'static Global, device: D, terms: Terms) -> Result<Self, Error> {
        let handle = Handle::find_or_make(global, device, terms)?;
        let slots = NonNull::from(handle.ledger.slots.as_slice()).cast();
        Ok(Self { map: global.space().map(), slots, handle })
    }

    /// The device. If one with the same [identity](Device::identity) was attached already, it is that one.
    pub fn device(&self) -> &D {
        self.registrar().device()
    }

    /// The segment for sending `data`, which may be any part of any block of the heap.
    ///
    /// In a registered region this is a table look-up: no lock and no system call. Otherwise the
    /// region is registered first, once.
    ///
    /// # Errors
    /// [`NotInHeap`](ErrorKind::NotInHeap) for a stack, static or foreign buffer, and whatever
    /// stopped the registration, such as [`Memlock`](ErrorKind::Memlock).
    #[inline]
    pub fn locate<'a, T: Copy>(&'a self, data: &'a [T]) -> Result<Source<'a, D::Key>, Error> {
        self.source(data, true)
    }

    /// The segment for receiving into `data`, which may be uninitialised. See [`locate`](Self::locate).
    ///
    /// # Errors
    /// As for `locate`.
    #[inline]
    pub fn locate_mut<'a, T: Copy>(&'a self, data: &'a mut [T]) -> Result<Sink<'a, D::Key>, Error> {
        self.sink(data, true)
    }

    /// Like [`locate`](Self::locate), but never registers, and so never blocks.
    ///
    /// # Errors
    /// [`NotRegistered`](ErrorKind::NotRegistered) where `locate` would have registered.
    #[inline]
    pub fn try_locate<'a, T: Copy>(&'a self, data: &'a [T]) -> Result<Source<'a, D::Key>, Error> {
        self.source(data, false)
    }

    /// Like [`locate_mut`](Self::locate_mut), but never registers, and so never blocks.
    ///
    /// # Errors
    /// As for [`try_locate`](Self::try_locate).
    #[inline]
    pub fn try_locate_mut<'a, T: Copy>(&'a self, data: &'a mut [T]) -> Result<Sink<'a, D::Key>, Error> {
        self.sink(data, false)
    }

    #[inline(always)]
    fn source<'a, T>(&'a self, data: &'a [T], register: bool) -> Result<Source<'a, D::Key>, Error> {
        let (address, len) = (data.as_ptr().expose_provenance(), size_of_val(data));
        // SAFETY: the borrow keeps the block alive.
        Ok(Source::new(address, len, unsafe { self.key(address, len, register) }?))
    }

    #[inline(always)]
    fn sink<'a, T>(&'a self, data: &'a mut [T], register: bool) -> Result<Sink<'a, D::Key>, Error> {
        let (address, len) = (data.as_mut_ptr().expose_provenance(), size_of_val(data));
        // SAFETY: the borrow keeps the block alive.
        Ok(Sink::new(address, len, unsafe { self.key(address, len, register) }?))
    }

    /// The key for a range, after registering its region if need be and `register` allows.
    ///
    /// # Safety
    /// The range does not wrap around. If it begins in the heap, it does so in a block that stays live.
    #[inline(always)]
    pub(crate) unsafe fn key(&self, address: usize, len: usize, register: bool) -> Result<D::Key, Error> {
        // SAFETY: the caller's promise.
        match unsafe { self.known_key(address, len) } {
            Some(key) => Ok(key),
            // SAFETY: the caller's promise.
            None => unsafe { self.miss(address, len, register) },
        }
    }

    /// The key for a range that is not empty, if its region is registered.
    ///
    /// # Safety
    /// As for [`key`](Self::key).
    #[inline(always)]
    pub(crate) unsafe fn known_key(&self, address: usize, len: usize) -> Option<D::Key> {
        if len == 0 {
            return None;
        }
        let (first, last) = (self.map.grain(address), self.map.grain(address + len - 1));
        // SAFETY: there is a slot for every region number, and the caller keeps a block in the region.
        unsafe { self.slots.add(self.map.number_at(address)).as_ref().get(first, last) }
    }

    #[cold]
    #[inline(never)]
    unsafe fn miss(&self, address: usize, len: usize, register: bool) -> Result<D::Key, Error> {
        const UNREGISTERED: &str = "this memory's region is not registered with this device yet. Call `locate`, or \
                                    `reserve` ahead of time.";
        const UNNAMED: &str = "this memory is in an arena that is exposed on other attachments only. Name this one \
                               too, with `expose`, when you build the arena.";
        let Handle { global, ledger, terms, .. } = &*self.handle;
        ledger.registrar.check_process()?;
        if len == 0 {
            return Ok(D::Key::default());
        }
        let range = address..address + len;
        let outside = || refusal::not_in_a_region(range.clone(), global.space());
        let region = global.space().region_holding(&range).ok_or_else(outside)?;
        if !register {
            return Err(Error::fixed(ErrorKind::NotRegistered, UNREGISTERED));
        }
        let session = Session::enter()?;
        if !terms.lazy && session.is_exposed(region) {
            return Err(Error::fixed(ErrorKind::NotRegistered, UNNAMED));
        }
        global.pool.isolate(address);
        ledger.admit(&session, global.space().pin(&range).ok_or_else(outside)?, terms.access)?;
        // SAFETY: the caller's promise.
        unsafe { self.known_key(address, len) }.ok_or_else(outside)
    }

    /// Grows the heap until `bytes` are free in one piece, and registers all of it, so that
    /// allocating and locating that much later makes no system call.
    ///
    /// The memory waits for its first use. After that, or on [`trim`](crate::trim), it goes back
    /// when empty like any other. For memory that stays, raise `RDMA_HEAP_INITIAL`.
    ///
    /// # Errors
    /// If the heap cannot grow, or a region cannot be registered.
    pub fn reserve(&self, bytes: usize) -> Result<(), Error> {
        let Handle { global, ledger, terms, .. } = &*self.handle;
        ledger.registrar.check_process()?;
        let layout = Layout::from_size_align(bytes, 1).map_err(|_| {
            Error::new(ErrorKind::InvalidInput, format_args!("{} is more than can be reserved.", Size(bytes)))
        })?;
        let session = Session::enter()?;
        if bytes != 0 {
            global.reserve(Fit::block(layout))?;
        }
        // Pin first: until then, a region may be released and its number used again.
        let pins = global
            .space()
            .regions()
            .filter(|region| region.purpose() == Purpose::Global)
            .filter_map(|region| region.pin());
        pins.filter(|pin| pin.region().purpose() == Purpose::Global)
            .try_for_each(|pin| ledger.admit(&session, pin, terms.access))
    }

    /// Drops this handle. If it is the last, deregisters everything and reports what a drop cannot.
    ///
    /// # Errors
    /// If the device refuses to deregister. That memory is then never released.
    pub fn detach(self) -> Result<(), Error> {
        Arc::into_inner(self.handle).map_or(Ok(()), |handle| handle.close())
    }

    pub(crate) fn registrar(&self) -> &Arc<Registrar<D>> {
        &self.handle.ledger.registrar
    }

    /// Tells this attachment from every other, past and future.
    pub(crate) fn serial(&self) -> u64 {
        self.handle.serial
    }
}

impl<D: Device> Clone for Attachment<D> {
    fn clone(&self) -> Self {
        Self { map: self.map, slots: self.slots, handle: self.handle.clone() }
    }
}

impl<D: Device> fmt::Debug for Attachment<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attachment").field("device", &self.registrar().name).finish_non_exhaustive()
    }
}
