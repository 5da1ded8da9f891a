//! Memory that only a device can touch: telling it from the host's, and the keys of the arenas that are made of it.
//!
//! Such memory has addresses of its own in the process, so a range says what it is. Every registration asks
//! [`export`], and so grants and guards reach a GPU's memory with no code of their own.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use super::{Access, Device, DmaBuf};
use crate::error::{Error, ErrorKind};
use crate::os::Essential;
use crate::os::fork::{NoFork, Process};

/// A dma-buf, and where in it some memory begins.
pub(crate) type Exported = (Arc<OwnedFd>, u64);

/// Whose memory a range is.
pub(crate) enum Kind {
    Host,
    Device(Option<Exported>),
}

impl Kind {
    /// Makes the device's call for memory of this kind.
    ///
    /// # Safety
    /// As for that call. `self` is what [`export`] gave for `memory`.
    pub(crate) unsafe fn register<D: Device>(
        &self,
        device: &D,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(D::Key, D::Registration)> {
        let Self::Device(exported) = self else {
            // SAFETY: the caller's promises are this call's.
            return unsafe { device.register(memory, access) };
        };
        let dma_buf = exported.as_ref().map(|(file, offset)| DmaBuf { fd: file.as_fd(), offset: *offset });
        // SAFETY: the memory is a device's, and the dma-buf is of it.
        unsafe { device.register_device_memory(memory, dma_buf, access) }
    }
}

/// A registration on a device of any type.
pub(crate) trait AnyRegistration: Send + Sync {
    fn key(&self) -> &dyn Any;
    fn end(&mut self) -> Result<(), Error>;
}

/// The memory of one arena on a device, which has at most one registration on each attachment.
pub(crate) struct DeviceRange {
    pub(crate) range: Range<usize>,
    dma_buf: Option<Exported>,
    /// What the peers of each attachment that was named may do, by its serial number.
    pub(crate) named: Arc<[(u64, Access)]>,
    /// By the attachment's serial number.
    keys: RwLock<Vec<(u64, Box<dyn AnyRegistration>)>>,
    /// Held while a key is made or ended, so that a look-up never waits for a device. It says whether one has
    /// refused to let go.
    is_stuck: Mutex<bool>,
    process: Process,
}

/// Taken only under a `NoFork`.
static RANGES: RwLock<Vec<Arc<DeviceRange>>> = RwLock::new(Vec::new());
/// Relaxed: whoever has an address in a range was given it after the range was listed.
static WAS_USED: AtomicBool = AtomicBool::new(false);

fn with_ranges<T: Default>(look: impl FnOnce(&[Arc<DeviceRange>]) -> T) -> T {
    if !WAS_USED.load(Relaxed) {
        return T::default();
    }
    let _no_fork = NoFork::new();
    look(&RANGES.read().unwrap_or_else(PoisonError::into_inner))
}

/// The arena's memory that `range` is in, if it touches any.
pub(crate) fn find(range: &Range<usize>) -> Result<Option<Arc<DeviceRange>>, Error> {
    let found = with_ranges(|all| all.iter().find(|it| it.touches(range)).cloned());
    let Some(found) = found else { return Ok(None) };
    found.check_process()?;
    if range.start < found.range.start || found.range.end < range.end {
        let text = format_args!(
            "{range:#x?} is only partly inside the arena on a GPU at {:#x?}. Check the pointer and the length.",
            found.range
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(Some(found))
}

/// Finds out whose memory a range is, and makes a device's ready to be registered.
pub(crate) fn export(range: &Range<usize>) -> Result<Kind, Error> {
    if let Some(whole) = find(range)? {
        let inside = (range.start - whole.range.start) as u64;
        return Ok(Kind::Device(whole.dma_buf.clone().map(|(file, offset)| (file, offset + inside))));
    }
    #[cfg(feature = "cuda")]
    if let Some(buffer) = super::cuda::foreign::Buffer::at(range)? {
        return Ok(Kind::Device(buffer.export()?.map(|(file, offset)| (Arc::new(file), offset))));
    }
    Ok(Kind::Host)
}

/// Ends the keys of an attachment that is being detached.
pub(crate) fn detach(serial: u64) -> Result<(), Error> {
    let all = with_ranges(<[_]>::to_vec);
    let ours = all.iter().filter(|it| it.process.is_current());
    ours.map(|it| it.end_keys(|other| other == serial)).fold(Ok(()), Result::and)
}

impl DeviceRange {
    /// Lists a range. Its owner must [close](Self::close) it.
    ///
    /// # Safety
    /// The addresses are those of a device's memory, as is the dma-buf, and stay so until `close` returns `true`.
    /// The peers of those that are `named` may be given their rights.
    pub(crate) unsafe fn open(
        range: Range<usize>,
        dma_buf: Option<Exported>,
        named: Arc<[(u64, Access)]>,
    ) -> Result<Arc<Self>, Error> {
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        let mut all = RANGES.write().unwrap_or_else(PoisonError::into_inner);
        if all.iter().any(|other| other.touches(&range)) {
            let text =
                format_args!("some of {range:#x?} is another arena's already. Give each its own part.");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let (keys, is_stuck) = Default::default();
        let this = Arc::new(Self { range, dma_buf, named, keys, is_stuck, process: Process::current() });
        all.push(this.clone());
        WAS_USED.store(true, Relaxed);
        Ok(this)
    }

    fn touches(&self, range: &Range<usize>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }

    /// Fails in a forked child, where the locks may belong to threads that are gone.
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str = "this arena on a GPU belongs to the parent of this forked process. Fork before \
                              using the GPU, or exec.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// The rights that it is registered with on an attachment.
    pub(crate) fn rights_on(&self, serial: u64) -> Access {
        let named = self.named.iter().find(|name| name.0 == serial);
        named.map_or(Access::LOCAL_READ, |name| name.1) | Access::LOCAL_WRITE
    }

    /// Its key on an attachment, if it has one yet.
    pub(crate) fn key<K: Copy + 'static>(&self, serial: u64) -> Option<K> {
        let keys = self.keys.read().unwrap_or_else(PoisonError::into_inner);
        keys.iter().find(|it| it.0 == serial)?.1.key().downcast_ref().copied()
    }

    /// Has `register` make its key on an attachment, unless it has one. The memory stays until that has ended.
    pub(crate) fn register_once(
        &self,
        serial: u64,
        register: impl FnOnce(Range<usize>, Access) -> Result<Box<dyn AnyRegistration>, Error>,
    ) -> Result<(), Error> {
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        let _turn = self.is_stuck.lock().unwrap_or_else(PoisonError::into_inner);
        if self.keys.read().unwrap_or_else(PoisonError::into_inner).iter().all(|it| it.0 != serial) {
            let registration = register(self.range.clone(), self.rights_on(serial))?;
            self.keys.write().unwrap_or_else(PoisonError::into_inner).push((serial, registration));
        }
        Ok(())
    }

    /// Ends the keys on the attachments that are `chosen`, and gives the first refusal.
    fn end_keys(&self, chosen: impl Fn(u64) -> bool) -> Result<(), Error> {
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        let mut is_stuck = self.is_stuck.lock().unwrap_or_else(PoisonError::into_inner);
        let mut keys = self.keys.write().unwrap_or_else(PoisonError::into_inner);
        let ending: Vec<_> = keys.extract_if(.., |it| chosen(it.0)).collect();
        drop(keys);
        let ended = ending.into_iter().map(|mut it| it.1.end()).fold(Ok(()), Result::and);
        *is_stuck |= ended.is_err();
        ended
    }

    /// Ends every key. Returns whether the memory may be freed, which it may not if any device could still reach it.
    pub(crate) fn close(&self) -> bool {
        if !self.process.is_current() {
            return false;
        }
        if let Err(error) = self.end_keys(|_| true) {
            crate::os::notice::once!(Other, "{error}");
        }
        let _no_fork = NoFork::new();
        RANGES.write().unwrap_or_else(PoisonError::into_inner).retain(|it| !std::ptr::eq(&**it, self));
        self.is_stuck.lock().is_ok_and(|is_stuck| !*is_stuck)
    }
}
