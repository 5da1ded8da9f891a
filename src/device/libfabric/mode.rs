//! What a domain's attributes mean for its registrations. A mode that we cannot serve is refused here.

use std::ffi::c_int;

use super::ffi::*;
use crate::device::Access;

/// The bits that we serve. The last four concern only counters, collectives, device memory and transfers
/// that a GPU starts, none of which our registrations ask for.
const SERVED: c_int = FI_MR_BASIC
    | FI_MR_SCALABLE
    | FI_MR_LOCAL
    | FI_MR_VIRT_ADDR
    | FI_MR_ALLOCATED
    | FI_MR_PROV_KEY
    | FI_MR_ENDPOINT
    | FI_MR_RMA_EVENT
    | FI_MR_COLLECTIVE
    | FI_MR_HMEM
    | FI_MR_XPU_DESC;

const REFUSED: [(c_int, &str); 2] = [
    (FI_MR_RAW, "FI_MR_RAW, whose keys each peer must map first"),
    (FI_MR_MMU_NOTIFY, "FI_MR_MMU_NOTIFY, which must be told of every change of pages"),
];

/// How a domain wants its memory registered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mode {
    /// Peers use our virtual addresses, not offsets into the registration.
    pub(super) virtual_addresses: bool,
    /// The bits that a key of our choosing may have, or `None` if the provider chooses.
    pub(super) key_mask: Option<u64>,
    pub(super) pins: bool,
    /// Local buffers need descriptors.
    pub(super) local: bool,
    /// Transfers are to be given null descriptors, so that each of the domain's links deals with the buffer itself.
    pub(super) hides_descriptors: bool,
    /// A region with remote rights must be bound to an endpoint, and enabled.
    pub(super) binds: bool,
    /// An endpoint, too, may be used on any thread.
    pub(super) thread_safe: bool,
    /// It is cxi, with keys of its own choosing.
    pub(super) may_cache_keys: bool,
    /// It is lnx, which takes its regions from a pool that has no lock.
    pub(super) needs_lock: bool,
}

impl Mode {
    /// Reads a domain's attributes.
    ///
    /// `info_mode` is the `fi_info`'s own. The error is words that can follow the domain's name.
    pub(super) fn of(
        provider: &str,
        domain: &str,
        attributes: &DomainAttr,
        info_mode: u64,
    ) -> Result<Self, String> {
        const ANOTHER: &str =
            "Leave it out of the hints' mr_mode, or choose another provider with FI_PROVIDER";
        const ANY_THREAD: &str = "but the heap registers and deregisters on any thread. Ask in the hints for";
        let (bits, key_size) = (attributes.mr_mode, attributes.mr_key_size);
        // It reports whatever threading was asked for. Its data path reads that table too, so no lock of ours helps.
        if has_layer(provider, "opx") {
            return Err("is not supported: opx edits its table of keys with no lock, even under FI_THREAD_SAFE, \
                        and the heap registers and deregisters on any thread. Choose psm2 or verbs with FI_PROVIDER."
                .into());
        }
        if let Some((_, name)) = REFUSED.iter().find(|(bit, _)| bits & bit != 0) {
            return Err(format!("needs {name}; that is not supported. {ANOTHER}."));
        }
        if bits & !SERVED != 0 {
            return Err(format!(
                "needs mr_mode {:#x}, which is newer than this library. {ANOTHER}.",
                bits & !SERVED
            ));
        }
        if key_size > size_of::<u64>() {
            return Err(format!(
                "has keys of {key_size} bytes, which need FI_MR_RAW; at most 8 are supported."
            ));
        }
        if attributes.threading == FI_THREAD_DOMAIN {
            return Err(format!(
                "uses FI_THREAD_DOMAIN, {ANY_THREAD} FI_THREAD_SAFE or FI_THREAD_COMPLETION."
            ));
        }
        if attributes.control_progress == FI_PROGRESS_CONTROL_UNIFIED {
            return Err(format!("uses FI_PROGRESS_CONTROL_UNIFIED, {ANY_THREAD} FI_PROGRESS_MANUAL."));
        }
        // The mode of libfabric 1.4 stands for three of today's bits.
        let has = |bit| bits & (bit | FI_MR_BASIC) != 0;
        // It also had a bit elsewhere for local buffers, which today's bits override.
        let is_old = bits & !(FI_MR_BASIC | FI_MR_SCALABLE) == 0;
        let local = if is_old { info_mode & FI_LOCAL_MR != 0 } else { bits & FI_MR_LOCAL != 0 };
        if is_rxm(provider) && local && !has(FI_MR_VIRT_ADDR) {
            return Err(format!(
                "has FI_MR_LOCAL without FI_MR_VIRT_ADDR. ofi_rxm would then take a large message from the start \
                 of its registration, wherever the buffer is. {ANOTHER}."
            ));
        }
        // lnx ties a descriptor for good to the linked domain that first uses it, and then hands that domain's own
        // descriptor to the others. Its name for itself is theirs, joined with `+`.
        let has_several_links = domain.contains('+');
        // It would also have the link register a whole region, and does not say which provider that is. The two whose
        // domains can be known by name give peers no right to it.
        let adds_no_rights = domain == "shm" || domain.starts_with("cxi");
        let hides_descriptors = provider == "lnx" && (has_several_links || !adds_no_rights);
        if hides_descriptors && local {
            return Err(format!(
                "has FI_MR_LOCAL, and several links or one that may open registered memory to peers. The heap gives \
                 lnx no descriptors there. {ANOTHER}."
            ));
        }
        // A provider that names no size takes at least four bytes.
        let key_bits = 8 * if key_size == 0 { 4 } else { key_size };
        Ok(Self {
            virtual_addresses: has(FI_MR_VIRT_ADDR),
            key_mask: (!has(FI_MR_PROV_KEY)).then_some(u64::MAX >> (64 - key_bits)),
            pins: has(FI_MR_ALLOCATED),
            local,
            hides_descriptors,
            binds: bits & FI_MR_ENDPOINT != 0,
            thread_safe: attributes.threading == FI_THREAD_SAFE,
            may_cache_keys: provider == "cxi" && has(FI_MR_PROV_KEY),
            needs_lock: provider == "lnx",
        })
    }
}

/// Rights that a provider gives peers unasked.
#[derive(Clone, Copy, Debug)]
pub(super) struct Implied {
    pub(super) access: Access,
    /// It adds them to each registration that has this right.
    pub(super) added_to: Access,
    /// Why, and how to stop it where that can be done.
    pub(super) cause: &'static str,
}

impl Implied {
    pub(super) const VERBS_CACHE: Self = Self {
        access: Access::REMOTE_READ.union(Access::REMOTE_WRITE),
        added_to: Access::LOCAL_READ,
        cause: "the verbs provider's registration cache ignores access flags. Turn that cache off with \
                FI_MR_CACHE_MAX_COUNT=0",
    };

    pub(super) const IWARP: Self = Self {
        access: Access::REMOTE_WRITE,
        added_to: Access::LOCAL_WRITE,
        cause: "on iWARP, the answer to an RDMA read arrives as a peer's write, so the verbs provider opens whatever \
                may be read into. Give peers that right yourself",
    };

    /// Whether the user has turned libfabric's caches off.
    pub(super) fn caches_are_off() -> bool {
        let is = |name, value| std::env::var_os(name).is_some_and(|it| it == value);
        is("FI_MR_CACHE_MAX_COUNT", "0") || is("FI_MR_CACHE_MONITOR", "disabled")
    }

    /// The rights that a provider adds because it sends a large message by having the peer fetch it, if it does.
    pub(super) fn by_rendezvous(provider: &str, mode: Mode) -> Option<Self> {
        let rxm = is_rxm(provider) && mode.local;
        // efa opens whatever may be received into. With this variable, so does ofi_rxm.
        let efa = provider == "efa";
        let writes = efa || std::env::var_os("FI_OFI_RXM_USE_RNDV_WRITE").is_some();
        (rxm || efa).then_some(Self {
            access: if writes { Access::REMOTE_READ | Access::REMOTE_WRITE } else { Access::REMOTE_READ },
            added_to: Access::LOCAL_READ,
            cause: "this provider moves large messages by RDMA on their buffers. Give peers that right yourself",
        })
    }
}

fn has_layer(provider: &str, name: &str) -> bool {
    provider.split(';').any(|layer| layer == name)
}

fn is_rxm(provider: &str) -> bool {
    has_layer(provider, "ofi_rxm")
}

/// The flags for sending and receiving messages, where they are of use.
///
/// Without `FI_MR_LOCAL`, ofi_rxm ignores our descriptors, and these would only open the memory to peers.
pub(super) fn message_flags(provider: &str, mode: Mode) -> u64 {
    if is_rxm(provider) && !mode.local { 0 } else { FI_SEND | FI_RECV }
}

/// `access` as libfabric's flags, with no more of `FI_SEND` and `FI_RECV` than `messages`.
pub(super) fn flags(access: Access, messages: u64) -> u64 {
    let rights = [
        (Access::LOCAL_READ, FI_WRITE | (FI_SEND & messages)),
        (Access::LOCAL_WRITE, FI_READ | (FI_RECV & messages)),
        (Access::REMOTE_READ, FI_REMOTE_READ),
        (Access::REMOTE_WRITE, FI_REMOTE_WRITE),
        // There is no flag for atomics, and those that fetch need both.
        (Access::REMOTE_ATOMIC, FI_REMOTE_READ | FI_REMOTE_WRITE),
    ];
    rights.iter().filter(|(right, _)| access.contains(*right)).fold(0, |all, (_, flags)| all | flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_that_fetches_large_messages_is_known_by_what_it_opens() {
        let implied = |provider, local| {
            let mode = Mode { virtual_addresses: true, pins: true, local, ..Mode::default() };
            Implied::by_rendezvous(provider, mode).map(|implied| implied.access)
        };
        for local in [false, true] {
            assert_eq!(implied("efa", local), Some(Access::REMOTE_READ | Access::REMOTE_WRITE));
            assert_eq!(implied("tcp", local), None);
        }
        assert_eq!(implied("tcp;ofi_rxm", true), Some(Access::REMOTE_READ));
        assert_eq!(implied("tcp;ofi_rxm", false), None);
    }
}
