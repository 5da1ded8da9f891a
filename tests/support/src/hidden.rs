//! Memory that the program itself has hidden from forked children.

use crate::{Pages, in_fork, page};

/// Three pages, of which the second is marked `MADV_DONTFORK`. They are never freed.
pub struct Hidden(&'static [u8]);

impl Hidden {
    /// What [`in_child`](Self::in_child) gives for as long as nothing has changed the marks.
    pub const ONLY_THE_MIDDLE: [bool; 3] = [false, true, false];

    /// In a block of the global allocator's.
    pub fn in_block() -> Self {
        let block = vec![1u8; 4 * page()].leak();
        Self::new(&block[block.as_ptr().align_offset(page())..])
    }

    /// In a mapping of their own.
    pub fn in_mapping() -> Self {
        Self::new(Box::leak(Box::new(Pages::new(3))))
    }

    fn new(pages: &'static [u8]) -> Self {
        let middle = pages[page()..].as_ptr().cast_mut().cast();
        // SAFETY: it changes no byte, and no child reads that page.
        assert_eq!(unsafe { libc::madvise(middle, page(), libc::MADV_DONTFORK) }, 0);
        Self(&pages[..3 * page()])
    }

    /// All three pages.
    pub fn bytes(&self) -> &'static [u8] {
        self.0
    }

    /// Which of them a forked child lacks.
    pub fn in_child(&self) -> [bool; 3] {
        let start = |index: usize| self.0[index * page()..].as_ptr().cast_mut().cast();
        // SAFETY: it writes one byte, and fails for a page that is not mapped.
        let is_mapped = |index| unsafe { libc::mincore(start(index), 1, &mut 0) } == 0;
        // SAFETY: `_exit` takes no pointer.
        [0, 1, 2].map(|index| in_fork(|| unsafe { libc::_exit(is_mapped(index).into()) }) == 0)
    }
}
