//! Moving a queue pair to another InfiniBand partition. The `ibverbs` crate connects only at index 0.

use std::io;

use ibverbs::QueuePair;
use ibverbs_sys::{
    ibv_modify_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_state as state, ibv_query_pkey, ibv_query_qp,
};

/// The bit of a partition key that is not part of its name.
const FULL_MEMBER: u16 = 0x8000;

/// Connects `pair` again as it was, but in the partition at `index`. That can be set only on the way up from reset.
/// Nothing may have been posted.
pub(crate) fn reconnect(pair: &QueuePair<'_>, index: u16) -> io::Result<()> {
    let init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
    let receive = (Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN)
        | (Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER);
    let send = (Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
        | (Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY);
    let check = |errno| if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) };

    let (raw, mut attributes) = (rdma_heap::ibverbs::raw_qp(pair).cast(), ibv_qp_attr::default());
    // SAFETY: the queue pair is alive, and the call fills the two structs.
    check(unsafe {
        ibv_query_qp(raw, &mut attributes, (init | receive | send).0 as i32, &mut Default::default())
    })?;
    // Not every driver checks the index itself.
    let mut key = 0;
    // SAFETY: the queue pair keeps its context, and the call writes one key.
    let status = unsafe { ibv_query_pkey((*raw).context, attributes.port_num, index.into(), &mut key) };
    if status != 0 || u16::from_be(key) & !FULL_MEMBER == 0 {
        return Err(io::Error::other("the port has none there"));
    }
    attributes.pkey_index = index;
    let steps = [
        (state::IBV_QPS_RESET, Mask(0)),
        (state::IBV_QPS_INIT, init),
        (state::IBV_QPS_RTR, receive),
        (state::IBV_QPS_RTS, send),
    ];
    for (state, fields) in steps {
        attributes.qp_state = state;
        // SAFETY: the queue pair is alive, and has no request that a reset could lose.
        check(unsafe { ibv_modify_qp(raw, &mut attributes, (Mask::IBV_QP_STATE | fields).0 as i32) })?;
    }
    Ok(())
}
