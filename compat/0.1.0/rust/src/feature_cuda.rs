//! The module `cuda`.

mod gpu {
    use crate::prelude::*;

    fn methods() {
        let _: fn(usize) -> Result<cuda::Gpu, Error> = cuda::Gpu::open;
        let _: fn(&cuda::Gpu) -> *mut c_void = cuda::Gpu::raw_context;
    }

    implements!([] cuda::Gpu: Debug + Device<Key = (), Registration = cuda::Pinned> + RefUnwindSafe + Send + Sync + Unpin);
    implements!([] cuda::Gpu: UnwindSafe);
}

mod pinned {
    use crate::prelude::*;

    implements!([] cuda::Pinned: Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
}
