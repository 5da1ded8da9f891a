//! The parts of libfabric's ABI that we use, under their names in `rdma/fabric.h` and `rdma/fi_domain.h`.
//!
//! Its structures only ever grow at the end, so each stops at the last field that we need. The one
//! that we make is passed in a `Padded`. A test holds every offset and constant against the headers, but
//! for those of a later libfabric than Debian's.

use std::ffi::{CStr, c_char, c_int, c_void};

pub const FI_READ: u64 = 1 << 8;
pub const FI_WRITE: u64 = 1 << 9;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_REMOTE_READ: u64 = 1 << 12;
pub const FI_REMOTE_WRITE: u64 = 1 << 13;

pub const FI_LOCAL_MR: u64 = 1 << 55;

pub const FI_MR_BASIC: c_int = 1 << 0;
pub const FI_MR_SCALABLE: c_int = 1 << 1;
pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_RAW: c_int = 1 << 3;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_MMU_NOTIFY: c_int = 1 << 7;
pub const FI_MR_RMA_EVENT: c_int = 1 << 8;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;
pub const FI_MR_HMEM: c_int = 1 << 10;
pub const FI_MR_COLLECTIVE: c_int = 1 << 11;
/// New after libfabric 2.6.
pub const FI_MR_XPU_DESC: c_int = 1 << 12;

pub const FI_CLASS_DOMAIN: usize = 2;
pub const FI_CLASS_EP: usize = 3;
pub const FI_ENABLE: c_int = 6;
pub const FI_THREAD_SAFE: c_int = 1;
pub const FI_THREAD_DOMAIN: c_int = 3;
pub const FI_PROGRESS_MANUAL: c_int = 2;
/// New in libfabric 1.21.
pub const FI_PROGRESS_CONTROL_UNIFIED: c_int = FI_PROGRESS_MANUAL + 1;

/// From `rdma/fi_cxi_ext.h`, since libfabric 1.21.
pub const FI_OPT_CXI_GET_MR_MATCH_EVENTS: c_int = -(0xccc << 16) + 4;
pub const FI_OPT_CXI_GET_PROV_KEY_CACHE: c_int = -(0xccc << 16) + 8;

/// Error numbers from here on are libfabric's own, and those below are `errno`s.
pub const FI_ERRNO_OFFSET: c_int = 256;
pub const FI_ENOKEY: c_int = 266;

#[repr(C)]
pub struct Fid {
    pub fclass: usize,
    pub context: *mut c_void,
    pub ops: *const Ops,
}

#[repr(C)]
pub struct Ops {
    pub size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct FidDomain {
    pub fid: Fid,
    pub ops: *const c_void,
    pub mr: *const OpsMr,
}

#[repr(C)]
pub struct OpsMr {
    pub size: usize,
    /// Takes the domain, address, length, access, offset, requested key, flags, result and context.
    pub reg: unsafe extern "C" fn(
        *mut Fid,
        *const c_void,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut FidMr,
        *mut c_void,
    ) -> c_int,
    _regv: *const c_void,
    pub regattr: unsafe extern "C" fn(*mut Fid, *const MrAttr, u64, *mut *mut FidMr) -> c_int,
}

#[repr(C)]
pub struct MrAttr {
    pub mr_iov: *const libc::iovec,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
}

#[repr(C)]
pub struct FidMr {
    pub fid: Fid,
    pub mem_desc: *mut c_void,
    pub key: u64,
}

#[repr(C)]
pub struct Info {
    pub next: *const Info,
    pub caps: u64,
    pub mode: u64,
    _addr_format_to_ep_attr: [u64; 9],
    pub domain_attr: *const DomainAttr,
    pub fabric_attr: *const FabricAttr,
}

#[repr(C)]
pub struct DomainAttr {
    pub domain: *mut FidDomain,
    pub name: *const c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    _data_progress_to_av_type: [c_int; 3],
    pub mr_mode: c_int,
    pub mr_key_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    pub fabric: *mut c_void,
    pub name: *const c_char,
    pub prov_name: *const c_char,
}

impl Info {
    /// The names of the provider and of the domain. One that is missing is empty.
    ///
    /// # Safety
    /// Each pointer in it is null or valid.
    pub unsafe fn names(&self) -> [String; 2] {
        // SAFETY: each pointer is tested for null before it is followed. One that is not null is valid, and a name is
        // terminated.
        unsafe {
            [self.fabric_attr.as_ref().map(|it| it.prov_name), self.domain_attr.as_ref().map(|it| it.name)]
                .map(|name| name.filter(|name| !name.is_null()).map(|name| CStr::from_ptr(name)))
                .map(|name| name.unwrap_or_default().to_string_lossy().into_owned())
        }
    }
}
