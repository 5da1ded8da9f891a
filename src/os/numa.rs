//! Which CPUs a thread may run on, and whether they are all on one NUMA node.

use std::ptr;

use super::file;
use super::notice::Line;

/// A bit for each CPU that a thread may run on.
pub(crate) struct Binding([u64; 128]);

impl Binding {
    /// The CPUs that the calling thread may run on.
    pub(crate) fn current() -> Self {
        let mut mask = [0u64; 128];
        // SAFETY: the kernel writes at most `size_of_val(&mask)` bytes.
        unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
        Self(mask)
    }

    /// How many CPUs there are in it.
    pub(crate) fn cpus(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// A number that changes when the binding does.
    pub(crate) fn digest(&self) -> u64 {
        self.0
            .iter()
            .fold(0, |digest, word| (digest.rotate_left(23) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15))
    }

    /// The node that the calling thread is running on, if that has all of these CPUs.
    pub(crate) fn only_node(&self) -> Option<u32> {
        let mut node = 0u32;
        // SAFETY: the kernel writes one integer, and ignores the null pointers.
        unsafe { libc::syscall(libc::SYS_getcpu, ptr::null::<u32>(), &raw mut node, ptr::null::<u8>()) };
        let path = Line::new(format_args!("/sys/devices/system/node/node{node}/cpumap"));
        let on_node = file::find_line(path.as_c_str(), |map| self.cpus_in(map))?;
        (on_node == self.cpus()).then_some(node)
    }

    /// How many of these CPUs are in a map such as `ff,000000ff`, whose last word has the first 32.
    fn cpus_in(&self, map: &str) -> Option<usize> {
        let ours = self.0.iter().flat_map(|&word| [word as u32, (word >> 32) as u32]);
        let shared = |(theirs, ours): (&str, u32)| {
            Some((u32::from_str_radix(theirs, 16).ok()? & ours).count_ones() as usize)
        };
        map.rsplit(',').zip(ours).map(shared).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_read_as_the_kernel_writes_it() {
        let mut binding = Binding([0; _]);
        (binding.0[0], binding.0[1]) = (0b1001, 0b10);
        let counts = ["ff,00000000,000000ff", "8", "ffffffff,fffffff0", ""].map(|map| binding.cpus_in(map));
        assert_eq!(counts, [Some(3), Some(1), Some(0), None]);
    }
}
