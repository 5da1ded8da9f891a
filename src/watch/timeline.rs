//! A process's figures over time, in a bounded number of points however long it runs.

use super::disk::Text;
use crate::os::{Errno, UnhookedVec, Zeroable};

const MOST_POINTS: usize = 400;
/// Thinning leaves this many of the newest as they are.
const RECENT: usize = 80;
/// It cuts the time before those into this many parts, and keeps the lowest and the highest point of each.
const PARTS: u64 = 80;

#[derive(Clone, Copy)]
pub(super) struct Point {
    /// Since the process began.
    pub(super) millis: u64,
    /// In use, resident, pinned and on GPUs.
    pub(super) bytes: [usize; 4],
    /// Under the cgroup's limit. It is `usize::MAX` if there is none.
    pub(super) room: usize,
}

// SAFETY: all its fields are integers.
unsafe impl Zeroable for Point {}

impl Point {
    fn height(&self) -> usize {
        self.bytes.into_iter().fold(0, usize::saturating_add)
    }

    /// Whether a chart would show no difference.
    fn is_like(&self, other: &Self) -> bool {
        let is_near = |(a, b): (usize, usize)| a.abs_diff(b) <= a.max(b) / 200;
        self.bytes.into_iter().zip(other.bytes).chain([(self.room, other.room)]).all(is_near)
    }

    pub(super) fn write(&self, text: &mut Text) -> Result<(), Errno> {
        let [in_use, resident, pinned, on_gpus] = self.bytes;
        write!(text, "at {} {in_use} {resident} {pinned} {on_gpus}", self.millis)?;
        if self.room != usize::MAX {
            write!(text, " {}", self.room)?;
        }
        text.push(b"\n")
    }
}

pub(super) struct Timeline {
    /// Only the first `len` count.
    points: UnhookedVec<Point>,
    len: usize,
    /// The newest reading, if it was too like the last point to be one.
    passed_over: Option<Point>,
    /// How many of the points are in the file. `None` if it has to be written afresh.
    pub(super) written: Option<usize>,
}

impl Timeline {
    pub(super) fn new() -> Self {
        Self { points: UnhookedVec::new(), len: 0, passed_over: None, written: Some(0) }
    }

    pub(super) fn points(&self) -> &[Point] {
        &self.points[..self.len]
    }

    pub(super) fn add(&mut self, point: Point) {
        if self.points().last().is_some_and(|last| last.is_like(&point)) {
            self.passed_over = Some(point);
        } else {
            // With the end of the level stretch, a step is drawn as one and not as a slope.
            self.bring_up_to_date();
            self.push(point);
        }
    }

    /// Makes the newest reading a point.
    pub(super) fn bring_up_to_date(&mut self) {
        if let Some(point) = self.passed_over.take() {
            self.push(point);
        }
    }

    fn push(&mut self, point: Point) {
        if self.len == MOST_POINTS {
            self.thin();
        }
        if self.len < self.points.len() || self.points.extend(1).is_ok() {
            self.points[self.len] = point;
            self.len += 1;
        }
    }

    fn thin(&mut self) {
        let old = self.len - RECENT;
        let part = self.points[old].millis / PARTS + 1;
        let (mut start, mut kept) = (0, 0);
        while start < old {
            let number = self.points[start].millis / part;
            let end = (start..old).find(|&at| self.points[at].millis / part != number).unwrap_or(old);
            let height = |at: &usize| self.points[*at].height();
            let lowest = (start..end).min_by_key(height).unwrap_or(start);
            let highest = (start..end).max_by_key(height).unwrap_or(start);
            for at in (start..end).filter(|&at| at == lowest || at == highest) {
                self.points[kept] = self.points[at];
                kept += 1;
            }
            start = end;
        }
        debug_assert!(kept <= 2 * PARTS as usize);
        self.points.copy_within(old..self.len, kept);
        (self.len, self.written) = (kept + RECENT, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timeline_of(seconds: u64, bytes: impl Fn(u64) -> usize) -> Vec<(u64, usize)> {
        let mut timeline = Timeline::new();
        for second in 0..seconds {
            timeline.add(Point { millis: second * 1000, bytes: [bytes(second); 4], room: 0 });
        }
        timeline.bring_up_to_date();
        timeline.points().iter().map(|point| (point.millis / 1000, point.bytes[0])).collect()
    }

    #[test]
    fn a_week_of_noise_keeps_its_one_spike_and_its_end() {
        const WEEK: u64 = 7 * 24 * 3600;
        let points =
            timeline_of(WEEK, |second| if second == 1234 { 9000 } else { 100 + second as usize % 7 * 10 });
        assert!(points.contains(&(1234, 9000)) && points.is_sorted() && points.last().unwrap().0 == WEEK - 1);
        assert!(points.windows(2).all(|pair| pair[1].0 - pair[0].0 < WEEK / 20), "{points:?}");
    }

    #[test]
    fn a_step_keeps_both_its_corners() {
        let points = timeline_of(1000, |second| if second < 600 { 10 } else { 50 });
        assert_eq!(points, [(0, 10), (599, 10), (600, 50), (999, 50)]);
    }
}
