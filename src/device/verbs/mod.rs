//! Not written yet.

pub(crate) mod public {}
pub mod survey {}
