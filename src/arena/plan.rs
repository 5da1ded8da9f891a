//! What the builder settled on, whether that makes sense, and what follows from it.

use std::alloc::Layout;
use std::sync::Arc;

use crate::attach::Audience;
use crate::os::fork::Process;
use crate::pool::{Fit, Policy, Purpose, Stable, UNIT, User};
use crate::settings::{Pages, Settings};
use crate::size::Size;
use crate::space::{GRAIN, PageSource};

#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) name: Arc<str>,
    pub(crate) reserve: usize,
    pub(crate) limit: usize,
    pub(crate) pages: Option<Pages>,
    pub(crate) nodes: Arc<[u32]>,
    /// The offset and the size. The size is the reserve too, once the arena is built.
    pub(crate) fixed: Option<(usize, usize)>,
    pub(crate) block_size: Option<usize>,
    pub(crate) audience: Audience,
    pub(crate) is_shared: bool,
    pub(crate) is_hidden: bool,
}

impl Plan {
    pub(super) fn is_stable(&self) -> bool {
        self.fixed.is_some() || self.reserve == self.limit && self.reserve >= GRAIN
    }

    /// Whether the builder asked for no memory in particular.
    pub(super) fn is_plain(&self) -> bool {
        let is_placed = self.pages.is_some() || !self.nodes.is_empty() || self.is_stable();
        matches!(self.audience, Audience::Everyone) && !is_placed && !self.is_shared
    }

    /// That of a zone of its own.
    pub(super) fn purpose(&self) -> Purpose {
        match &self.audience {
            Audience::Named(names) if names.is_empty() => Purpose::ExposedLazily,
            Audience::Named(_) => Purpose::Exposed,
            Audience::Everyone => Purpose::Placed,
        }
    }

    /// The bytes from one block to the next.
    pub(super) fn stride(&self) -> Option<usize> {
        self.block_size.map(|size| size.next_multiple_of(UNIT))
    }

    /// The extent that a layout takes when it has one to itself. One that no block suits gets one that fits nowhere.
    #[inline]
    pub(super) fn fit(&self, layout: Layout) -> Fit {
        let Some((size, stride)) = self.block_size.zip(self.stride()) else { return Fit::block(layout) };
        let suits = layout.size() <= size && layout.align() <= GRAIN && stride.is_multiple_of(layout.align());
        Fit { units: if suits { stride } else { isize::MAX as usize } / UNIT, align: 1 }
    }

    /// What a zone of the arena's own is like.
    pub(super) fn policy(&self, settings: &Settings) -> Policy {
        let (purpose, mut pages) = (self.purpose(), self.pages.unwrap_or(settings.pages));
        // A huge page would be many times the whole arena. Twice its limit leaves room for fragments.
        let is_tiny =
            self.limit <= GRAIN / 4 && !self.is_stable() && matches!(pages, Pages::Auto | Pages::Base);
        if is_tiny {
            pages = Pages::Base;
        }
        let numa_node = self.nodes.first().copied().or(settings.numa_node);
        let stride = self.stride().map_or(1, |stride| stride / UNIT);
        Policy {
            // A file ends where the limit does.
            usable: if is_tiny && !self.is_shared {
                (2 * self.limit).next_multiple_of(GRAIN / 32)
            } else {
                GRAIN
            },
            registers_whole: purpose != Purpose::ExposedLazily || settings.initial.is_some(),
            stable: self.is_stable().then(|| Stable { stride, process: Process::current() }),
            ..Policy::new(User::Arena, purpose, PageSource { pages, numa_node, is_limited: self.is_plain() })
        }
    }

    /// What is wrong with it, if anything is.
    pub(crate) fn problem(&self, settings: &Settings) -> Option<String> {
        let page = self.pages.unwrap_or(settings.pages).hugetlb_size().unwrap_or(GRAIN);
        let (reserve, limit) = (Size(self.reserve), Size(self.limit));
        let exposes_nothing = matches!(&self.audience, Audience::Named(names)
            if !names.is_empty() && !names.iter().any(|(_, access)| access.is_remote()));
        let most = self.fixed.map_or(self.limit, |(_, size)| size.min(self.limit)) / UNIT * UNIT;
        Some(match (self.fixed, self.block_size) {
            _ if exposes_nothing => {
                "it is exposed with no remote right. Give one, such as `Access::REMOTE_WRITE`, or make it local.".into()
            }
            (None, _) if self.is_shared && self.limit == usize::MAX => {
                "it is shared and has no limit, which the size of its file comes from. Give it one.".into()
            }
            _ if self.limit < UNIT => format!("its limit, {limit}, is below the least, 4 KiB."),
            _ if self.reserve > self.limit => format!("its reserve, {reserve}, is above its limit, {limit}."),
            (Some((offset, size)), _) if size == 0 || !(offset | size).is_multiple_of(page) => format!(
                "its offset, {offset:#x}, and its fixed size, {size:#x}, must be multiples of {}, and the size not 0.",
                Size(page)
            ),
            (Some((_, size)), _) if self.reserve > size => {
                format!("its reserve, {reserve}, is above its fixed size, {}.", Size(size))
            }
            _ if !self.is_stable() && (self.block_size.is_some() || self.is_hidden || self.nodes.len() > 1) => {
                "only a stable arena has a block size, has several NUMA nodes, or is hidden from children. Give it a \
                 reserve that equals its limit, of 2 MiB or more.".into()
            }
            (_, Some(size)) if size == 0 || size > most => {
                format!("its block size, {size}, must be at least 1 and at most the {} that it has.", Size(most))
            }
            _ => return None,
        })
    }
}
