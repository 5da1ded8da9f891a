//! The providers that libfabric offers on this machine, for the command line.

use std::ffi::{c_char, c_int};
use std::{io, iter, ptr};

use super::ffi::Info;
use crate::device::loader::Loader;
use crate::error::{Error, ErrorKind};

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const Info, *mut *const Info) -> c_int;

/// What `fi_getinfo` answers to a program that gives no hints. It heeds `FI_PROVIDER`.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The library's major and minor version.
    pub version: (u32, u32),
    /// In libfabric's order of choice.
    pub providers: Vec<Provider>,
}

/// A provider that has at least one domain here.
#[derive(Clone, Debug)]
pub struct Provider {
    /// Such as `tcp` or `verbs;ofi_rxm`.
    pub name: String,
    /// Such as `eth0` or `mlx5_0`.
    pub domains: Vec<String>,
}

impl Survey {
    /// Loads libfabric and asks it.
    ///
    /// # Errors
    /// [`NoLibrary`](ErrorKind::NoLibrary) if it is not installed. Having no provider is not an error.
    pub fn take() -> Result<Self, Error> {
        let install = "Install it: `apt install libfabric1` or `dnf install libfabric`";
        let library = Loader::open(c"libfabric.so.1", "libfabric", install)?;
        // SAFETY: each has the type that fabric.h gives it.
        let (version, get, free): (extern "C" fn() -> u32, GetInfo, unsafe extern "C" fn(*const Info)) = unsafe {
            (
                library.function(c"fi_version")?,
                library.function(c"fi_getinfo")?,
                library.function(c"fi_freeinfo")?,
            )
        };
        let (version, mut list) = (version(), ptr::null());
        let mut survey = Self { version: (version >> 16, version & 0xFFFF), providers: Vec::new() };
        // SAFETY: the node, the service and the hints may be null.
        match -unsafe { get(version, ptr::null(), ptr::null(), 0, ptr::null(), &mut list) } {
            // SAFETY: the list is libfabric's, and is freed after its last use.
            0 => unsafe {
                for info in iter::successors(list.as_ref(), |info| info.next.as_ref()) {
                    survey.add(info.names());
                }
                free(list);
            },
            libc::ENODATA => {}
            errno => {
                let cause = io::Error::from_raw_os_error(errno);
                let text = format_args!("fi_getinfo failed: {cause}. FI_LOG_LEVEL=warn may say why");
                return Err(Error::new(ErrorKind::Device, text));
            }
        }
        Ok(survey)
    }

    fn add(&mut self, [name, domain]: [String; 2]) {
        match self.providers.iter_mut().find(|provider| provider.name == name) {
            Some(provider) if provider.domains.contains(&domain) => {}
            Some(provider) => provider.domains.push(domain),
            None => self.providers.push(Provider { name, domains: vec![domain] }),
        }
    }

    /// The first provider's name, if it runs on the kernel's sockets and so uses no RDMA.
    pub fn first_choice_is_sockets(&self) -> Option<&str> {
        let name = self.providers.first()?.name.as_str();
        matches!(name.split(';').next(), Some("tcp" | "sockets" | "udp" | "net")).then_some(name)
    }
}
