//! `librdma_heap_malloc.so`: the MPI library and the C library, with `malloc` and `operator new` on their heap.
//!
//! It is preloaded or linked, and never opened late. The manual is `docs/malloc.md`.
//!
//! Any function here may be the first code of ours to run: inside the loader, before any constructor, or after
//! `exit`. So none relies on a constructor, and none leaves anything for a destructor.

// The layers, from the bottom. Each group uses only those before it.
mod errno;
mod linking;
mod objects;
mod tls;

mod next;

mod redirect;
mod tuning;

mod start;

mod blocks;

mod cxx;
mod family;
mod statistics;
