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
        (self.on_node(node)?.cpus() == self.cpus()).then_some(node)
    }

    /// Those of these CPUs that a node has.
    fn on_node(&self, node: u32) -> Option<Self> {
        let path = Line::new(format_args!("/sys/devices/system/node/node{node}/cpumap"));
        file::find_line(path.as_c_str(), |map| self.within(map))
    }

    /// Those of these CPUs that are in a map such as `ff,000000ff`, whose last word has the first 32.
    fn within(&self, map: &str) -> Option<Self> {
        let mut shared = Self([0; _]);
        for (half, theirs) in map.rsplit(',').enumerate().take(2 * self.0.len()) {
            let theirs = u64::from(u32::from_str_radix(theirs, 16).ok()?) << (half % 2 * 32);
            shared.0[half / 2] |= theirs & self.0[half / 2];
        }
        Some(shared)
    }
}

/// Keeps the calling thread on a node's CPUs. The kernel refuses if it may run on none of them, and nothing changes.
pub(crate) fn run_on(node: u32) {
    if let Some(Binding(mask)) = Binding::current().on_node(node) {
        // SAFETY: the kernel reads at most `size_of_val(&mask)` bytes.
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
    }
}

/// Whether the calling thread may place memory, and has not been told where to, as by `numactl`.
pub(crate) fn is_policy_open() -> bool {
    let mut mode = -1;
    // SAFETY: the kernel writes one integer, and ignores the null pointers.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, 0usize, 0usize) };
    mode == libc::MPOL_DEFAULT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_read_as_the_kernel_writes_it() {
        let mut binding = Binding([0; _]);
        (binding.0[0], binding.0[1]) = (0b1001, 0b10);
        let counts = ["ff,00000000,000000ff", "8", "ffffffff,fffffff0", ""]
            .map(|map| binding.within(map).map(|it| it.cpus()));
        assert_eq!(counts, [Some(3), Some(1), Some(0), None]);
    }
}
