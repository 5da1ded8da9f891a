//! The parts of `<infiniband/verbs.h>` that we use, so that building needs no header.
//!
//! Fields keep their C names, and a test holds each offset against the header. A struct that only the
//! library allocates is cut short after the last field that we read. One that we allocate and the library
//! fills is always passed in a `Padded`.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) const IBV_ACCESS_ON_DEMAND: c_uint = 1 << 6;
pub(crate) const IBV_ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;
pub(crate) const IBV_ODP_SUPPORT: u64 = 1;
pub(crate) const IBV_FORK_UNNEEDED: c_int = 2;
pub(crate) const IBV_TRANSPORT_IWARP: c_int = 1;
pub(crate) const IBV_PORT_INIT: c_int = 2;
pub(crate) const IBV_PORT_ARMED: c_int = 3;
pub(crate) const IBV_PORT_ACTIVE: c_int = 4;
pub(crate) const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub(crate) const IBV_GID_TYPE_ROCE_V1: u32 = 1;
pub(crate) const IBV_GID_TYPE_ROCE_V2: u32 = 2;

/// `ibv_device`
#[repr(C)]
pub(crate) struct Device {
    _ops: [usize; 2],
    _node_type: c_int,
    pub(crate) transport_type: c_int,
    pub(crate) name: [c_char; 64],
}

/// `ibv_context`
#[repr(C)]
pub(crate) struct Context {
    pub(crate) device: *mut Device,
    _ops_before: [usize; 25],
    pub(crate) post_send: Post,
    pub(crate) post_recv: Post,
    _ops_after: [usize; 5],
    _descriptors: [c_int; 3],
    _mutex: libc::pthread_mutex_t,
    /// All ones if this is the tail of an [`ExtendedContext`].
    pub(crate) abi_compat: usize,
}

/// Takes a queue pair, a work request, and where to say which request failed.
pub(crate) type Post = Option<unsafe extern "C" fn(*mut c_void, *mut c_void, *mut *mut c_void) -> c_int>;

/// The end of `verbs_context`, which grows at its front.
#[repr(C)]
pub(crate) struct ExtendedContext {
    pub(crate) query_device_ex:
        Option<unsafe extern "C" fn(*mut Context, *const c_void, *mut DeviceAttrEx, usize) -> c_int>,
    _ops: [usize; 11],
    pub(crate) sz: usize,
    pub(crate) context: Context,
}

/// `ibv_pd`
#[repr(C)]
pub(crate) struct Pd {
    pub(crate) context: *mut Context,
}

/// `ibv_mr`
#[repr(C)]
pub(crate) struct Mr {
    _context_to_length: [usize; 4],
    _handle: u32,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
}

/// `ibv_device_attr`
#[derive(Default)]
#[repr(C)]
pub(crate) struct DeviceAttr {
    _fw_ver_and_guids: [u64; 10],
    pub(crate) max_mr_size: u64,
    _page_size_cap: u64,
    _vendor_id_to_max_cqe: [c_int; 10],
    pub(crate) max_mr: c_int,
    _max_pd_to_max_srq_sge: [c_int; 21],
    _max_pkeys_and_ack_delay: [u8; 3],
    pub(crate) phys_port_cnt: u8,
}

/// The start of `ibv_device_attr_ex`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct DeviceAttrEx {
    _orig_attr: DeviceAttr,
    _comp_mask: u32,
    pub(crate) general_caps: u64,
    _per_transport_caps: [u32; 3],
}

/// `ibv_port_attr`, as far as the exported `ibv_query_port` fills it.
#[derive(Default)]
#[repr(C)]
pub(crate) struct PortAttr {
    pub(crate) state: c_int,
    _max_mtu: c_int,
    pub(crate) active_mtu: c_int,
    pub(crate) gid_tbl_len: c_int,
    _port_cap_flags: u32,
    pub(crate) max_msg_sz: u32,
    _counters: [u32; 2],
    _pkey_tbl_len: u16,
    pub(crate) lid: u16,
    _sm_lid_to_phys_state: [u8; 10],
    pub(crate) link_layer: u8,
    _flags: u8,
    _port_cap_flags2: u16,
}

/// `ibv_gid_entry`
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(crate) struct GidEntry {
    pub(crate) gid: [u8; 16],
    pub(crate) gid_index: u32,
    pub(crate) port_num: u32,
    pub(crate) gid_type: u32,
    /// 0 if it belongs to no network interface.
    pub(crate) ndev_ifindex: u32,
}
