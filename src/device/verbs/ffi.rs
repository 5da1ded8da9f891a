//! The parts of `<infiniband/verbs.h>` that we use, so that building needs no header.
//!
//! Fields keep their C names, and a test holds each offset against the header. A struct that only the
//! library allocates is cut short after the last field that we read. One that we allocate and the library
//! fills is always passed in a `Padded`.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) const IBV_ACCESS_MW_BIND: c_uint = 1 << 4;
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
pub(crate) const IBV_MW_TYPE_1: c_int = 1;
pub(crate) const IBV_MTU_256: c_int = 1;
pub(crate) const IBV_WC_SUCCESS: c_int = 0;
pub(crate) const IBV_QPT_RC: c_int = 2;
pub(crate) const IBV_QPS_INIT: c_int = 1;
pub(crate) const IBV_QPS_RTR: c_int = 2;
pub(crate) const IBV_QPS_RTS: c_int = 3;
pub(crate) const IBV_QP_STATE: c_int = 1;
pub(crate) const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
pub(crate) const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub(crate) const IBV_QP_PORT: c_int = 1 << 5;
pub(crate) const IBV_QP_AV: c_int = 1 << 7;
pub(crate) const IBV_QP_PATH_MTU: c_int = 1 << 8;
pub(crate) const IBV_QP_TIMEOUT: c_int = 1 << 9;
pub(crate) const IBV_QP_RETRY_CNT: c_int = 1 << 10;
pub(crate) const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub(crate) const IBV_QP_RQ_PSN: c_int = 1 << 12;
pub(crate) const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub(crate) const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub(crate) const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub(crate) const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub(crate) const IBV_QP_DEST_QPN: c_int = 1 << 20;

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
    _ops_before: [usize; 7],
    pub(crate) alloc_mw: Option<unsafe extern "C" fn(*mut Pd, c_int) -> *mut Mw>,
    pub(crate) bind_mw: Option<unsafe extern "C" fn(*mut Qp, *mut Mw, *mut MwBind) -> c_int>,
    pub(crate) dealloc_mw: Option<unsafe extern "C" fn(*mut Mw) -> c_int>,
    _create_cq: usize,
    pub(crate) poll_cq: Option<unsafe extern "C" fn(*mut c_void, c_int, *mut Wc) -> c_int>,
    _ops_between: [usize; 13],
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
    pub(crate) vendor_id: u32,
    _vendor_part_id_to_max_cqe: [c_int; 9],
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
    pub(crate) pkey_tbl_len: u16,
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

/// `ibv_mw`
#[repr(C)]
pub(crate) struct Mw {
    _context_and_pd: [usize; 2],
    pub(crate) rkey: u32,
}

/// `ibv_mw_bind`, with the fields of its `bind_info`.
#[repr(C)]
pub(crate) struct MwBind {
    pub(crate) wr_id: u64,
    pub(crate) send_flags: c_uint,
    pub(crate) mr: *mut Mr,
    pub(crate) addr: u64,
    pub(crate) length: u64,
    pub(crate) mw_access_flags: c_uint,
}

/// `ibv_qp`
#[repr(C)]
pub(crate) struct Qp {
    _context_to_srq: [usize; 6],
    _handle: u32,
    pub(crate) qp_num: u32,
}

/// `ibv_qp_init_attr`, with the fields of its `cap`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct QpInitAttr {
    _qp_context: usize,
    pub(crate) send_cq: *mut c_void,
    pub(crate) recv_cq: *mut c_void,
    _srq: usize,
    pub(crate) max_send_wr: u32,
    pub(crate) max_recv_wr: u32,
    pub(crate) max_send_sge: u32,
    pub(crate) max_recv_sge: u32,
    _max_inline_data: u32,
    pub(crate) qp_type: c_int,
    pub(crate) sq_sig_all: c_int,
}

/// `ibv_ah_attr`, with the fields of its `grh`.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct AhAttr {
    pub(crate) dgid: [u8; 16],
    _flow_label: u32,
    pub(crate) sgid_index: u8,
    pub(crate) hop_limit: u8,
    _traffic_class_and_padding: [u8; 2],
    pub(crate) dlid: u16,
    _sl_to_static_rate: [u8; 3],
    pub(crate) is_global: u8,
    pub(crate) port_num: u8,
}

/// `ibv_qp_attr`
#[derive(Default)]
#[repr(C)]
pub(crate) struct QpAttr {
    pub(crate) qp_state: c_int,
    _cur_qp_state: c_int,
    pub(crate) path_mtu: c_int,
    _path_mig_state_to_sq_psn: [u32; 4],
    pub(crate) dest_qp_num: u32,
    pub(crate) qp_access_flags: c_uint,
    _cap: [u32; 5],
    pub(crate) ah_attr: AhAttr,
    _alt_ah_attr: AhAttr,
    pub(crate) pkey_index: u16,
    _alt_pkey_index_to_sq_draining: [u8; 4],
    pub(crate) max_rd_atomic: u8,
    pub(crate) max_dest_rd_atomic: u8,
    _min_rnr_timer: u8,
    pub(crate) port_num: u8,
    pub(crate) timeout: u8,
    pub(crate) retry_cnt: u8,
    _rnr_retry_to_alt_timeout: [u8; 3],
    _rate_limit: u32,
}

/// `ibv_wc`
#[derive(Default)]
#[repr(C)]
pub(crate) struct Wc {
    _wr_id: u64,
    pub(crate) status: c_int,
    _opcode_to_dlid_path_bits: [u32; 9],
}
