//! Buffers compare and hash as their bytes do, so that a map of them can be searched with a slice.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};

use super::buffer::Buffer;
use super::shared::SharedBuffer;

macro_rules! like_its_bytes {
    ($($buffer:ident),*) => {$(
        impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for $buffer {
            fn eq(&self, other: &T) -> bool {
                **self == *other.as_ref()
            }
        }

        impl Eq for $buffer {}

        impl Hash for $buffer {
            fn hash<H: Hasher>(&self, state: &mut H) {
                (**self).hash(state);
            }
        }

        impl Borrow<[u8]> for $buffer {
            fn borrow(&self) -> &[u8] {
                self
            }
        }
    )*};
}

like_its_bytes!(Buffer, SharedBuffer);
