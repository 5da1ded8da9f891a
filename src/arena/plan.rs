//! What the builder settled on, and what follows from it.

use std::sync::Arc;

use crate::attach::Audience;
use crate::pool::{Policy, Purpose, User};
use crate::settings::{Pages, Settings};
use crate::space::{GRAIN, PageSource};

#[derive(Clone)]
pub(super) struct Plan {
    pub(super) name: Arc<str>,
    pub(super) reserve: usize,
    pub(super) limit: usize,
    pub(super) pages: Option<Pages>,
    pub(super) numa_node: Option<u32>,
    pub(super) fixed: Option<Fixed>,
    pub(super) audience: Audience,
    pub(super) is_shared: bool,
    /// A device was attached that registers no memory which the heap's own blocks may share.
    pub(super) is_apart: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Fixed {
    pub(super) offset: usize,
    pub(super) size: usize,
}

impl Plan {
    pub(super) fn purpose(&self) -> Purpose {
        match &self.audience {
            Audience::Named(names) if names.is_empty() => Purpose::ExposedLazily,
            Audience::Named(_) => Purpose::Exposed,
            Audience::Everyone if self.is_plain() && !self.is_apart => Purpose::Local,
            Audience::Everyone => Purpose::Placed,
        }
    }

    /// Whether the builder asked for no memory in particular.
    fn is_plain(&self) -> bool {
        let is_placed = self.pages.is_some() || self.numa_node.is_some() || self.fixed.is_some();
        matches!(self.audience, Audience::Everyone) && !is_placed && !self.is_shared
    }

    /// What a zone of the arena's own is like.
    pub(super) fn policy(&self, settings: &Settings) -> Policy {
        let (purpose, mut pages) = (self.purpose(), self.pages.unwrap_or(settings.pages));
        // A huge page would be many times the whole arena. Twice its limit leaves room for fragments.
        let is_tiny =
            self.limit <= GRAIN / 4 && self.fixed.is_none() && matches!(pages, Pages::Auto | Pages::Base);
        if is_tiny {
            pages = Pages::Base;
        }
        let numa_node = self.numa_node.or(settings.numa_node);
        let is_lazy = purpose == Purpose::ExposedLazily;
        Policy {
            // A file ends where the limit does.
            usable: if is_tiny && !self.is_shared {
                (2 * self.limit).next_multiple_of(GRAIN / 32)
            } else {
                GRAIN
            },
            registers_whole: !is_lazy || settings.initial.is_some(),
            ..Policy::new(User::Arena, purpose, PageSource { pages, numa_node, is_limited: self.is_plain() })
        }
    }
}
