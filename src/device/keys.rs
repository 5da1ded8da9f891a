//! Keys, and what a peer needs to know of them.

/// The keys of a verbs registration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Keys {
    /// For the local side of a work request.
    pub lkey: u32,
    /// For peers. It opens only memory that was registered with remote [`Access`](super::Access).
    pub rkey: u32,
}

/// A [`Device::Key`](super::Device::Key) with a part that peers can use.
pub trait RemoteKey {
    /// The part that peers are given. For keys of any length, as UCX packs them, let the device keep them in a table,
    /// let its key name a place there, and give a `Vec<u8>` or an `Arc<[u8]>` here.
    type Rkey: Clone;

    /// Describes `length` bytes at the local `address`, which this key covers.
    fn describe(&self, address: u64, length: u64) -> Descriptor<Self::Rkey>;
}

impl RemoteKey for Keys {
    type Rkey = u32;

    fn describe(&self, address: u64, length: u64) -> Descriptor {
        Descriptor { address, length, rkey: self.rkey }
    }
}

/// What a peer needs to read or write some memory. Send it over any channel.
///
/// Only what has remote rights gives one: a [`Grant`](crate::Grant), an [`ExposedBuffer`](crate::ExposedBuffer), an
/// [`ExposedAttachment`](crate::ExposedAttachment), or a [`RawGuard`](crate::RawGuard) that asked for them.
///
/// The length is advice, not protection: **an rkey reaches its whole registration**, which for an
/// arena's buffer takes in its neighbours, and it goes on working after the buffer is freed. Only a
/// [`Grant`](crate::Grant)'s is exact and ends. Any rkey works from every connection in its protection domain.
///
/// ```
/// use rdma_heap::Descriptor;
///
/// // As a peer sent it: a table of 64 slots of 64 bytes.
/// let table = Descriptor { address: 0x10000, length: 4096, rkey: 7u32 };
/// assert_eq!(table.slice(3 * 64, 64), Some(Descriptor { address: 0x100c0, length: 64, rkey: 7 }));
/// assert_eq!(table.slice(64 * 64, 64), None);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Descriptor<Rkey = u32> {
    /// The address that the peer puts in its request.
    pub address: u64,
    /// The bytes described.
    pub length: u64,
    /// The remote key.
    pub rkey: Rkey,
}

impl<Rkey: Clone> Descriptor<Rkey> {
    /// Describes `length` bytes from `offset` on, or `None` if they are not all inside.
    pub fn slice(&self, offset: u64, length: u64) -> Option<Self> {
        let address = self.address.checked_add(offset)?;
        (offset.checked_add(length)? <= self.length).then(|| Self {
            address,
            length,
            rkey: self.rkey.clone(),
        })
    }
}
