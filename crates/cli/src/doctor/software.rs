//! What a program meets beyond registration: `fork`, the cache's monitor, MPI and libfabric.

use std::env;

use rdma_heap::ErrorKind;
use rdma_heap::internal::system;
use rdma_heap::libfabric::survey::Survey;

use super::finding::{Finding, Status};
use crate::installed;

/// Checks that a fork leaves pinned pages with the parent. `None` where there is no libibverbs to ask.
pub(super) fn fork() -> Option<Finding> {
    Some(match system::library().ok()?.kernel_copies_on_fork {
        true => {
            Finding::new("fork", Status::Ok, "safe: the kernel gives a child its own copy of pinned pages")
        }
        false => Finding::new(
            "fork",
            Status::Warning,
            "after a fork, the NIC may use pages that the parent has lost",
        )
        .fix("Start children with posix_spawn, or before attaching")
        .fix("As root: upgrade to Linux 5.12 or later"),
    })
}

pub(super) fn userfaultfd() -> Finding {
    match system::can_watch() {
        Ok(()) => Finding::new(
            "userfaultfd",
            Status::Ok,
            "works, so registrations of foreign buffers can be cached",
        ),
        Err(why) => Finding::from_message("userfaultfd", Status::Note, &why.replacen("; ", "\n", 1))
            .detail("a foreign buffer is then registered anew for each use; the heap is not affected")
            .first_fix("Allocate buffers from the heap, or have the cache adopt them"),
    }
}

pub(super) fn mpi() -> Finding {
    match installed::mpi_library() {
        Ok(path) => {
            Finding::new("mpi", Status::Ok, format_args!("`rdma-heap run` preloads {}", path.display()))
        }
        Err(why) => Finding::from_message("mpi", Status::Note, &why).detail("only `rdma-heap run` needs it"),
    }
}

pub(super) fn libfabric(has_device: bool) -> Finding {
    let survey = match Survey::take() {
        Ok(survey) => survey,
        Err(error) if error.kind() == ErrorKind::NoLibrary => {
            return Finding::new(
                "libfabric",
                Status::Note,
                "not installed; only programs that use it need it",
            );
        }
        Err(error) => return Finding::from_message("libfabric", Status::Warning, &error.to_string()),
    };
    let (major, minor) = survey.version;
    let names: Vec<_> = survey.providers.iter().map(|provider| provider.name.as_str()).collect();
    let offers =
        if names.is_empty() { "no provider".into() } else { format!("in order: {}", names.join(", ")) };
    let mut finding =
        Finding::new("libfabric", Status::Ok, format_args!("version {major}.{minor} offers {offers}"));
    let chosen = env::var_os("FI_PROVIDER");
    if let Some(chosen) = &chosen {
        finding = finding.detail(format_args!("FI_PROVIDER is {chosen:?}"));
    }
    let trouble = match survey.first_choice_is_sockets() {
        Some(name) if has_device => {
            format!("its first choice, {name}, uses sockets although there is an RDMA device")
        }
        None if names.is_empty() => "no program can use it".into(),
        _ => return finding,
    };
    let fix = match chosen.is_some() || names.iter().any(|name| name.starts_with("verbs")) {
        true => "Set FI_PROVIDER=verbs, or to your fabric's own provider, such as efa",
        false => "`FI_PROVIDER=verbs FI_LOG_LEVEL=info fi_info` says why it passes over the device",
    };
    finding.at_least(Status::Warning).detail(trouble).fix(fix)
}
