//! Showing forked children the memory that libibverbs hides while it registers, and no other.
//!
//! After `ibv_fork_init`, libibverbs gives `MADV_DONTFORK` to all that it registers. We register far more than the
//! program sends, so a child would fault on a `Box` or on its stack. Where the kernel copies pinned pages on `fork`, the
//! hiding serves no purpose, and is undone. Elsewhere it is what keeps the parent's keys right, and stays.

use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::device::verbs::library::{Library, kernel_copies_on_fork};
use crate::os::fork::NoFork;
use crate::os::memory::{self, Advice};
use crate::os::{Essential, mappings};

/// What the calls in progress will show again. Meanwhile it may look as if the program had hidden it.
static TO_SHOW: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

/// Whether libibverbs hides what it registers, and that should be undone.
///
/// Asking makes it too late for `ibv_fork_init`, as any registration does. So ask only on the way to one. The answer
/// can then never change.
pub(crate) fn is_needless() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| kernel_copies_on_fork() && Library::get().is_ok_and(Library::hides_from_children))
}

/// Runs `call`, which registers `range` through libibverbs or deregisters it. Children then see what they did before.
pub fn keeping_visible<T>(range: &Range<usize>, call: impl FnOnce() -> T) -> T {
    let _essential = Essential::begin();
    let _no_fork = NoFork::new();
    if range.is_empty() || !is_needless() {
        return call();
    }
    let lock = || TO_SHOW.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut to_show, mut visible, mut hidden) = (lock(), Vec::new(), Vec::new());
    mappings::for_each_part(range, |part, is_hidden| {
        if is_hidden {
            let common = to_show.iter().map(|other| other.start.max(part.start)..other.end.min(part.end));
            visible.extend(common.filter(|common| !common.is_empty()));
            hidden.push(part);
        } else {
            visible.push(part);
        }
    });
    to_show.extend_from_slice(&visible);
    drop(to_show);

    let unwritten = mappings::Unwritten::around(range);
    let result = call();

    let mut to_show = lock();
    // Joining shows a whole mapping, so it is not for one that the program may have hidden.
    if hidden.is_empty() {
        unwritten.rejoin();
    }
    // A deregistration shows all that it covered, even what the program had hidden itself.
    hidden.into_iter().for_each(|part| _ = memory::advise(part, Advice::HideFromChild));
    for part in visible {
        let position = to_show.iter().position(|other| *other == part);
        to_show.swap_remove(position.expect("only this call removes what it added"));
        _ = memory::advise(part, Advice::KeepInChild);
    }
    result
}
