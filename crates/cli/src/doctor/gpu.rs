//! Whether a NIC can reach a GPU's memory. The verdict comes from registering some, and the facts explain it.

use std::fs;
use std::path::Path;

use rdma_heap::cuda::Gpu;
use rdma_heap::internal::cuda::{self, Facts, Way};
use rdma_heap::{Error, ErrorKind, Size, Verbs};

use super::Options;
use super::devices::Chosen;
use super::finding::{Finding, Status};

const CHECK: &str = "gpudirect";

/// One of these exists while the module is loaded, under its present name or an older one.
const PEERMEM: [&str; 3] = [
    "/sys/module/nvidia_peermem",
    "/sys/kernel/mm/memory_peers/nv_mem",
    "/sys/kernel/mm/memory_peers/nv_mem_nc",
];

/// Checks the GPUs that were named, or else the first, if there is one. Trouble with that one is only a note.
pub(super) fn check(options: &Options, devices: &[Chosen]) -> Vec<Finding> {
    let (ordinals, failure) =
        if options.gpu.is_empty() { (&[0][..], Status::Note) } else { (&options.gpu[..], Status::Problem) };
    let examine = |&ordinal: &usize| match examine(options, ordinal, devices, failure) {
        Ok(finding) => Some(finding),
        Err(error) if failure == Status::Problem => Some(Finding::from_error(CHECK, &error)),
        Err(error) if matches!(error.kind(), ErrorKind::NoLibrary | ErrorKind::NoDevice) => None,
        Err(error) => Some(Finding::from_message(CHECK, failure, &error.to_string())),
    };
    ordinals.iter().filter_map(examine).collect()
}

fn examine(options: &Options, ordinal: usize, devices: &[Chosen], failure: Status) -> Result<Finding, Error> {
    let gpu = Gpu::open(ordinal)?;
    let facts = cuda::facts(&gpu)?;
    let ordered = if options.relaxed_ordering { Verbs::with_relaxed_ordering } else { Ok };
    let attempt = |device: &str| cuda::try_registering(&gpu, &Verbs::open(device).and_then(ordered)?);
    let outcomes = Vec::from_iter(devices.iter().map(|it| (it.device.as_str(), attempt(&it.device))));
    let windows = fs::read_to_string(format!("/sys/bus/pci/devices/{}/resource", facts.bus_id));
    let machine = Machine {
        has_peermem: PEERMEM.iter().any(|path| Path::new(path).exists()),
        bar1: windows.ok().and_then(|text| largest_window(&text)),
    };
    Ok(machine.check_bar1(&facts, machine.judge(ordinal, &facts, &outcomes, failure)))
}

/// What the kernel says.
struct Machine {
    has_peermem: bool,
    bar1: Option<usize>,
}

impl Machine {
    fn judge(
        &self,
        ordinal: usize,
        facts: &Facts,
        outcomes: &[(&str, Result<Way, Error>)],
        failure: Status,
    ) -> Finding {
        let reached = outcomes.iter().filter_map(|(nic, outcome)| match outcome {
            Ok(Way::DmaBuf) => Some(format!("{nic} by dma-buf")),
            Ok(Way::Address) => Some(format!("{nic} through nvidia-peermem")),
            Err(_) => None,
        });
        let (reached, refused) =
            (Vec::from_iter(reached).join(", "), outcomes.iter().find(|it| it.1.is_err()));
        let mut finding = match refused {
            None if outcomes.is_empty() => {
                Finding::new(CHECK, failure, format_args!("no NIC to try cuda:{ordinal} with"))
            }
            None => {
                return Finding::new(
                    CHECK,
                    Status::Ok,
                    format_args!("cuda:{ordinal} registers on {reached}"),
                );
            }
            Some((nic, _)) => {
                Finding::new(CHECK, failure, format_args!("{nic} cannot reach cuda:{ordinal}'s memory"))
            }
        };
        for error in outcomes.iter().filter_map(|it| it.1.as_ref().err()) {
            finding = finding.detail(error.to_string().split(". ").next().unwrap_or_default());
        }
        let (dma_buf, module) =
            (if facts.exports_dma_buf { "" } else { "no " }, if self.has_peermem { "" } else { "not " });
        finding = finding
            .detail(format_args!(
                "the driver exports {dma_buf}dma-bufs, and nvidia-peermem is {module}loaded"
            ))
            .fix("Copy through an arena that is pinned for the GPU");
        if !facts.allows_peer_memory && !facts.exports_dma_buf {
            return finding.fix(
                "The driver offers no GPUDirect RDMA on this GPU. Use a data centre or workstation model",
            );
        }
        finding = finding.fix(match facts.exports_dma_buf {
            true => "As root: for dma-buf, use Linux 5.12, rdma-core 34 and a NIC that has it, such as mlx5 or efa",
            false => "As root: for dma-buf, install NVIDIA's open kernel modules, release 515 or later",
        });
        match self.has_peermem {
            true => {
                finding.fix("As root: nvidia-peermem needs NVIDIA's own RDMA drivers (DOCA or MLNX_OFED)")
            }
            false => finding.fix(
                "As root: or `modprobe nvidia-peermem`, with NVIDIA's own RDMA drivers (DOCA or MLNX_OFED)",
            ),
        }
    }

    /// All that NICs can reach of a GPU at one time must fit in its BAR1.
    fn check_bar1(&self, facts: &Facts, finding: Finding) -> Finding {
        let Some(bar1) = self.bar1 else { return finding };
        let finding =
            finding.detail(format_args!("BAR1 is {}, and the GPU has {}", Size(bar1), Size(facts.memory)));
        if bar1 >= facts.memory {
            return finding;
        }
        finding
            .at_least(Status::Note)
            .first_fix(format_args!("Register less than {} of it in all", Size(bar1)))
            .fix("As root: enable Resizable BAR and Above 4G Decoding in the firmware")
    }
}

/// The largest range in a PCI device's `resource` file. That is what NVIDIA calls BAR1, whichever number it has there.
fn largest_window(resources: &str) -> Option<usize> {
    let size = |line: &str| {
        let mut numbers =
            line.split_whitespace().map(|word| usize::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let (start, end) = (numbers.next()??, numbers.next()??);
        end.checked_sub(start).filter(|_| end != 0)?.checked_add(1)
    };
    // The first six are its own, and those after them are its ROM's and its virtual functions'.
    resources.lines().take(6).filter_map(size).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar1_smaller_than_the_gpu_gets_a_note_with_its_size() {
        let resources = "0x00000000f5000000 0x00000000f5ffffff 0x0000000000040200\n\
                         0x00000000e0000000 0x00000000efffffff 0x000000000014220c\n\
                         0x0000000000000000 0x0000000000000000 0x0000000000000000\n";
        let machine = Machine { has_peermem: false, bar1: largest_window(resources) };
        let said = [16 << 30, 256 << 20].map(|memory| {
            let facts =
                Facts { bus_id: String::new(), memory, allows_peer_memory: true, exports_dma_buf: true };
            machine
                .check_bar1(&facts, machine.judge(0, &facts, &[("mlx5_0", Ok(Way::DmaBuf))], Status::Problem))
        });
        assert_eq!(said.each_ref().map(|it| it.status), [Status::Note, Status::Ok]);
        assert!(said[0].text(None).contains("Register less than 256 MiB"));
        assert_eq!(largest_window("0x0 0x0 0x0\nnonsense"), None);
    }
}
