//! What the user chose, in code or in `RDMA_HEAP_*`. Nothing here allocates.

mod variables;

use std::fmt;

pub use variables::{VARIABLES, Variable, switch, switch_variable, value_of};
pub(crate) use variables::{name_in, profile_folder};

use crate::size::{GIB, KIB};

/// The heap's settings, for [`RdmaHeap::with`](crate::RdmaHeap::with).
///
/// Each is overridden by the variable named beside it. A value that cannot be honoured gets one line
/// on standard error and the default, and makes [`check_settings`](crate::check_settings) fail.
///
/// ```
/// use rdma_heap::{RdmaHeap, Settings};
///
/// // One region for good, and so one registration.
/// #[global_allocator]
/// static HEAP: RdmaHeap = RdmaHeap::with(Settings::new().initial(256 << 20).limit(256 << 20));
///
/// fn main() -> Result<(), rdma_heap::Error> {
///     rdma_heap::check_settings()?;
///     assert_eq!(rdma_heap::settings()?.get_limit(), Some(256 << 20));
///     Ok(())
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Settings {
    pub(crate) initial: Option<usize>,
    pub(crate) limit: Option<usize>,
    pub(crate) largest_region: usize,
    pub(crate) pages: Pages,
    pub(crate) base: Option<usize>,
    pub(crate) numa_node: Option<u32>,
    pub(crate) upkeep: bool,
    pub(crate) report: Report,
    /// Whether `RDMA_HEAP_PROFILE` names a folder.
    pub(crate) profile: bool,
    pub(crate) profile_rate: usize,
    pub(crate) check: bool,
}

impl Settings {
    /// The defaults.
    pub const fn new() -> Self {
        Self {
            initial: None,
            limit: None,
            largest_region: GIB,
            pages: Pages::Auto,
            base: None,
            numa_node: None,
            upkeep: true,
            report: Report::Off,
            profile: false,
            profile_rate: 512 * KIB,
            check: false,
        }
    }

    /// The size of the first region, which is never released (`RDMA_HEAP_INITIAL`). The default is
    /// 64 MiB, or a quarter of the memlock limit if that is less.
    pub const fn initial(self, bytes: usize) -> Self {
        Self { initial: Some(bytes), ..self }
    }

    /// The most memory that the global pool and the local arenas may hold (`RDMA_HEAP_LIMIT`).
    pub const fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// The most that the heap grows by at once, unless one block needs more
    /// (`RDMA_HEAP_LARGEST_REGION`). The default is 1 GiB.
    pub const fn largest_region(self, bytes: usize) -> Self {
        Self { largest_region: bytes, ..self }
    }

    /// The pages behind the heap (`RDMA_HEAP_PAGES`).
    pub const fn pages(self, pages: Pages) -> Self {
        Self { pages, ..self }
    }

    /// The heap's address, a multiple of its [`size`](crate::size) (`RDMA_HEAP_BASE`).
    pub const fn base(self, address: usize) -> Self {
        Self { base: Some(address), ..self }
    }

    /// The NUMA node to take pages from while it has any (`RDMA_HEAP_NUMA_NODE`).
    pub const fn numa_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }

    /// Whether the first attachment or arena starts a thread that releases idle memory
    /// (`RDMA_HEAP_UPKEEP`). Without it, call [`trim`](crate::trim).
    pub const fn upkeep(self, on: bool) -> Self {
        Self { upkeep: on, ..self }
    }

    /// The value of [`initial`](Self::initial), or `None` for the default.
    pub const fn get_initial(&self) -> Option<usize> {
        self.initial
    }

    /// The value of [`limit`](Self::limit), if there is one.
    pub const fn get_limit(&self) -> Option<usize> {
        self.limit
    }

    /// The value of [`largest_region`](Self::largest_region).
    pub const fn get_largest_region(&self) -> usize {
        self.largest_region
    }

    /// The value of [`pages`](Self::pages).
    pub const fn get_pages(&self) -> Pages {
        self.pages
    }

    /// The value of [`base`](Self::base), or `None` if the heap chooses.
    pub const fn get_base(&self) -> Option<usize> {
        self.base
    }

    /// The value of [`numa_node`](Self::numa_node), if there is one.
    pub const fn get_numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The value of [`upkeep`](Self::upkeep).
    pub const fn get_upkeep(&self) -> bool {
        self.upkeep
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}

/// The pages behind a region. All but `Auto` are strict: allocation fails rather than fall back.
///
/// ```
/// use rdma_heap::{Pages, Settings};
///
/// let settings = Settings::new().pages(Pages::Huge2M);
/// assert_eq!(settings.get_pages().to_string(), "2M"); // as RDMA_HEAP_PAGES spells it
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pages {
    /// Transparent huge pages, or where those are off, base pages. That fallback is reported.
    #[default]
    Auto,
    /// Transparent huge pages.
    Transparent,
    /// 2 MiB pages from the hugetlb pool.
    Huge2M,
    /// 1 GiB pages from the hugetlb pool.
    Huge1G,
    /// The kernel's base pages.
    Base,
}

impl Pages {
    pub(crate) const ALL: [Self; 5] = [Self::Auto, Self::Transparent, Self::Huge2M, Self::Huge1G, Self::Base];

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Transparent => "transparent",
            Self::Huge2M => "2M",
            Self::Huge1G => "1G",
            Self::Base => "base",
        }
    }

    pub(crate) fn hugetlb_size(self) -> Option<usize> {
        match self {
            Self::Huge2M => Some(2 << 20),
            Self::Huge1G => Some(GIB),
            Self::Auto | Self::Transparent | Self::Base => None,
        }
    }
}

/// As `RDMA_HEAP_PAGES` spells it.
impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Pages {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// What `RDMA_HEAP_REPORT` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// Nothing.
    Off,
    /// A report from each process.
    Process,
    /// One report for a whole MPI job.
    Job,
}
