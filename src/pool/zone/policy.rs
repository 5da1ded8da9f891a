//! What a zone is like.

use crate::os::fork::Process;
use crate::space::{FileBacking, GRAIN, PageSource};

/// Who may reach a zone's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The global pool's, which arenas may share as its guests.
    Local,
    /// Only arenas have it, and it gets each attachment's own rights.
    Placed,
    /// An arena's that peers can reach through the attachments that it names. Others have local access.
    Exposed,
    /// An arena's that only lazy attachments register.
    ExposedLazily,
}

/// Who has a zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum User {
    /// A pool of the global allocator's, and the arenas that are its guests. It has a class map.
    Home,
    /// This crate's own allocations. Its grains are never opened, so no cache gets its blocks.
    Essentials,
    /// One arena, or several as its guests. The pages of its permanent grains stay even when they are idle.
    Arena,
}

/// Where a zone puts its slabs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlabGrains {
    /// Among its large blocks, since it has too few grains to keep them apart.
    Shared,
    /// In grains that have nothing else. A small block that lives for ever then holds little, and a registration can
    /// leave small blocks out.
    Apart,
}

/// A zone that has only its permanent grains, and never drops a page of them.
#[derive(Clone, Copy)]
pub(crate) struct Stable {
    /// Every extent begins a multiple of this many units from the start.
    pub(crate) stride: usize,
    /// In a child, registering it would copy all of it. So that waits until it is asked for.
    pub(crate) process: Process,
}

/// It does not change once the zone has grains.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) user: User,
    pub(crate) purpose: Purpose,
    pub(crate) source: PageSource,
    /// The file that its grains are mapped from, for as long as it has an owner.
    pub(crate) file: Option<FileBacking>,
    pub(crate) stable: Option<Stable>,
    /// Only this much of each grain is used. Less than all is for an arena that is far smaller than one.
    pub(crate) usable: usize,
    pub(crate) slabs: SlabGrains,
    /// Its permanent grains are to be one registration, even on a lazy attachment.
    pub(crate) registers_whole: bool,
    /// The process may pin only a few grains. Once any is registered, a block of half a grain or more
    /// shares none, so that nothing keeps its registration when it has gone.
    pub(crate) is_cramped: bool,
    /// It is mapped on base pages, and gets huge ones only where they cannot waste memory. See [`pages`](super::pages).
    pub(crate) is_sparing_of_pages: bool,
    /// A registration is widened only over grains that have all their pages, so that it places no others.
    pub(crate) keeps_first_touch: bool,
}

impl Policy {
    pub(crate) fn new(user: User, purpose: Purpose, source: PageSource) -> Self {
        Self {
            user,
            purpose,
            source,
            file: None,
            stable: None,
            usable: GRAIN,
            slabs: SlabGrains::Shared,
            registers_whole: false,
            is_cramped: false,
            is_sparing_of_pages: false,
            keeps_first_touch: false,
        }
    }

    /// Whether it may keep 16 MiB however little is live. The bound on memory has room for that only once, so only the
    /// heap has it, and the arena that stands in for the heap under MPI.
    pub(super) fn has_slack(&self) -> bool {
        self.user == User::Home || self.purpose == Purpose::ExposedLazily
    }

    /// The grains in one page, or 1 if its pages are smaller.
    pub(super) fn grains_per_page(&self) -> usize {
        self.source.pages.hugetlb_size().map_or(1, |page| page / GRAIN)
    }

    /// Whether pages may be dropped while they stay mapped. A hugetlb page may not be there to fault in again, which
    /// would be `SIGBUS`, and see [`keeps_pages`](Self::keeps_pages).
    pub(super) fn is_purgeable(&self) -> bool {
        !self.keeps_pages() && self.source.pages.hugetlb_size().is_none()
    }

    /// Whether another process or another library may have pinned its pages, and would go on using the old ones.
    pub(super) fn keeps_pages(&self) -> bool {
        self.file.is_some() || self.stable.is_some()
    }
}
