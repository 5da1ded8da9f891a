//! Whose code is asking for a registration.

use crate::loader;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Ucx,
    /// The library itself, or a provider that was built apart from it.
    Libfabric,
    Other,
}

impl Caller {
    pub(super) fn find() -> Self {
        let classify = |file: &[u8]| {
            if file.starts_with(b"libuct_ib") {
                Self::Ucx
            } else if file.starts_with(b"libfabric") || file.ends_with(b"-fi.so") {
                Self::Libfabric
            } else {
                Self::Other
            }
        };
        loader::with_callers_file(classify).unwrap_or(Self::Other)
    }
}
