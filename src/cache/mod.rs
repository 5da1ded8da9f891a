//! Not written yet.

pub(crate) mod public {}
