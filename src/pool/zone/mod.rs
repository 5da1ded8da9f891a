//! A zone: grains that have one source and one owner, and the free extents in them.
//!
//! Each home of the global allocator has one, and so has an arena that needs memory of its own. A zone knows no thread
//! and no device. It knows which of its grains are pinned, and keeps these rules:
//!
//! - Every unit of its grains is either taken, or in exactly one free extent.
//! - A new extent straddles no fence, so it is wholly inside any registration that it touches.
//! - Pages are dropped only from a grain that is not pinned, and no grain is pinned while they are.
//! - Every grain that has had an extent taken from it since the last review is open.
//!
//! `state` has what is under its lock. Each of the other files adds one job to that.

#[cfg(test)]
mod check;
mod cuts;
mod drain;
mod extents;
mod free;
mod growth;
mod list;
mod pages;
mod pins;
mod place;
mod policy;
mod release;
mod remote;
mod reshaping;
mod settle;
mod state;

pub(crate) use growth::Growth;
pub(crate) use list::Zones;
pub(crate) use pins::{Claim, Pin};
pub(crate) use policy::{Policy, Purpose, SlabGrains, Stable, User};
pub(crate) use release::Urgency;
pub(crate) use reshaping::Reshaping;
pub(crate) use state::{State, Zone};
