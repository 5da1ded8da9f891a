//! The registration cache, against the real kernel. Where bytes matter, the pins are io_uring's.
//!
//! Each test runs alone in a new process: a process has one monitor, and one test's unmapping would turn
//! another's hits into misses.

mod adoption;
mod caps;
mod devices;
mod fork;
mod freshness;
mod model;
mod modes;
mod race;
mod rights;
mod support;
