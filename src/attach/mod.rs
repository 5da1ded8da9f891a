//! One device's keys for the heap.
//!
//! Memory is registered when it is first asked about, a run of grains at a time, and its key stays in a table
//! until all of the run is empty. So a look-up is three loads, and its answer is never stale.
//!
//! Each module uses only those before it in this list:
//!
//! 1. Parts that stand alone: `terms`, `slot`.
//! 2. How much to register: `sizing`, `surplus`.
//! 3. One attachment's registrations, and ending them: `table`, `slack`, `withdraw`.
//! 4. All attachments together: `registry`, `revoke`.
//! 5. Making registrations: `cover`, `reserve`, `workers`.
//! 6. What callers use: `fork`, `lifetime`, `attachment`, `detach`, `exposed`, `library`.

mod attachment;
mod cover;
mod detach;
mod exposed;
mod fork;
mod library;
mod lifetime;
mod registry;
mod reserve;
mod revoke;
mod sizing;
mod slack;
mod slot;
mod surplus;
mod table;
mod terms;
mod withdraw;
mod workers;

pub use attachment::Attachment;
pub use exposed::ExposedAttachment;
pub(crate) use exposed::UNNAMED;
pub(crate) use fork::watch_forks;
pub(crate) use registry::{
    Audience, IdleIn, for_each_device, has_a_gpu, is_any_busy, listings, make_ready, make_reserve_ready,
    on_shortage, register_named, withdraw,
};
pub(crate) use revoke::{KEYS_LINGER, revoke};
pub(crate) use slack::Slack;
pub(crate) use terms::{Asker, Terms};
pub(crate) use withdraw::Cause;
