//! What the kernel says of a device under `/sys`. None of it needs the device to be opened.

use std::fs;
use std::path::{Path, PathBuf};

const DEVICES: &str = "/sys/class/infiniband";
const UVERBS: &str = "/sys/class/infiniband_verbs";

/// The names in a folder. One that cannot be read is empty.
pub(super) fn entries(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

fn folder(device: &str) -> PathBuf {
    Path::new(DEVICES).join(device)
}

pub(super) fn devices() -> Vec<String> {
    entries(DEVICES)
}

/// The file under `/dev` through which programs reach this device.
pub(super) fn uverbs_file(device: &str) -> Option<String> {
    let serves = |file: &String| {
        fs::read_to_string(format!("{UVERBS}/{file}/ibdev")).is_ok_and(|it| it.trim() == device)
    };
    entries(UVERBS).into_iter().find(serves).map(|file| format!("/dev/infiniband/{file}"))
}

/// Whether the module `ib_uverbs` is there. If so, it has given a file to every device that can have one.
pub(super) fn uverbs_is_loaded() -> bool {
    Path::new(UVERBS).join("abi_version").exists()
}

/// Whether the kernel does this device's work on the CPU. Soft-RoCE and Soft-iWARP are on no bus.
pub fn is_software(device: &str) -> bool {
    let folder = folder(device);
    folder.join("parent").exists() || folder.exists() && !folder.join("device").exists()
}

/// The kernel's driver for a hardware device, such as `mlx5_core`.
pub fn driver(device: &str) -> Option<String> {
    let link = fs::read_link(folder(device).join("device/driver")).ok()?;
    Some(link.file_name()?.to_string_lossy().into_owned())
}

pub(super) fn numa_node(device: &str) -> Option<u32> {
    // The file holds -1 where there is no answer, and a software device has none.
    fs::read_to_string(folder(device).join("device/numa_node")).ok()?.trim().parse().ok()
}

/// The rate of the first port that is up, in Mb/s. The exported `ibv_query_port` cannot tell the newest rates.
pub(super) fn rate(device: &str) -> Option<u32> {
    let read = |port: u8, file| fs::read_to_string(folder(device).join(format!("ports/{port}/{file}"))).ok();
    let mut states = (1..=u8::MAX).map_while(|port| Some((port, read(port, "state")?)));
    let (port, _) = states.find(|(_, state)| state.contains("ACTIVE"))?;
    // It reads `2.5 Gb/sec (1X SDR)`.
    let gigabits: f64 = read(port, "rate")?.split(' ').next()?.parse().ok()?;
    Some((gigabits * 1000.0) as u32)
}
