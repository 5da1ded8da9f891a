//! Names every public item of rdma-heap 0.1.0, apart from `internal`. The test is that this compiles.
//!
//! Each type has a module. A function is assigned to a pointer of its exact type. One that is `const` or
//! `async`, or takes an `impl Trait`, is called from a function with the same signature.

#![allow(dead_code, reason = "nothing here is meant to run")]
#![allow(deprecated, reason = "a deprecated item still works")]
#![allow(clippy::type_complexity, clippy::extra_unused_lifetimes, reason = "signatures are spelt out")]
#![allow(clippy::implied_bounds_in_impls, reason = "every trait is listed")]

/// `implements!([GENERICS] TYPE: TRAITS, where BOUNDS)` compiles only if the type has the traits for
/// every choice of the generics.
macro_rules! implements {
    ([$($generics:tt)*] $type:ty: $($rest:tt)+) => { implements!(@split [$($generics)*] $type [] $($rest)+); };
    (@split $generics:tt $type:ty [$($traits:tt)*] $(, where $($bounds:tt)+)?) => {
        implements!(@check $generics $type [$($traits)*] [$($($bounds)+)?]);
    };
    (@split $generics:tt $type:ty [$($traits:tt)*] $next:tt $($rest:tt)*) => {
        implements!(@split $generics $type [$($traits)* $next] $($rest)*);
    };
    (@check [$($generics:tt)*] $type:ty [$($traits:tt)*] [$($bounds:tt)*]) => {
        const _: () = {
            fn check<$($generics)*>(it: $type) -> impl $($traits)* where $($bounds)* {
                it
            }
        };
    };
}

mod arena;
mod cache;
mod device;
mod feature_cuda;
mod feature_ibverbs;
mod feature_io_uring;
mod feature_libfabric;
mod feature_testing;
mod heap;
pub mod traits;

/// Every name is listed, since one that a later release adds could clash if it came by a glob.
mod prelude {
    pub use std::ffi::c_void;
    pub use std::fmt::{Debug, Display};
    pub use std::hash::Hash;
    pub use std::mem::MaybeUninit;
    pub use std::ops::{Deref, DerefMut};
    pub use std::panic::{RefUnwindSafe, UnwindSafe};
    pub use std::ptr::NonNull;
    pub use std::time::Duration;

    pub use rdma_heap::{
        Access, AdoptError, Adoptable, Adopted, Arena, ArenaBuilder, ArenaStats, Attachment, Buffer,
        BufferKind, CacheBuilder, CacheMode, CacheStats, Descriptor, Device, DeviceStats, Error, ErrorKind,
        ExposedArena, ExposedBuffer, Keys, Limits, Pages, RawGuard, RdmaHeap, RegistrationCache, RemoteKey,
        Settings, SharedBuffer, Sink, SinkGuard, Source, SourceGuard, Stats, TypedBuffer, Unwatchable, Usage,
        Verbs, cuda, io_uring, libfabric, testing,
    };
}
