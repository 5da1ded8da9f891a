//! One device's keys for the heap.
//!
//! Memory is registered when it is first asked about, a run of grains at a time, and its key stays in a table
//! until all of the run is empty. So a look-up is three loads, and its answer is never stale.
//!
//! Each module uses only those before it in this list:
//!
//! 1. Parts that stand alone: `terms`, `counters`, `reentry`, `slot`.
//! 2. Calling a device: `refusal`, `hiding`, `registrar` with `quarantine`, `exact`.
//! 3. How much to register: `sizing`, `surplus`.
//! 4. One attachment's registrations, and ending them: `table`, `slack`, `withdraw`.
//! 5. All attachments together: `registry`, `revoke`.
//! 6. Making registrations: `cover`, `reserve`, `workers`.
//! 7. What callers use: `fork`, `lifetime`, `attachment`, `detach`, `exposed`, `library`.

mod attachment;
mod counters;
mod cover;
mod detach;
pub(crate) mod exact;
mod exposed;
mod fork;
pub(crate) mod hiding;
mod library;
mod lifetime;
mod quarantine;
mod reentry;
mod refusal;
mod registrar;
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
pub(crate) use counters::{Counters, TOTALS};
pub use exposed::ExposedAttachment;
pub(crate) use exposed::UNNAMED;
pub(crate) use fork::watch_forks;
pub(crate) use reentry::{is_in_device, refuse_if_in_device};
pub(crate) use refusal::over_memlock;
pub(crate) use registrar::Registration;
pub(crate) use registry::{
    Audience, IdleIn, for_each_device, has_a_gpu, is_any_busy, listings, make_ready, make_reserve_ready,
    on_shortage, register_named, withdraw,
};
pub(crate) use revoke::{KEYS_LINGER, revoke};
pub(crate) use slack::Slack;
pub(crate) use terms::{Asker, Terms};
pub(crate) use withdraw::Cause;
