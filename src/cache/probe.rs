//! Waiting, for a short time, until no change to watched memory is under way.
//!
//! The kernel says only that some change is, and not where. A quiet answer proves the same to every call
//! that was waiting before the question was put, whichever thread put it. That matters on a busy machine,
//! where the only thread to run between two changes may be the one that makes them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use crate::os::userfaultfd::Probe;

/// A change takes microseconds if its thread and the monitor have CPUs.
const SPINS: u32 = 32;
/// If not, they need ours. Yielding would give some other process a whole time slice.
const NAP: Duration = Duration::from_micros(10);
const LONGEST_WAIT: Duration = Duration::from_millis(10);
/// Changes can overlap for ever. After this many waits in vain in a row, only some calls wait.
const FAILURES_TO_BACK_OFF: u32 = 8;
const CALLS_PER_WAIT: u32 = 256;

#[derive(Default)]
pub(super) struct Prober {
    /// The calls that have begun to wait. Each takes the new count as its ticket.
    tickets: AtomicU64,
    /// The tickets up to this one were taken before some probe that was quiet.
    answered: AtomicU64,
    /// The calls that have failed since a waiting one last succeeded. It only chooses between a wait and a miss.
    failures: AtomicU32,
}

impl Prober {
    /// Whether some probe that began during this call was quiet.
    #[inline]
    pub(super) fn finds_quiet(&self, mut probe: impl FnMut() -> Probe) -> bool {
        match self.ask(&mut probe) {
            Probe::Quiet { .. } => true,
            Probe::Changing => self.wait(probe),
            Probe::Failed => false,
        }
    }

    /// Like [`finds_quiet`](Self::finds_quiet), for a caller that can do without. It waits only if another
    /// call does, because a thread that registers new memory is likely to be the one that frees it.
    pub(super) fn finds_quiet_with_others(&self, mut probe: impl FnMut() -> Probe) -> bool {
        match self.ask(&mut probe) {
            Probe::Quiet { .. } => true,
            // Relaxed: this only chooses whether to wait.
            Probe::Changing => self.answered.load(Relaxed) < self.tickets.load(Relaxed) && self.wait(probe),
            Probe::Failed => false,
        }
    }

    /// Probes once, and shares a quiet answer with the calls that are waiting. It writes nothing if none is.
    #[inline]
    fn ask(&self, probe: &mut impl FnMut() -> Probe) -> Probe {
        // SeqCst: the kernel is asked after these tickets were taken, and so after their callers had their
        // buffers.
        let tickets = self.tickets.load(SeqCst);
        let answer = probe();
        if matches!(answer, Probe::Quiet { .. }) && self.answered.load(Relaxed) < tickets {
            // Release: a waiter that sees this sees the journal's flag raised for each event that was read.
            self.answered.fetch_max(tickets, Release);
            self.failures.store(0, Relaxed);
        }
        answer
    }

    /// Probes until some probe that began after this call is quiet. Returns `false` if it gives up.
    #[cold]
    fn wait(&self, mut probe: impl FnMut() -> Probe) -> bool {
        let failures = self.failures.load(Relaxed);
        if failures < FAILURES_TO_BACK_OFF || failures.is_multiple_of(CALLS_PER_WAIT) {
            // SeqCst: pairs with `ask`.
            let ticket = self.tickets.fetch_add(1, SeqCst) + 1;
            let start = Instant::now();
            for attempt in 0u32.. {
                if attempt >= SPINS {
                    if start.elapsed() >= LONGEST_WAIT {
                        break;
                    }
                    std::thread::sleep(NAP);
                }
                if self.ask(&mut probe) == Probe::Failed {
                    break;
                }
                // Acquire: pairs with `ask`.
                if self.answered.load(Acquire) >= ticket {
                    return true;
                }
            }
        }
        self.failures.fetch_add(1, Relaxed);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUIET: Probe = Probe::Quiet { is_watched: true };

    /// Whether a call finds quiet if its own probes never do, and `meanwhile` runs during each of them.
    fn never_quiet(prober: &Prober, mut meanwhile: impl FnMut(u32)) -> bool {
        let mut probes = 0;
        prober.finds_quiet(|| {
            probes += 1;
            meanwhile(probes);
            Probe::Changing
        })
    }

    #[test]
    fn changes_that_never_end_cost_few_calls_a_wait_and_prove_nothing() {
        let (prober, mut waits) = (Prober::default(), 0);
        for _ in 0..2 * CALLS_PER_WAIT {
            assert!(!never_quiet(&prober, |probes| waits += u32::from(probes == 2)));
        }
        assert_eq!(waits, FAILURES_TO_BACK_OFF + 1);
    }

    #[test]
    fn another_calls_answer_counts_only_if_it_was_asked_for_during_the_wait() {
        let prober = Prober::default();
        assert!(never_quiet(&prober, |probes| assert!(probes < 5 || prober.finds_quiet(|| QUIET))));
        assert!(!never_quiet(&prober, |_| ()));

        // A probe that began before the ticket was taken, and ends after it.
        assert!(prober.finds_quiet(|| {
            assert!(!never_quiet(&prober, |_| ()));
            QUIET
        }));
        assert!(prober.answered.load(Relaxed) < prober.tickets.load(Relaxed));
    }
}
