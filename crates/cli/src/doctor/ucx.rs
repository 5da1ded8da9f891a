//! Where UCX, under an MPI, pins each buffer twice.
//!
//! With relaxed ordering on an mlx5 device, it makes a second, strictly ordered registration for atomics.

use std::{env, fs};

use rdma_heap::internal::system;
use rdma_heap::survey;

const VARIABLE: &str = "UCX_IB_PCI_RELAXED_ORDERING";

/// What saves the second registration.
pub(super) const FIX: &str = "UCX_IB_PCI_RELAXED_ORDERING=no has UCX pin once, but may cost bandwidth";

/// Why UCX may register twice on this machine, if it may. It chooses its own devices, so any mlx5 counts.
pub(super) fn why_it_pins_twice() -> Option<&'static str> {
    let is_mlx5 = |name: &String| system::driver(name).is_some_and(|driver| driver.starts_with("mlx5"));
    if !survey::names().ok()?.iter().any(is_mlx5) {
        return None;
    }
    let setting = env::var(VARIABLE).unwrap_or("auto".into());
    reason(&setting, &fs::read_to_string("/proc/cpuinfo").unwrap_or_default())
}

fn reason(setting: &str, cpuinfo: &str) -> Option<&'static str> {
    let field = |name| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    // UCX has a list of EPYC models, which grows with each release. They begin with Zen, whose family is 23.
    let is_zen = field("vendor_id") == Some("AuthenticAMD")
        && field("cpu family").and_then(|family| family.parse::<u32>().ok()) >= Some(23);
    match setting.to_ascii_lowercase().as_str() {
        "no" | "n" | "off" | "0" => None,
        "auto" => is_zen.then_some("on AMD CPUs with mlx5"),
        _ => Some("with UCX_IB_PCI_RELAXED_ORDERING on"),
    }
}

#[cfg(test)]
mod tests {
    use super::reason;

    #[test]
    fn the_second_registration_follows_the_cpu_unless_the_variable_decides() {
        let cpu = |vendor, family| format!("processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: {family}\n");
        let (milan, opteron, xeon) =
            (cpu("AuthenticAMD", 25), cpu("AuthenticAMD", 21), cpu("GenuineIntel", 6));
        assert!(reason("auto", &milan).is_some() && reason("try", &xeon).is_some());
        assert_eq!(
            [reason("No", &milan), reason("auto", &opteron), reason("auto", &xeon), reason("auto", "")],
            [None; 4]
        );
    }
}
