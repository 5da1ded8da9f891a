//! Which node a rank is on, and how it reaches the others there.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use rdma_heap::internal;

use crate::fabric;
use crate::mpi::Mpi;

/// Tells this node from the job's others.
pub(crate) fn id() -> u64 {
    static ID: LazyLock<u64> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default().hash(&mut hasher);
        hasher.finish()
    });
    *ID
}

/// Whether MPI may put a window whose ranks are all on one node in memory that they share.
///
/// Such a window is left to MPI. A created one would be slower, and a put to it may wait until its target calls MPI.
/// Open MPI 4.1's usual component even refuses to create one for a single rank, and crashes on another.
pub(crate) fn shares_memory(mpi: &Mpi) -> bool {
    let text = |name: &'static CStr| internal::value_of(name).and_then(|text| str::from_utf8(text).ok());
    let ucx_shares = ucx_shares_memory(text(c"UCX_TLS").unwrap_or("all"));
    if mpi.is_open_mpi {
        let component_shares = |name: &str| name != "pt2pt" && (name != "ucx" || ucx_shares);
        return text(c"OMPI_MCA_osc").is_none_or(|chosen| chosen.split(',').any(component_shares));
    }
    let names = [c"MPIR_CVAR_NOLOCAL", c"MPIR_CVAR_NO_LOCAL", c"MPICH_NOLOCAL", c"MPICH_NO_LOCAL"];
    let treats_ranks_as_apart =
        names.into_iter().filter_map(text).any(|text| internal::switch(text) == Some(true));
    !treats_ranks_as_apart || ucx_shares && !fabric::is_on_verbs()
}

/// Whether a value of `UCX_TLS` leaves UCX a transport whose memory the ranks share.
///
/// The rules are those of `ucp_transports_list_search` in UCX. A backslash before a name says that it is a transport's
/// and not an alias. A name that ends in `:aux` only sets up connections, so it neither allows nor denies one for data.
fn ucx_shares_memory(list: &str) -> bool {
    let (is_denial, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    if list == "all" {
        return true;
    }
    let has = |transport: &str| {
        list.split(',').any(|name| match name.strip_prefix('\\') {
            Some(exact) => exact == transport,
            None => [transport, "sm", "shm", "mm"].contains(&name),
        })
    };
    // Few machines have `xpmem`, so a list that denies the other two is taken to leave none.
    if is_denial { !(has("posix") && has("sysv")) } else { has("posix") || has("sysv") || has("xpmem") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_transports_is_read_as_ucx_reads_it() {
        for list in ["all", "rc,sm,self", "posix", "^tcp", "^posix"] {
            assert!(ucx_shares_memory(list), "{list}");
        }
        for list in ["rc_verbs,ud_verbs,self", "tcp,self", "^sm", "^posix,sysv", "rc,cma"] {
            assert!(!ucx_shares_memory(list), "{list}");
        }
    }

    #[test]
    fn a_backslash_names_a_transport_and_never_an_alias() {
        for list in [r"\posix,self", r"rc,\sysv", r"^\posix", r"^\sm"] {
            assert!(ucx_shares_memory(list), "{list}");
        }
        for list in [r"^\posix,\sysv", r"\sm,tcp", r"\tcp,self"] {
            assert!(!ucx_shares_memory(list), "{list}");
        }
    }

    #[test]
    fn a_transport_that_only_sets_up_connections_shares_nothing() {
        assert!(!ucx_shares_memory("rc,sm:aux"));
        assert!(ucx_shares_memory("^sm:aux"));
    }
}
