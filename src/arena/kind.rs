//! What every kind of buffer has in common.

pub(super) mod sealed {
    use crate::arena::block::Block;

    pub trait FromBlock {
        /// Wraps a block that has at least `len` bytes.
        fn from_block(block: Block, len: usize) -> Self;
        /// Sets every byte asked for, to `data` or else to zero. `data` has exactly that length.
        fn fill(&mut self, data: Option<&[u8]>);
    }
}

/// What an [`Arena`](crate::Arena) hands out: a [`Buffer`](crate::Buffer) or an
/// [`ExposedBuffer`](crate::ExposedBuffer).
pub trait BufferKind: sealed::FromBlock + Send + Sync + 'static {}

/// Lets a transfer own a buffer: the same two methods on each kind.
macro_rules! wr_id_conversions {
    () => {
        /// Turns it into a number for a work request's `wr_id`, so that the transfer owns it until
        /// its completion, whatever becomes of the task that posted it. Its bytes do not move.
        ///
        /// The number is never 0. If it is never turned back, the buffer leaks.
        #[must_use = "the buffer leaks unless this is given to `from_wr_id`"]
        pub fn into_wr_id(self) -> u64 {
            Box::into_raw(Box::new(self)).expose_provenance() as u64
        }

        /// Takes back what [`into_wr_id`](Self::into_wr_id) gave away, as it was.
        ///
        /// # Safety
        /// `wr_id` came from this type's `into_wr_id`, and is taken back only once, when no
        /// transfer uses it any more.
        pub unsafe fn from_wr_id(wr_id: u64) -> Self {
            // SAFETY: the number is the exposed address of the `Box` that `into_wr_id` leaked, and the caller
            // takes it back only once.
            *unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(wr_id as usize)) }
        }
    };
}
pub(super) use wr_id_conversions;
