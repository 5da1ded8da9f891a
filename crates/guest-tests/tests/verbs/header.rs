//! Our declarations of libibverbs' types, held against the installed `verbs.h` by the C compiler.

#![allow(dead_code, reason = "only the layouts are used")]

#[path = "../../../../src/device/verbs/ffi.rs"]
mod ffi;
#[path = "../../../../src/device/ibverbs/request.rs"]
mod request;

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use self::ffi::*;
use self::request::*;

/// A C expression, and the value that we take it to have.
type Claim = (String, usize);

/// Where each field lies and how large it is. `ours = "theirs"` is for a field that C nests or renames.
macro_rules! fields {
    ($rust:ty, $c:literal: $($($field:ident).+ $(= $path:literal)?),+) => {
        [$({
            let path = [$($path,)? stringify!($($field).+)][0];
            let size = size_of_field(|value: *const $rust| {
                // SAFETY: never called. Only its type is used.
                unsafe { &raw const (*value).$($field).+ }
            });
            [
                (format!("offsetof(struct {}, {path})", $c), offset_of!($rust, $($field).+)),
                (format!("sizeof(((struct {} *)0)->{path})", $c), size),
            ]
        }),+].concat()
    };
}

macro_rules! constants {
    ($($name:ident),+) => { vec![$((stringify!($name).to_owned(), $name as usize)),+] };
}

fn size_of_field<T, F>(_: fn(*const T) -> *const F) -> usize {
    size_of::<F>()
}

fn compiler_agrees(claims: &[Claim]) -> bool {
    let mut cc =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut source = cc.stdin.take().unwrap();
    writeln!(source, "#include <infiniband/verbs.h>").unwrap();
    for (expression, value) in claims {
        writeln!(source, "_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");")
            .unwrap();
    }
    drop(source);
    cc.wait().unwrap().success()
}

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
        fields!(GidEntry, "ibv_gid_entry": gid, gid_index, port_num, gid_type),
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
    assert!(compiler_agrees(&claims.concat()));
}
