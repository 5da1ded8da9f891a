//! The one kind of error: a message for the user, which ends the run.

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
