//! [`DeviceMemory`]: some vendor's memory, as an arena takes it.

use std::fmt;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use crate::device::ranges::Exported;
use crate::error::{Error, ErrorKind};
use crate::os::pages;
use crate::pool::UNIT;
use crate::size::Size;

/// The tree of free extents numbers its units in 32 bits.
const MOST_BYTES: usize = u32::MAX as usize * UNIT;

pub(super) type Clear = dyn Fn(u64, usize) -> Result<(), Error> + Send + Sync;

/// Memory of a GPU or an accelerator from any vendor, for [`build_over`](crate::ArenaBuilder::build_over).
///
/// ```no_run
/// # fn from_the_vendor() -> (usize, std::os::fd::OwnedFd, u64, ()) { panic!("this example is only compiled") }
/// use rdma_heap::{Arena, DeviceMemory};
///
/// let (address, dma_buf, offset, allocation) = from_the_vendor();
/// // SAFETY: the driver gave this address and this dma-buf for 1 GiB, which lasts as long as `allocation`.
/// let memory = unsafe { DeviceMemory::new(address, 1 << 30, Some((dma_buf, offset)), allocation) }?;
/// let arena = Arena::builder().build_over(memory)?;
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct DeviceMemory {
    pub(super) range: Range<usize>,
    pub(super) dma_buf: Option<Exported>,
    pub(super) clear: Option<Box<Clear>>,
    /// It is only ever dropped. The lock makes it `Sync`.
    _owner: Mutex<Box<dyn Send>>,
}

impl DeviceMemory {
    /// Describes `len` bytes at `address`. `dma_buf` is a descriptor of them and their offset in it. Without one, a
    /// NIC needs a peer memory module, such as `nvidia-peermem`.
    ///
    /// `owner` keeps the memory. It is dropped once no NIC can reach that, on any thread, and never in a forked child.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the address, the length or the offset is not in whole pages, or
    /// the dma-buf is too short.
    ///
    /// # Safety
    /// Until `owner` is dropped, these addresses mean that memory and no other in this process, as a vendor's
    /// driver arranges. The dma-buf is of the same memory, and nothing but the arena hands any of it out.
    pub unsafe fn new(
        address: usize,
        len: usize,
        dma_buf: Option<(OwnedFd, u64)>,
        owner: impl Send + 'static,
    ) -> Result<Self, Error> {
        if let Err(problem) = check(address, len, dma_buf.as_ref()) {
            let text = format_args!("{len} bytes at {address:#x} cannot be a device's memory: {problem}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let dma_buf = dma_buf.map(|(file, offset)| (Arc::new(file), offset));
        Ok(Self { range: address..address + len, dma_buf, clear: None, _owner: Mutex::new(Box::new(owner)) })
    }

    /// Gives it a function that sets the bytes at an address, of a length, to zero, and returns when that is done. An
    /// arena that peers can reach needs one, so that no buffer shows them what its last owner left.
    #[must_use]
    pub fn cleared_by(self, clear: impl Fn(u64, usize) -> Result<(), Error> + Send + Sync + 'static) -> Self {
        Self { clear: Some(Box::new(clear)), ..self }
    }
}

/// Says what is wrong with a description, if anything is.
fn check(address: usize, len: usize, dma_buf: Option<&(OwnedFd, u64)>) -> Result<(), String> {
    let (page, offset) = (pages::base_size(), dma_buf.map_or(0, |it| it.1));
    let end = address.checked_add(len).filter(|_| address != 0 && (1..=MOST_BYTES).contains(&len));
    let end = end.ok_or("the address must not be null, and the length must be above 0 and below 16 TiB.")?;
    // The kernel wants a region's address and its offset in the dma-buf to be equally far into a page.
    if [address, len, offset as usize].iter().any(|it| !it.is_multiple_of(page)) {
        return Err(format!("the address, the length and the dma-buf's offset must be multiples of {page}."));
    }
    let space = crate::global::Global::get().map(|global| global.space());
    if space.is_some_and(|space| address < space.base() + space.size() && space.base() < end) {
        return Err("those addresses are the heap's.".into());
    }
    let Some((file, _)) = dma_buf else { return Ok(()) };
    // SAFETY: it takes no pointer. This is how a dma-buf tells its size.
    match u64::try_from(unsafe { libc::lseek(file.as_raw_fd(), 0, libc::SEEK_END) }) {
        Err(_) => Err("the descriptor is not a dma-buf.".into()),
        Ok(size) if size.saturating_sub(offset) < len as u64 => {
            Err(format!("the dma-buf has only {}, and the offset is {offset}.", Size(size as usize)))
        }
        Ok(_) => Ok(()),
    }
}

impl fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device memory at {:#x?}", self.range)
    }
}
