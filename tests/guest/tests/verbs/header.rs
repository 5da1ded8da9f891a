//! Our declarations of libibverbs' types, held against the installed `verbs.h` by the C compiler.

#![allow(dead_code, reason = "only the layouts are used")]

// The declarations are private to the crate, so they are compiled again here.
#[path = "../../../../src/device/verbs/ffi.rs"]
mod ffi;
#[path = "../../../../src/device/verbs/request.rs"]
mod request;

use std::mem::offset_of;

use rdma_heap_test_support::header::compiler_agrees;
use rdma_heap_test_support::{constants, fields};

use self::ffi::*;
use self::request::*;

#[test]
fn every_layout_and_constant_is_the_headers() {
    let before_context =
        |field| format!("offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field})");
    let context = offset_of!(ExtendedContext, context);
    let claims = [
        fields!(Device, "ibv_device": transport_type, name),
        fields!(Context, "ibv_context": device, post_send = "ops.post_send", post_recv = "ops.post_recv", abi_compat),
        fields!(Pd, "ibv_pd": context),
        fields!(Mr, "ibv_mr": lkey, rkey),
        fields!(DeviceAttr, "ibv_device_attr": max_mr_size, vendor_id, max_mr, phys_port_cnt),
        fields!(DeviceAttrEx, "ibv_device_attr_ex": general_caps = "odp_caps.general_caps"),
        fields!(PortAttr, "ibv_port_attr": state, active_mtu, gid_tbl_len, max_msg_sz, pkey_tbl_len, lid, link_layer),
        fields!(GidEntry, "ibv_gid_entry": gid, gid_index, port_num, gid_type, ndev_ifindex),
        fields!(Context, "ibv_context": alloc_mw = "ops.alloc_mw", bind_mw = "ops.bind_mw"),
        fields!(Context, "ibv_context": dealloc_mw = "ops.dealloc_mw", poll_cq = "ops.poll_cq"),
        fields!(Mw, "ibv_mw": rkey),
        fields!(MwBind, "ibv_mw_bind": wr_id, send_flags, mr = "bind_info.mr", addr = "bind_info.addr"),
        fields!(MwBind, "ibv_mw_bind": length = "bind_info.length", mw_access_flags = "bind_info.mw_access_flags"),
        fields!(Qp, "ibv_qp": qp_num),
        fields!(QpInitAttr, "ibv_qp_init_attr": send_cq, recv_cq, qp_type, sq_sig_all),
        fields!(QpInitAttr, "ibv_qp_init_attr": max_send_wr = "cap.max_send_wr", max_recv_wr = "cap.max_recv_wr"),
        fields!(QpInitAttr, "ibv_qp_init_attr": max_send_sge = "cap.max_send_sge", max_recv_sge = "cap.max_recv_sge"),
        fields!(QpAttr, "ibv_qp_attr": qp_state, path_mtu, dest_qp_num, qp_access_flags, ah_attr, max_rd_atomic),
        fields!(QpAttr, "ibv_qp_attr": pkey_index, max_dest_rd_atomic, port_num, timeout, retry_cnt),
        fields!(AhAttr, "ibv_ah_attr": dgid = "grh.dgid", sgid_index = "grh.sgid_index", hop_limit = "grh.hop_limit"),
        fields!(AhAttr, "ibv_ah_attr": dlid, is_global, port_num),
        fields!(Wc, "ibv_wc": status),
        fields!(Sge, "ibv_sge": addr, length, lkey),
        fields!(RecvWr, "ibv_recv_wr": wr_id, next, sg_list, num_sge),
        fields!(SendWr, "ibv_send_wr": wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data, wr),
        fields!(SendWr, "ibv_send_wr": wr.rdma.remote_addr, wr.rdma.rkey, wr.atomic.remote_addr),
        fields!(SendWr, "ibv_send_wr": wr.atomic.compare_add, wr.atomic.swap, wr.atomic.rkey),
        vec![
            ("sizeof(struct ibv_context)".into(), size_of::<Context>()),
            ("sizeof(struct ibv_device_attr)".into(), size_of::<DeviceAttr>()),
            ("sizeof(struct ibv_gid_entry)".into(), size_of::<GidEntry>()),
            ("sizeof(struct ibv_mw_bind)".into(), size_of::<MwBind>()),
            ("sizeof(struct ibv_qp_init_attr)".into(), size_of::<QpInitAttr>()),
            ("sizeof(struct ibv_qp_attr)".into(), size_of::<QpAttr>()),
            ("sizeof(struct ibv_wc)".into(), size_of::<Wc>()),
            ("sizeof(struct ibv_recv_wr)".into(), size_of::<RecvWr>()),
            ("sizeof(struct ibv_send_wr)".into(), size_of::<SendWr>()),
            ("offsetof(struct ibv_port_attr, port_cap_flags2) + 4".into(), size_of::<PortAttr>()),
            (
                "offsetof(struct ibv_device_attr_ex, completion_timestamp_mask)".into(),
                size_of::<DeviceAttrEx>(),
            ),
            ("offsetof(struct ibv_qp, context)".into(), 0),
            (before_context("sz"), context - offset_of!(ExtendedContext, sz)),
            (before_context("query_device_ex"), context - offset_of!(ExtendedContext, query_device_ex)),
        ],
        constants!(IBV_ACCESS_ON_DEMAND, IBV_ACCESS_RELAXED_ORDERING, IBV_ODP_SUPPORT, IBV_FORK_UNNEEDED),
        constants!(IBV_TRANSPORT_IWARP, IBV_PORT_INIT, IBV_PORT_ARMED, IBV_PORT_ACTIVE),
        constants!(IBV_LINK_LAYER_ETHERNET, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2),
        constants!(IBV_ACCESS_MW_BIND, IBV_MW_TYPE_1, IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS),
        constants!(
            IBV_QP_STATE,
            IBV_QP_ACCESS_FLAGS,
            IBV_QP_PKEY_INDEX,
            IBV_QP_PORT,
            IBV_QP_AV,
            IBV_QP_PATH_MTU
        ),
        constants!(
            IBV_QP_TIMEOUT,
            IBV_QP_RETRY_CNT,
            IBV_QP_RNR_RETRY,
            IBV_QP_RQ_PSN,
            IBV_QP_MAX_QP_RD_ATOMIC
        ),
        constants!(IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN, IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_DEST_QPN),
        constants!(IBV_MTU_256, IBV_WC_SUCCESS),
        constants!(IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED),
        constants!(IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD),
    ];
    assert!(compiler_agrees("infiniband/verbs.h", &claims.concat()));
}

#[test]
fn a_wrong_claim_is_caught() {
    assert!(!compiler_agrees("infiniband/verbs.h", &fields!(Mr, "ibv_mr": lkey = "rkey")));
}
