//! Room after a struct that we hand to a C library, whose own version of it may be longer than ours.
//!
//! Telling the library our size is not enough: in rdma-core 32, mlx5's `query_device_ex` fills its whole
//! struct whatever it is told. And libfabric's providers copy a whole `fi_mr_attr` of their own release.

/// How far a library may go past the end of our declaration. It is more than twice the longest of these structs.
pub(super) const SPARE: usize = 1024;

/// A `T`, followed by zeros that a library may read or overwrite.
#[repr(C)]
pub(super) struct Padded<T> {
    pub(super) value: T,
    spare: [u8; SPARE],
}

impl<T> Padded<T> {
    pub(super) fn new(value: T) -> Self {
        Self { value, spare: [0; SPARE] }
    }

    /// A pointer that reaches the spare room too, which one made from `&mut self.value` would not.
    pub(super) fn as_mut_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}
