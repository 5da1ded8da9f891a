//! The devices that libibverbs offers, and the reason when the one that was wanted is not among them.
//!
//! The library leaves out, without a word, any device that it cannot drive. The kernel's own list in
//! `/sys` tells those cases apart.

use std::path::Path;
use std::{fs, io, slice};

use super::context::{Context, name_of};
use super::library::Library;
use super::{ffi, sysfs};
use crate::error::{Error, ErrorKind};

pub(super) struct List {
    library: &'static Library,
    devices: *mut *mut ffi::Device,
    len: usize,
}

impl List {
    pub(super) fn new() -> Result<Self, Error> {
        let (library, mut len) = (Library::get()?, 0);
        // SAFETY: writes one integer. It gives null where the kernel has no RDMA at all.
        let devices = unsafe { (library.get_device_list)(&mut len) };
        Ok(Self { library, devices, len: if devices.is_null() { 0 } else { len as usize } })
    }

    /// The devices that the library can drive, with their names.
    fn offered(&self) -> impl Iterator<Item = (String, *mut ffi::Device)> {
        let devices = match self.len {
            0 => &[],
            // SAFETY: the library's array is this long, and it and its devices last until we free it.
            len => unsafe { slice::from_raw_parts(self.devices, len) },
        };
        // SAFETY: each device in the array is alive until the list is freed, and `self` is borrowed until then.
        devices.iter().map(|&device| (unsafe { name_of(device) }, device))
    }

    /// Every device that the library or the kernel knows, in order of name. Never empty.
    pub(super) fn names(&self) -> Result<Vec<String>, Error> {
        let mut names = sysfs::devices();
        names.extend(self.offered().map(|(name, _)| name));
        // By length first, so that mlx5_2 comes before mlx5_10.
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names.dedup();
        if names.is_empty() {
            return Err(Error::fixed(
                ErrorKind::NoDevice,
                "this machine has no RDMA device (/sys/class/infiniband is empty or missing). Load the NIC's \
                 driver, or make a software device with `modprobe rdma_rxe && rdma link add rxe0 type rxe \
                 netdev eth0`",
            ));
        }
        Ok(names)
    }

    /// Whether the library offers a device of this name, and it is iWARP.
    #[cfg(feature = "libfabric")]
    pub(super) fn is_iwarp(&self, name: &str) -> bool {
        // SAFETY: each device is alive until the list is freed.
        self.offered()
            .any(|(it, device)| it == name && unsafe { (*device).transport_type } == ffi::IBV_TRANSPORT_IWARP)
    }

    /// Opens the device of this name, or says why there is none.
    pub(super) fn open(&self, name: &str) -> Result<Context, Error> {
        if let Some((_, device)) = self.offered().find(|(offered, _)| offered == name) {
            // SAFETY: the device is from this list, which is still alive.
            return unsafe { Context::open(self.library, device) }.map_err(|error| not_opened(name, &error));
        }
        let names = self.names()?;
        if names.iter().any(|known| known == name) {
            return Err(not_offered(name));
        }
        let message = format_args!("no RDMA device is named {name:?}; this machine has {}", names.join(", "));
        Err(Error::new(ErrorKind::NoDevice, message))
    }

    /// Those of [`names`](Self::names) that may be chosen for a program. Never empty: if none can carry data,
    /// it has them all, so that opening them gives the reason.
    pub(super) fn data_devices(&self) -> Result<Vec<String>, Error> {
        let (data, management): (Vec<_>, _) =
            self.names()?.into_iter().partition(|name| !is_management(name));
        Ok(if data.is_empty() { management } else { data })
    }

    /// Opens a device if it has a port up.
    pub(super) fn open_active(&self, name: &str) -> Result<Context, Error> {
        let context = self.open(name)?;
        context.active_port()?;
        Ok(context)
    }

    /// Opens the first of these that has a port up. There must be at least one name.
    pub(super) fn open_first_active<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<Context, Error> {
        let mut refusals = Vec::new();
        for name in names {
            match self.open_active(name) {
                Ok(context) => return Ok(context),
                Err(refusal) => refusals.push(refusal),
            }
        }
        // One device of each kind of trouble, since a node may have dozens that share one cause.
        refusals.dedup_by_key(|refusal| refusal.kind());
        let reasons: Vec<_> = refusals.iter().map(Error::to_string).collect();
        Err(Error::new(refusals[0].kind(), reasons.join(". Also, ")).with_errno(refusals[0].raw_os_error()))
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if !self.devices.is_null() {
            // SAFETY: ours to free. Devices that were opened outlive it.
            unsafe { (self.library.free_device_list)(self.devices) };
        }
    }
}

/// Whether the device is there only to manage the fabric, as a ConnectX-8's `smi` devices are. Linux gives those
/// no uverbs file. UCX has met them in libibverbs' list all the same, so their usual names count too.
pub fn is_management(name: &str) -> bool {
    name.strip_prefix("smi").is_some_and(|number| number.parse::<u32>().is_ok())
        || sysfs::uverbs_is_loaded() && sysfs::uverbs_file(name).is_none()
}

/// Why the library passed over a device that the kernel has.
fn not_offered(name: &str) -> Error {
    match sysfs::uverbs_file(name) {
        None if is_management(name) => Error::new(
            ErrorKind::NoDevice,
            format_args!(
                "{name} carries no program's data: like the smi devices that manage a ConnectX-8's ports, it has \
                 no uverbs file. Choose a device that `ibv_devices` lists"
            ),
        ),
        None => Error::new(
            ErrorKind::NoDevice,
            format_args!(
                "the kernel has {name}, but does not offer it to programs. Run `modprobe ib_uverbs`"
            ),
        ),
        Some(node) if !Path::new(&node).exists() => Error::new(
            ErrorKind::NoDevice,
            format_args!(
                "the kernel has {name}, but {node} is missing. Give a container the device with \
                 `--device /dev/infiniband`"
            ),
        ),
        Some(_) => Error::new(
            ErrorKind::NoProvider,
            format_args!(
                "the kernel has {name}, but libibverbs has no provider for it. Install one that matches the \
                 library: `apt install ibverbs-providers`, or the vendor's package"
            ),
        ),
    }
}

/// Why a device that the library offers could not be opened.
fn not_opened(name: &str, error: &io::Error) -> Error {
    let node = sysfs::uverbs_file(name).unwrap_or_else(|| "its file in /dev/infiniband".into());
    // The library may try other things after the `open` that failed, so its errno is not the last word.
    let denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    let own = fs::File::options().read(true).write(true).open(&node).err();
    match own.as_ref().into_iter().chain([error]).find(|error| denied(error)) {
        Some(error) => Error::new(
            ErrorKind::PermissionDenied,
            format_args!(
                "this user may not open {name}: {error}. It needs to read and write {node}: join the group \
                 that owns it, install rdma-core's udev rules, or give a container `--device /dev/infiniband`"
            ),
        )
        .with_errno(error.raw_os_error()),
        None => super::refused(name, "be opened", error),
    }
}
