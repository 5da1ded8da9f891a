//! The registration cache, against the real kernel. Where bytes matter, the pins are io_uring's.
//!
//! Each test runs alone in a new process: a process has one monitor, and one test's mappings would count
//! against another's.

mod adoption;
mod caps;
mod descriptors;
mod devices;
mod fork;
mod freshness;
mod mappings;
mod model;
mod modes;
mod owned;
mod race;
mod rights;
mod support;
