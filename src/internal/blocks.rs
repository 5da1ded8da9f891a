//! What the C and MPI libraries need beside [`crate::raw`], to check a bare pointer and to place it.

use crate::arena::{Arena, ArenaBuilder, ExposedBuffer};
use crate::error::Error;
use crate::{raw, watch};

/// Makes an arena that has memory of its own, which only lazy attachments register.
pub fn exposed_lazily(builder: ArenaBuilder) -> ArenaBuilder<ExposedBuffer> {
    builder.exposed_on(None)
}

/// In the checked mode, ends the process with a report unless `pointer` is a live block.
pub fn expect_live(pointer: *const u8) {
    watch::expect_live(pointer.addr());
}

/// Whether `pointer` is the start of a block of this arena.
pub fn is_in<B>(arena: &Arena<B>, pointer: *const u8) -> bool {
    raw::identify(pointer).is_ok_and(|(_, found)| arena.is_owner(found.owner))
}

/// Where `pointer` is in the file of a shared arena.
///
/// # Errors
/// If the arena is not shared, or its file does not have that address.
pub fn file_offset<B>(arena: &Arena<B>, pointer: *const u8) -> Result<usize, Error> {
    arena.offset_in_file(pointer.addr())
}
