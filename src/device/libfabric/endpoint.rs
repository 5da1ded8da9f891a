//! Providers that ask for `FI_MR_ENDPOINT`, as Slingshot's `cxi` always does.
//!
//! Peers reach a region there only through one endpoint, and its key exists only once it has been bound
//! to that and enabled. A region with local rights needs none of this.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::NonNull;

use super::{Domain, MemoryRegion, ffi};
use crate::device::Access;
use crate::error::{Error, ErrorKind};
use crate::size::Size;

impl Domain {
    /// Gives the `struct fid_ep *` through which peers will reach memory, for a provider that asks for
    /// `FI_MR_ENDPOINT`. Each registration with remote rights is bound to it and enabled. Local rights work
    /// without this call. Other providers have no use for the endpoint, so a portable program may always give it.
    ///
    /// `owner` is whatever keeps the endpoint open. It is dropped just before the domain's.
    ///
    /// ```no_run
    /// use rdma_heap::{Access, Arena, libfabric::Domain};
    ///
    /// # let (fid_domain, fi_info, fid_ep) = (std::ptr::null_mut(), std::ptr::null(), std::ptr::null_mut());
    /// // SAFETY: the endpoint is the domain's and is enabled, and neither is ever closed.
    /// let device = unsafe { Domain::from_raw(fid_domain, fi_info, ())?.with_endpoint(fid_ep, ()) }?;
    /// let fabric = rdma_heap::attach(device)?;
    /// let inboxes = Arena::builder().expose(&fabric, Access::REMOTE_WRITE).build()?;
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is null or no endpoint.
    /// [`Unsupported`](ErrorKind::Unsupported) if the provider needs it, but the domain is not `FI_THREAD_SAFE`.
    ///
    /// # Safety
    /// `endpoint` is null, or a libfabric object of this domain that stays open until `owner` is dropped.
    pub unsafe fn with_endpoint(
        mut self,
        endpoint: *mut c_void,
        owner: impl Send + 'static,
    ) -> Result<Self, Error> {
        self.owners.insert(0, Box::new(owner));
        self.check_process()?;
        let endpoint = NonNull::new(endpoint.cast::<ffi::Fid>())
            // SAFETY: it is an open object, and each of those begins with its class.
            .filter(|endpoint| unsafe { endpoint.as_ref() }.fclass == ffi::FI_CLASS_EP)
            .ok_or(Error::fixed(
                ErrorKind::InvalidInput,
                "the libfabric endpoint is null or not a fid_ep; check the result of fi_endpoint",
            ))?;
        if !self.mode.binds {
            return Ok(self);
        }
        // At any other level, cxi takes no lock on an endpoint, and enabling or closing a region edits it.
        if !self.mode.thread_safe {
            let text = format_args!(
                "{} binds memory to an endpoint, and the heap does that on any thread. Ask in the hints for \
                 FI_THREAD_SAFE.",
                self.name
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.endpoint = Some(endpoint);
        self.caches_keys = self.mode.may_cache_keys && self.cxi_caches_keys();
        Ok(self)
    }

    /// Whether cxi makes keys that are only addresses in one table of the NIC's, which it opens to peers whole.
    fn cxi_caches_keys(&self) -> bool {
        let ask = |option| {
            let (fid, mut answer) = (self.raw.as_ptr().cast::<ffi::Fid>(), 0u64);
            // SAFETY: the domain is open, and each of these options writes one `bool`.
            let status = unsafe { ((*(*fid).ops).control)(fid, option, (&raw mut answer).cast()) };
            (status == 0).then_some(answer != 0)
        };
        // A release that cannot be asked is taken to have the default, unless the user has changed it.
        let by_variable = || std::env::var_os("FI_CXI_PROV_KEY_CACHE").is_none_or(|value| value != "0");
        ask(ffi::FI_OPT_CXI_GET_PROV_KEY_CACHE).unwrap_or_else(by_variable)
            && ask(ffi::FI_OPT_CXI_GET_MR_MATCH_EVENTS) != Some(true)
    }

    /// The endpoint to which a region with these rights must be bound, if any.
    pub(super) fn endpoint_for(&self, access: Access) -> Result<Option<NonNull<ffi::Fid>>, Error> {
        if !(self.mode.binds && access.is_remote()) {
            return Ok(None);
        }
        let why = match self.endpoint {
            None => {
                "it has FI_MR_ENDPOINT, so peers reach memory only through an endpoint. Give it one with \
                 `Domain::with_endpoint` (in C, the option `endpoint`)"
            }
            Some(_) if self.caches_keys && !self.accepts_implied => {
                "with its key cache on, a key lets peers read and write all registered memory, and outlives its \
                 registration. Set FI_CXI_PROV_KEY_CACHE=0, or accept this with `Domain::with_implied_rights` (in \
                 C, RDMA_HEAP_ATTACH_IMPLIED_RIGHTS)"
            }
            endpoint => return Ok(endpoint),
        };
        let text = format_args!("{} cannot register memory for {access:?}: {why}.", self.name);
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// Binds a region of `len` bytes and enables it, or else closes it.
    ///
    /// # Safety
    /// `endpoint` came from [`Self::endpoint_for`], and the region from this domain.
    pub(super) unsafe fn bind_and_enable(
        &self,
        region: MemoryRegion,
        endpoint: NonNull<ffi::Fid>,
        len: usize,
    ) -> Result<MemoryRegion, Error> {
        // SAFETY: its owner outlasts every registration, and the domain is `FI_THREAD_SAFE`.
        let (call, code, advice): (_, c_int, _) = if let Err(code) = unsafe { region.bind(endpoint) } {
            (
                "fi_mr_bind",
                code,
                "The endpoint must be this domain's, and fi_enable must have been called on it",
            )
        } else if let Err(code) = region.enable() {
            ("fi_mr_enable", code, "The NIC may have no room for another region; FI_LOG_LEVEL=warn may say")
        } else {
            return Ok(region);
        };
        // No peer can reach it, so failing to close it would lose nothing but the provider's own record.
        _ = region.close();
        let errno = (code < ffi::FI_ERRNO_OFFSET).then_some(code);
        let cause = errno
            .map_or(format!("libfabric error {code}"), |it| io::Error::from_raw_os_error(it).to_string());
        let text = format_args!(
            "{} could not open {} to peers: {call} failed: {cause}. {advice}.",
            self.name,
            Size(len)
        );
        Err(Error::new(ErrorKind::Device, text).with_errno(errno))
    }
}
