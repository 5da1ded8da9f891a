//! The parts of `<infiniband/verbs.h>` that we read and fill, so that building needs no header.

use std::ffi::{c_uint, c_void};

/// The start of `ibv_pd`.
#[repr(C)]
pub(super) struct Pd {
    pub(super) context: *mut c_void,
}

/// `ibv_mr`
#[repr(C)]
pub(super) struct Mr {
    pub(super) context: *mut c_void,
    pub(super) pd: *mut Pd,
    pub(super) addr: *mut c_void,
    pub(super) length: usize,
    pub(super) handle: u32,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
}

/// The arguments of `ibv_reg_mr_iova2`.
#[derive(Clone, Copy)]
pub(super) struct RegMrArgs {
    pub(super) pd: *mut Pd,
    pub(super) addr: *mut c_void,
    pub(super) length: usize,
    pub(super) iova: u64,
    pub(super) flags: c_uint,
}

impl RegMrArgs {
    pub(super) fn range(&self) -> std::ops::Range<usize> {
        self.addr.addr()..self.addr.addr().saturating_add(self.length)
    }
}
