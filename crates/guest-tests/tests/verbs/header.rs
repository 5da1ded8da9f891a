//! Our declarations of libibverbs' types, held against the installed `verbs.h` by the C compiler.

#![allow(dead_code, reason = "only the layouts are used")]

#[path = "../../../../src/device/verbs/ffi.rs"]
mod ffi;
#[path = "../../../../src/device/ibverbs/request.rs"]
mod request;

use std::mem::offset_of;

use rdma_heap_guest_tests::header::compiler_agrees;
use rdma_heap_guest_tests::{constants, fields};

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
        fields!(DeviceAttr, "ibv_device_attr": max_mr_size, max_mr, phys_port_cnt),
        fields!(DeviceAttrEx, "ibv_device_attr_ex": general_caps = "odp_caps.general_caps"),
        fields!(PortAttr, "ibv_port_attr": state, active_mtu, gid_tbl_len, max_msg_sz, lid, link_layer),
        fields!(GidEntry, "ibv_gid_entry": gid, gid_index, port_num, gid_type, ndev_ifindex),
        fields!(Sge, "ibv_sge": addr, length, lkey),
        fields!(RecvWr, "ibv_recv_wr": wr_id, next, sg_list, num_sge),
        fields!(SendWr, "ibv_send_wr": wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data, wr),
        fields!(SendWr, "ibv_send_wr": wr.rdma.remote_addr, wr.rdma.rkey, wr.atomic.remote_addr),
        fields!(SendWr, "ibv_send_wr": wr.atomic.compare_add, wr.atomic.swap, wr.atomic.rkey),
        vec![
            ("sizeof(struct ibv_context)".into(), size_of::<Context>()),
            ("sizeof(struct ibv_device_attr)".into(), size_of::<DeviceAttr>()),
            ("sizeof(struct ibv_gid_entry)".into(), size_of::<GidEntry>()),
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
        constants!(IBV_WR_RDMA_WRITE, IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED),
        constants!(IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD),
    ];
    assert!(compiler_agrees("infiniband/verbs.h", &claims.concat()));
}

#[test]
fn a_wrong_claim_is_caught() {
    assert!(!compiler_agrees("infiniband/verbs.h", &fields!(Mr, "ibv_mr": lkey = "rkey")));
}
