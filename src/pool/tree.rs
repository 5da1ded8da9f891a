//! A set of extents in order of address, which finds the first or the last that is long enough.
//!
//! It is a treap: a search tree that a hash of each key keeps balanced. An extent's key is its end, and
//! its node is in the side table on its last unit. So the tree needs no memory of its own, and taking from
//! the front of an extent moves no node.

use std::ops::Range;

use super::tables::{Node, Tables};

/// No extent ends on unit 0.
const NONE: u32 = 0;

/// All ranges are of units.
pub(crate) struct Tree<N = &'static Tables> {
    nodes: N,
    root: u32,
}

/// A side table with a node for each unit.
pub(crate) trait Nodes {
    fn at(&self, unit: usize) -> &Node;
}

impl Nodes for &Tables {
    #[inline(always)]
    fn at(&self, unit: usize) -> &Node {
        self.node(unit)
    }
}

fn priority(key: u32) -> u32 {
    let mixed = key.wrapping_mul(0x9E37_79B1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B)
}

impl<N: Nodes> Tree<N> {
    pub(crate) fn new(nodes: N) -> Self {
        Self { nodes, root: NONE }
    }

    #[inline(always)]
    fn node(&self, key: u32) -> &Node {
        self.nodes.at(key as usize - 1)
    }

    #[inline(always)]
    fn extent(&self, key: u32) -> Range<usize> {
        (key - self.node(key).len.get()) as usize..key as usize
    }

    #[inline(always)]
    fn longest(&self, key: u32) -> u32 {
        if key == NONE { 0 } else { self.node(key).longest.get() }
    }

    /// Works out a node's `longest` afresh, and returns whether that changed it.
    #[inline(always)]
    fn refresh(&self, node: &Node) -> bool {
        let longest = node.len.get().max(self.longest(node.lower.get())).max(self.longest(node.higher.get()));
        let has_changed = node.longest.get() != longest;
        node.longest.set(longest);
        has_changed
    }

    /// The lowest extent of at least `len` units that ends after `unit`.
    #[inline]
    pub(crate) fn first_after(&self, unit: usize, len: usize) -> Option<Range<usize>> {
        let (after, len): (u32, u32) = (unit.try_into().ok()?, len.max(1).try_into().ok()?);
        // The lowest node past `after` that is long enough, or has a higher subtree that is.
        let (mut key, mut lowest) = (self.root, NONE);
        while key != NONE {
            let node = self.node(key);
            if node.longest.get() < len {
                break;
            }
            if key <= after {
                key = node.higher.get();
                continue;
            }
            if node.len.get() >= len || self.longest(node.higher.get()) >= len {
                lowest = key;
            }
            key = node.lower.get();
        }
        if lowest == NONE {
            return None;
        }
        let node = self.node(lowest);
        Some(self.extent(if node.len.get() >= len {
            lowest
        } else {
            self.first_under(node.higher.get(), len)
        }))
    }

    /// The lowest node of at least `len` units, in a subtree that has one.
    fn first_under(&self, mut key: u32, len: u32) -> u32 {
        loop {
            let node = self.node(key);
            if self.longest(node.lower.get()) >= len {
                key = node.lower.get();
            } else if node.len.get() >= len {
                return key;
            } else {
                key = node.higher.get();
            }
        }
    }

    /// The highest extent of at least `len` units that begins before `unit`.
    pub(super) fn last_before(&self, unit: usize, len: usize) -> Option<Range<usize>> {
        self.last_under(self.root, unit, len.max(1).try_into().ok()?)
    }

    fn last_under(&self, mut key: u32, before: usize, len: u32) -> Option<Range<usize>> {
        while self.longest(key) >= len {
            let (node, extent) = (self.node(key), self.extent(key));
            if extent.start < before {
                if let Some(found) = self.last_under(node.higher.get(), before, len) {
                    return Some(found);
                }
                if node.len.get() >= len {
                    return Some(extent);
                }
            }
            key = node.lower.get();
        }
        None
    }

    /// Adds an extent as it is.
    pub(super) fn insert(&mut self, extent: Range<usize>) {
        debug_assert!(!extent.is_empty());
        debug_assert!(self.first_after(extent.start, 1).is_none_or(|next| next.start >= extent.end));
        let (key, len) = (extent.end as u32, extent.len() as u32);
        let (mut link, mut under) = (None, self.root);
        while under != NONE && priority(under) > priority(key) {
            let node = self.node(under);
            node.longest.set(node.longest.get().max(len));
            let next = if key < under { &node.lower } else { &node.higher };
            (link, under) = (Some(next), next.get());
        }
        let (node, (lower, higher)) = (self.node(key), self.split(under, key));
        node.len.set(len);
        node.lower.set(lower);
        node.higher.set(higher);
        self.refresh(node);
        match link {
            Some(link) => link.set(key),
            None => self.root = key,
        }
    }

    /// Makes two trees of one: its keys below `at`, and those above.
    fn split(&self, key: u32, at: u32) -> (u32, u32) {
        if key == NONE {
            return (NONE, NONE);
        }
        let node = self.node(key);
        let halves = if key < at {
            let (lower, higher) = self.split(node.higher.get(), at);
            node.higher.set(lower);
            (key, higher)
        } else {
            let (lower, higher) = self.split(node.lower.get(), at);
            node.lower.set(higher);
            (lower, key)
        };
        self.refresh(node);
        halves
    }

    /// Makes one tree of two, the first of which has the lower keys.
    fn join(&self, lower: u32, higher: u32) -> u32 {
        if lower == NONE || higher == NONE {
            return lower | higher;
        }
        let top = if priority(lower) > priority(higher) {
            let link = &self.node(lower).higher;
            link.set(self.join(link.get(), higher));
            lower
        } else {
            let link = &self.node(higher).lower;
            link.set(self.join(lower, link.get()));
            higher
        };
        self.refresh(self.node(top));
        top
    }

    /// Moves the start of the extent that ends on `end`, so that it is `len` long. With 0, removes it.
    pub(super) fn set_len(&mut self, end: usize, len: usize) {
        self.root = self.set_len_under(self.root, end as u32, len as u32).0;
    }

    /// Returns the new top of this subtree, and whether its `longest` may have changed.
    fn set_len_under(&self, top: u32, key: u32, len: u32) -> (u32, bool) {
        if top == NONE {
            crate::os::notice::corrupt("an extent is not in its tree");
        }
        let node = self.node(top);
        if top != key {
            let link = if key < top { &node.lower } else { &node.higher };
            let (under, has_changed) = self.set_len_under(link.get(), key, len);
            link.set(under);
            return (top, has_changed && self.refresh(node));
        }
        if len == 0 {
            return (self.join(node.lower.get(), node.higher.get()), true);
        }
        node.len.set(len);
        (top, self.refresh(node))
    }

    /// Takes `part` out of the extent `whole`.
    #[inline]
    pub(crate) fn carve(&mut self, whole: Range<usize>, part: Range<usize>) {
        debug_assert!(whole.start <= part.start && part.end <= whole.end);
        self.set_len(whole.end, whole.end - part.end);
        if whole.start < part.start {
            self.insert(whole.start..part.start);
        }
    }

    /// Adds an extent, as one with any that it touches.
    #[inline]
    pub(crate) fn merge(&mut self, mut extent: Range<usize>) {
        let (mut key, mut before, mut after) = (self.root, NONE, NONE);
        while key != NONE {
            let (node, is_before) = (self.node(key), key as usize <= extent.start);
            (before, after) = if is_before { (key, after) } else { (before, key) };
            key = if is_before { &node.higher } else { &node.lower }.get();
        }
        if before != NONE && before as usize == extent.start {
            extent.start = self.extent(before).start;
            self.set_len(before as usize, 0);
        }
        if after != NONE && self.extent(after).start == extent.end {
            self.set_len(after as usize, after as usize - extent.start);
        } else {
            self.insert(extent);
        }
    }

    /// The extents in order, after checking the order, the balance and the summaries.
    #[cfg(test)]
    pub(super) fn checked_extents(&self) -> Vec<Range<usize>> {
        fn visit(tree: &Tree<impl Nodes>, key: u32, ceiling: u32, all: &mut Vec<Range<usize>>) {
            if key != NONE {
                let node = tree.node(key);
                assert!(priority(key) <= ceiling && node.len.get() != 0 && !tree.refresh(node));
                visit(tree, node.lower.get(), priority(key), all);
                assert!(all.last().is_none_or(|last| last.end <= tree.extent(key).start));
                all.push(tree.extent(key));
                visit(tree, node.higher.get(), priority(key), all);
            }
        }
        let mut all = Vec::new();
        visit(self, self.root, u32::MAX, &mut all);
        all
    }
}
