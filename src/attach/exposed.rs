//! [`ExposedAttachment`], the only attachment on which a plain block of the heap has a descriptor.

use std::fmt;
use std::ops::Deref;

use super::attachment::Attachment;
use crate::device::verbs::Verbs;
use crate::device::{Descriptor, Device, RemoteKey};
use crate::error::{Error, ErrorKind};

pub(crate) const UNNAMED: &str = "this arena gives the peers of this attachment no right. Name it with `expose` when you \
                                  build the arena.";

/// An [`Attachment`] whose peers can reach the whole heap. Made by [`attach_exposed`](crate::attach_exposed),
/// which has an example.
pub struct ExposedAttachment<D: Device = Verbs>(pub(crate) Attachment<D>);

impl<D: Device<Key: RemoteKey>> ExposedAttachment<D> {
    /// What a peer needs to read `data`, which may be any part of any block of the heap.
    ///
    /// # Errors
    /// [`Revoked`](ErrorKind::Revoked) for a buffer of a revoked arena. Otherwise as for
    /// [`locate`](Attachment::locate).
    pub fn descriptor<T: Copy>(&self, data: &[T]) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error> {
        let source = self.locate(data)?;
        self.describe(source.key(), source.addr(), source.len())
    }

    /// What a peer needs to write `data`, which may be uninitialised.
    ///
    /// # Errors
    /// As for [`descriptor`](Self::descriptor).
    pub fn descriptor_mut<T: Copy>(
        &self,
        data: &mut [T],
    ) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error> {
        let sink = self.locate_mut(data)?;
        self.describe(sink.key(), sink.addr(), sink.len())
    }

    fn describe(
        &self,
        key: D::Key,
        address: u64,
        len: usize,
    ) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error> {
        const REVOKED: &str = "this memory is in an arena that was revoked, so peers have no right to it. Make a \
                               grant of it, or copy it into a `Vec`.";
        let table = &self.0.attached.table;
        let (records, grain) = (table.records.lock(), table.global.space().grain_of(address as usize));
        let Some(zone) = table.global.tables.lock_zone_at(address as usize) else {
            return Ok(key.describe(address, 0));
        };
        if zone.is_revoked() {
            return Err(Error::fixed(ErrorKind::Revoked, REVOKED));
        }
        if zone.is_exposed()
            && !records.list.iter().any(|it| it.grains.contains(&grain) && it.access.is_remote())
        {
            return Err(Error::fixed(ErrorKind::NotRegistered, UNNAMED));
        }
        Ok(key.describe(address, len as u64))
    }
}

impl<D: Device> ExposedAttachment<D> {
    /// Deregisters everything. After `Ok`, peers reach nothing.
    ///
    /// # Errors
    /// As for [`Attachment::detach`].
    pub fn detach(self) -> Result<(), Error> {
        self.0.detach()
    }
}

impl<D: Device> Deref for ExposedAttachment<D> {
    type Target = Attachment<D>;

    #[inline]
    fn deref(&self) -> &Attachment<D> {
        &self.0
    }
}

impl<D: Device> From<ExposedAttachment<D>> for Attachment<D> {
    fn from(exposed: ExposedAttachment<D>) -> Self {
        exposed.0
    }
}

impl<D: Device> Clone for ExposedAttachment<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Device> fmt::Debug for ExposedAttachment<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ExposedAttachment").field(&self.0).finish()
    }
}
