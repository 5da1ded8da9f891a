//! Lending peers one buffer, and taking it back.
//!
//! The buffer leaves a grant, to its owner or to be dropped, only after the device has ended the key. If the device
//! refuses or panics, or the grant is forgotten, the buffer is leaked. So no peer reaches memory that is in use again.

mod grantable;
mod opening;

use std::fmt;
use std::mem::MaybeUninit;

pub use grantable::Grantable;

use crate::attach::{self, Attachment};
use crate::cache::AdoptError;
use crate::device::verbs::Verbs;
use crate::device::{Access, Descriptor, Device, RemoteKey};
use crate::error::{Error, ErrorKind};
use crate::os::notice;
use opening::Opening;

/// Why a buffer was not granted, and the buffer. `?` turns it into an [`Error`].
pub type GrantError<B> = AdoptError<B>;

/// A buffer that peers can reach until it is [revoked](Self::revoke) or dropped. From [`Attachment::grant`].
///
/// Its key opens these bytes, with the rights that were named, and nothing else. **The key is not tied to a peer:**
/// it works from every connection in the protection domain, and it can be guessed. Give peers that must not reach
/// each other's grants a domain each.
///
/// It keeps the device attached. Dropping it calls the device, and forgetting it leaks the buffer.
///
/// ```
/// use rdma_heap::Access;
///
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// let grant = nic.grant(b"a value".to_vec(), Access::REMOTE_READ)?;
/// let descriptor = grant.descriptor();
/// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_ok());
/// assert_eq!(grant.get().unwrap(), b"a value");
///
/// drop(grant);
/// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_err());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[must_use = "peers have access only while the grant lives"]
pub struct Grant<B, D: Device = Verbs> {
    /// `None` once the key has ended or failed to. `MaybeUninit` keeps the compiler from taking a `Box` that peers
    /// are writing for unique, and keeps a panic from dropping it.
    buffer: Option<MaybeUninit<B>>,
    opening: Opening<D>,
    nic: Attachment<D>,
    key: D::Key,
    address: usize,
    len: usize,
    access: Access,
}

impl<D: Device<Key: RemoteKey>> Attachment<D> {
    /// Takes over a buffer, and gives peers `access` to exactly its bytes: its length, not its capacity.
    ///
    /// It costs a registration, or a work request if the device has [memory windows](Verbs::with_memory_windows)
    /// and the buffer is the heap's.
    ///
    /// ```
    /// use rdma_heap::Access;
    ///
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let grant = nic.grant(vec![0u8; 4096], Access::REMOTE_WRITE)?;
    /// let descriptor = grant.descriptor(); // Send this to the peer, and hear that it has written.
    /// let written: Vec<u8> = grant.revoke()?;
    /// assert_eq!(descriptor.length, written.len() as u64);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `access` has no remote right, or would let anything write a
    /// buffer that may only be read. Otherwise whatever stopped the registration, such as
    /// [`Memlock`](ErrorKind::Memlock) once no idle registration is left to end. The error has the buffer.
    pub fn grant<B: Grantable>(&self, buffer: B, access: Access) -> Result<Grant<B, D>, GrantError<B>> {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it was initialised on the line above.
        let borrowed = unsafe { buffer.assume_init_mut() };
        // SAFETY: the grant keeps the buffer and a clone of this attachment until it has closed the opening. It
        // lends the buffer only through `get`, and only if nothing can write it.
        match unsafe { self.open(borrowed, access) } {
            Ok((key, opening, address, len)) => {
                Ok(Grant { buffer: Some(buffer), opening, nic: self.clone(), key, address, len, access })
            }
            // SAFETY: it is still initialised, and no key was made.
            Err(error) => Err(GrantError { error, buffer: unsafe { buffer.assume_init() } }),
        }
    }

    /// Checks that the grant is possible, and lets peers in. Returns the buffer's address and length too.
    ///
    /// # Safety
    /// Until the opening is closed, the caller keeps the buffer and this attachment, never borrows the buffer
    /// mutably, and does not borrow it at all if `access` allows writing.
    unsafe fn open<B: Grantable>(
        &self,
        buffer: &mut B,
        access: Access,
    ) -> Result<(D::Key, Opening<D>, usize, usize), Error> {
        let registrar = self.registrar();
        registrar.check_process()?;
        if !access.is_remote() {
            let text = format_args!(
                "a grant of {access:?} gives peers nothing. Name REMOTE_READ, REMOTE_WRITE or REMOTE_ATOMIC."
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if !registrar.limits.keyed {
            let text = format_args!("{} finds memory by address, so it has no key to grant.", registrar.name);
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        if !registrar.limits.ends_keys {
            let text = format_args!("{} could not revoke a grant. {}", registrar.name, attach::KEYS_LINGER);
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let memory = match access.contains(Access::LOCAL_WRITE) {
            true => buffer.memory_mut().ok_or_else(|| read_only::<B>(access))?,
            false => buffer.memory(),
        };
        let address = memory.as_ptr().expose_provenance();
        // SAFETY: a `Grantable` keeps its pages, and gives them for writing only if any bytes are valid there.
        let (key, opening) = unsafe { Opening::new(self, memory, access) }?;
        Ok((key, opening, address, memory.len()))
    }
}

fn read_only<B>(access: Access) -> Error {
    let text = format_args!(
        "`{}` may only be read, so it cannot be granted {access:?}. Grant REMOTE_READ alone, or a `Vec<u8>`.",
        std::any::type_name::<B>()
    );
    Error::new(ErrorKind::InvalidInput, text)
}

impl<B, D: Device> Grant<B, D> {
    /// What a peer needs to reach the buffer. For an empty buffer, it opens nothing.
    pub fn descriptor(&self) -> Descriptor<<D::Key as RemoteKey>::Rkey>
    where
        D::Key: RemoteKey,
    {
        self.key.describe(self.address as u64, self.len as u64)
    }

    /// The buffer, if the grant is for [`REMOTE_READ`](Access::REMOTE_READ) alone. Otherwise its bytes may change
    /// at any moment, and only [`revoke`](Self::revoke) gives them.
    pub fn get(&self) -> Option<&B> {
        let buffer = self.buffer.as_ref().filter(|_| !self.access.contains(Access::LOCAL_WRITE))?;
        // SAFETY: it is initialised while it is there, and no device can write its bytes.
        Some(unsafe { buffer.assume_init_ref() })
    }

    /// Whether it uses a memory window, and so has registered nothing of its own.
    pub fn is_window(&self) -> bool {
        matches!(self.opening, Opening::Window(..))
    }

    /// Ends peers' access, and returns the buffer. A transfer that is under way fails, and may have moved some of
    /// its bytes. On verbs, a peer's queue pair is of no further use once it has tried a revoked key.
    ///
    /// # Errors
    /// If the device refuses. Peers may then still have access, so the buffer is leaked. A forked child gets
    /// [`Forked`](ErrorKind::Forked), and its parent's grant stays open.
    pub fn revoke(mut self) -> Result<B, Error> {
        self.nic.registrar().check_process()?;
        Ok(self.end()?.expect("only `revoke` and `drop` end a grant"))
    }

    /// Shuts peers out and gives the buffer, or `None` if that has been tried before.
    fn end(&mut self) -> Result<Option<B>, Error> {
        let Some(buffer) = self.buffer.take() else { return Ok(None) };
        if let Err(error) = self.opening.close(&self.nic, self.len) {
            let text =
                format_args!("{error} Peers may still reach the granted buffer, so it is never freed.");
            return Err(Error::new(error.kind(), text).with_errno(error.raw_os_error()));
        }
        // SAFETY: it was initialised while it was there, and peers can no longer write it.
        Ok(Some(unsafe { buffer.assume_init() }))
    }
}

impl<B, D: Device> Drop for Grant<B, D> {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            notice::once!(Other, "{error}");
        }
    }
}

/// Leaves the key out, since whoever has it has the access.
impl<B, D: Device> fmt::Debug for Grant<B, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant")
            .field("len", &self.len)
            .field("access", &self.access)
            .field("is_window", &self.is_window())
            .finish_non_exhaustive()
    }
}
