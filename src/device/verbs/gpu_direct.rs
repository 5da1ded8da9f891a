//! Registering a GPU's memory: by its dma-buf, or else by its address, which needs a peer memory module.

use std::ffi::c_uint;
use std::ptr::NonNull;

use super::{Registration, Undo, Verbs, ffi, sysfs};
use crate::device::{Access, Device, DmaBuf, Keys};
use crate::error::{Error, ErrorKind};
use crate::size::Size;

/// How a NIC was given a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// By `ibv_reg_dmabuf_mr`.
    DmaBuf,
    /// By `ibv_reg_mr`, through a module such as `nvidia-peermem`.
    Address,
}

impl Verbs {
    /// Tries each way in turn. No attribute of a NIC says which it has.
    ///
    /// # Safety
    /// As for [`Device::register_device_memory`].
    pub(crate) unsafe fn register_either_way(
        &self,
        memory: NonNull<[u8]>,
        dma_buf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> Result<(Keys, Registration, Way), Error> {
        self.domain.check_process()?;
        // A dma-buf takes no other option. On demand, an address would be accepted now, and fail at each transfer.
        let flags: c_uint = access.ibv_bits() | self.options & ffi::IBV_ACCESS_RELAXED_ORDERING;
        let found = |(keys, region), way| (keys, Registration(Undo::Region(region, keys)), way);
        // SAFETY: the dma-buf is of this memory, to which the caller may grant `access`.
        let by_dma_buf = match dma_buf.map(|it| unsafe { self.domain.register_dma_buf(memory, it, flags) }) {
            Some(Ok(registered)) => return Ok(found(registered, Way::DmaBuf)),
            Some(Err(error)) => Some(error),
            None => None,
        };
        // SAFETY: the addresses mean this memory and no other, and the caller may grant `access`.
        let by_address = match unsafe { self.domain.register(memory, flags) } {
            Ok(registered) => return Ok(found(registered, Way::Address)),
            Err(error) => error,
        };
        let is_full =
            by_dma_buf.iter().chain([&by_address]).any(|it| it.raw_os_error() == Some(libc::ENOMEM));
        let fix = if is_full {
            "The GPU's BAR1 window may be full (`nvidia-smi -q -d MEMORY`). Register less, or enable resizable BAR."
        } else if sysfs::is_software(self.name()) {
            "A software device cannot reach a GPU. Copy through an arena on the host."
        } else {
            "A dma-buf needs Linux 5.12, rdma-core 34 and NVIDIA's open kernel modules, and an address needs \
             `modprobe nvidia-peermem`. Either needs room in the GPU's BAR1. See `rdma-heap doctor`."
        };
        let text = format!(
            "{} cannot register {} of a GPU's memory, by dma-buf ({}) or by address ({by_address}). {fix}",
            self.name(),
            Size(memory.len()),
            by_dma_buf.map_or("its driver made none".into(), |error| error.to_string())
        );
        let (kind, errno) = if is_full {
            (ErrorKind::Device, libc::ENOMEM)
        } else {
            (ErrorKind::Unsupported, libc::EOPNOTSUPP)
        };
        Err(Error::new(kind, text).with_raw_os_error(errno))
    }
}
