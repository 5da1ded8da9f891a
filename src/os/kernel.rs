//! The running kernel's version, for behaviour that cannot be probed.

use super::file;

/// Whether the kernel is this version or later. False if that cannot be read.
pub(crate) fn at_least(major: u32, minor: u32) -> bool {
    file::find_line(c"/proc/sys/kernel/osrelease", version) >= Some((major, minor))
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    numbers.next().flatten().zip(numbers.next().flatten())
}

#[cfg(test)]
mod tests {
    #[test]
    fn releases_compare_as_numbers() {
        for release in ["5.12.0", "5.14.0-427.el9.x86_64\n", "6.1.0-40-amd64", "10.0"] {
            assert!(super::version(release) >= Some((5, 12)), "{release}");
        }
        for release in ["5.9.16", "5.4.0-150-generic", "4.18.0-553.el8", ""] {
            assert!(super::version(release) < Some((5, 12)), "{release}");
        }
        assert!(super::at_least(3, 0) && !super::at_least(999, 0));
    }
}
