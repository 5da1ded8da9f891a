//! The module `io_uring`.

mod ring {
    use crate::prelude::*;

    fn methods() {
        let _: fn(&io_uring::Ring) -> Result<(), Error> = io_uring::Ring::flush;
    }

    fn new(ring: impl std::os::fd::AsFd) -> Result<io_uring::Ring, Error> {
        io_uring::Ring::new(ring)
    }

    fn with_slots(ring: impl std::os::fd::AsFd, slots: usize) -> Result<io_uring::Ring, Error> {
        io_uring::Ring::with_slots(ring, slots)
    }

    implements!([] io_uring::Ring: Debug + Device<Key = u16, Registration = io_uring::Slot> + Send + Sync + Unpin + UnwindSafe);
}

mod slot {
    use crate::prelude::*;

    implements!([] io_uring::Slot: Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
}
