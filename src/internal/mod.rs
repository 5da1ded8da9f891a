//! For the C library, the MPI library and the command line, which are released in step with this
//! crate. Nothing here is covered by its compatibility promise.

pub mod system;
pub mod views;

pub use crate::device::verbs::survey;
pub use crate::size::Size;
