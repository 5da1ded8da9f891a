//! Foreign memory whose pages a test can take away.

use std::ops::{Deref, DerefMut, Range};
use std::{io, ptr, slice};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE};

/// The size of the kernel's base pages.
pub fn page() -> usize {
    // SAFETY: takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Private anonymous pages between two fences, so that they merge with no other mapping, and so that the
/// hole which they leave is too small for whatever another thread may map.
pub struct Pages {
    start: usize,
    count: usize,
}

impl Pages {
    /// The ways in which the first of two pages can lose what is behind it.
    pub const LOSSES: [fn(&mut Self); 8] = [
        |pages| pages.unmap_and_map(0..2),
        |pages| pages.unmap_and_map(0..1),
        |pages| pages.map_over(0..1, libc::MAP_PRIVATE),
        |pages| pages.advise(0..1, libc::MADV_DONTNEED),
        |pages| pages.advise(0..1, libc::MADV_FREE),
        |pages| pages.move_page(0, 1, 0),
        |pages| pages.move_page(0, 1, libc::MREMAP_DONTUNMAP),
        |pages| pages.move_page(1, 0, 0),
    ];

    /// Maps `count` pages.
    pub fn new(count: usize) -> Self {
        // SAFETY: a new mapping.
        let fenced = unsafe {
            libc::mmap(ptr::null_mut(), (count + 2) * page(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        };
        assert_ne!(fenced, libc::MAP_FAILED);
        let mut pages = Self { start: fenced.expose_provenance() + page(), count };
        pages.map_over(0..count, MAP_PRIVATE);
        pages
    }

    /// The address of a page.
    pub fn at(&self, index: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + index * page())
    }

    /// The bytes of some of the pages.
    pub fn part(&self, pages: Range<usize>) -> &[u8] {
        &self[pages.start * page()..pages.end * page()]
    }

    /// Puts new pages there in one step. `sharing` is `MAP_PRIVATE` or `MAP_SHARED`.
    pub fn map_over(&mut self, pages: Range<usize>, sharing: i32) {
        self.map(pages, sharing | MAP_FIXED).unwrap();
    }

    /// Unmaps the pages, and then maps the same addresses.
    pub fn unmap_and_map(&mut self, pages: Range<usize>) {
        // SAFETY: ours, and mapped again before they are borrowed.
        assert_eq!(unsafe { libc::munmap(self.at(pages.start).cast(), pages.len() * page()) }, 0);
        self.fill_hole(pages).unwrap();
    }

    /// Fails if the pages are still mapped.
    pub fn fill_hole(&mut self, pages: Range<usize>) -> io::Result<()> {
        self.map(pages, MAP_PRIVATE | MAP_FIXED_NOREPLACE)
    }

    fn map(&mut self, pages: Range<usize>, flags: i32) -> io::Result<()> {
        let (start, rights) = (self.at(pages.start).cast(), PROT_READ | PROT_WRITE);
        // SAFETY: the addresses are ours, and not borrowed.
        let mapped = unsafe { libc::mmap(start, pages.len() * page(), rights, flags | MAP_ANONYMOUS, -1, 0) };
        if mapped == start { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Calls `madvise`.
    pub fn advise(&mut self, pages: Range<usize>, advice: i32) {
        // SAFETY: ours, and not borrowed.
        assert_eq!(unsafe { libc::madvise(self.at(pages.start).cast(), pages.len() * page(), advice) }, 0);
    }

    /// Moves one page onto another with `mremap`, and leaves a new page behind.
    pub fn move_page(&mut self, from: usize, to: usize, more_flags: i32) {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | more_flags;
        // SAFETY: both are ours, and not borrowed.
        let moved = unsafe { libc::mremap(self.at(from).cast(), page(), page(), flags, self.at(to)) };
        assert_eq!(moved.cast(), self.at(to));
        if more_flags & libc::MREMAP_DONTUNMAP == 0 {
            self.fill_hole(from..from + 1).unwrap();
        }
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: mapped, and changed only through `&mut self`.
        unsafe { slice::from_raw_parts(self.at(0), self.count * page()) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pages are mapped and writable, and `&mut self` keeps every other borrow away.
        unsafe { slice::from_raw_parts_mut(self.at(0), self.count * page()) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: ours, with both fences.
        unsafe { libc::munmap(self.at(0).sub(page()).cast(), (self.count + 2) * page()) };
    }
}
