//! The module `testing`.

mod test_device {
    use crate::prelude::*;

    fn methods() {
        let _: fn() -> testing::TestDevice = testing::TestDevice::new;
        let _: fn(&str) -> testing::TestDevice = testing::TestDevice::named;
        let _: fn(testing::TestDevice, Limits) -> testing::TestDevice = testing::TestDevice::with_limits;
        let _: fn(testing::TestDevice, usize) -> testing::TestDevice = testing::TestDevice::with_max_bytes;
        let _: fn(&testing::TestDevice, usize, i32) = testing::TestDevice::fail_registrations;
        let _: fn(&testing::TestDevice, usize, i32) = testing::TestDevice::fail_deregistrations;
        let _: fn(&testing::TestDevice) -> u64 = testing::TestDevice::registrations;
        let _: fn(&testing::TestDevice) -> u64 = testing::TestDevice::deregistrations;
        let _: fn(&testing::TestDevice) -> Vec<testing::Registered> = testing::TestDevice::live;
        let _: fn(&testing::TestDevice) -> usize = testing::TestDevice::registered_bytes;
        let _: fn(&testing::TestDevice, &Source<'_>) -> Result<(), testing::Fault> =
            testing::TestDevice::check_source;
        let _: fn(&testing::TestDevice, &Sink<'_>) -> Result<(), testing::Fault> =
            testing::TestDevice::check_sink;
        let _: fn(&testing::TestDevice, u64, usize, u32, Access) -> Result<(), testing::Fault> =
            testing::TestDevice::check_local;
        let _: fn(&testing::TestDevice, &Descriptor, Access) -> Result<(), testing::Fault> =
            testing::TestDevice::check_remote;
    }

    implements!([] testing::TestDevice: Clone + Debug + Default + Device<Key = Keys, Registration = Keys> + RefUnwindSafe + Send);
    implements!([] testing::TestDevice: Sync + Unpin + UnwindSafe);
}

mod registered {
    use crate::prelude::*;

    fn fields(it: testing::Registered) {
        let _: u64 = it.address;
        let _: usize = it.len;
        let _: Access = it.access;
        let _: Keys = it.keys;
    }

    implements!([] testing::Registered: Clone + Copy + Debug + Eq + PartialEq + RefUnwindSafe);
    implements!([] testing::Registered: Send + Sync + Unpin + UnwindSafe);
}

mod fault {
    use crate::prelude::*;

    fn variants() {
        let _: testing::Fault = testing::Fault::UnknownKey;
        let _: fn(testing::Registered) -> testing::Fault = testing::Fault::OutOfBounds;
        let _: fn(testing::Registered) -> testing::Fault = testing::Fault::AccessDenied;
    }

    implements!([] testing::Fault: Clone + Copy + Debug + Display + Eq + PartialEq);
    implements!([] testing::Fault: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + std::error::Error);
}
