//! Each state that keeps RDMA from working is brought about for real, and gets its own diagnosis.

use rdma_heap_guest_tests::kernel::{self, Change};
use rdma_heap_test_support::{MIB, eventually};
use serde_json::{Value, json};

use crate::{AS_USER, assert_has, finish, start};

/// `before` is shell text that ends where a command may follow.
fn doctor(before: &str, flags: &str) -> Value {
    // libfabric's other providers take seconds to start on an emulated CPU.
    finish(start(&format!("export FI_PROVIDER=verbs; {before} ./rdma-heap doctor --json {flags}")))
}

fn findings<'a>(report: &'a Value, key: &str, value: &str) -> Vec<&'a Value> {
    report["checks"].as_array().unwrap().iter().filter(|finding| finding[key] == value).collect()
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    findings(report, "check", name)[0]
}

/// Every problem must say all these things.
#[track_caller]
fn assert_problem(report: &Value, phrases: &[&str]) {
    assert_eq!(report["ok"], false, "{report:#}");
    for problem in findings(report, "status", "problem") {
        assert_has(problem, phrases);
        assert_ne!(problem["fixes"], json!([]), "{problem:#}");
    }
}

/// Runs a command with an empty folder in place of `path`.
fn hiding(path: &str) -> String {
    format!("unshare --mount sh -ec 'mount -t tmpfs none {path}; exec \"$@\"' -")
}

#[test]
fn a_healthy_machine_really_registers_the_heap() {
    let before = kernel::registrations();
    let report = doctor("FI_PROVIDER=tcp", "--size 8M");
    assert_eq!(kernel::registrations() - before, 1);
    assert_eq!(report["ok"], true, "{report:#}");
    assert_eq!(report["routes"], json!([{ "device": "rxe0", "port": 1, "gid_index": 1, "numa_node": null }]));
    assert_has(check(&report, "register"), &["counts 8 MiB as pinned"]);
    assert_has(check(&report, "heap"), &["counts 8 MiB as huge"]);
    assert_has(&report, &["registrations of 1 GiB"]);
    assert_has(check(&report, "libfabric"), &["\"warning\"", "uses sockets", "FI_PROVIDER=verbs"]);
    assert_eq!(doctor("FI_PROVIDER=tcp", "--strict")["ok"], false);
    assert_eq!(doctor("", "--strict")["ok"], true);
}

#[test]
fn bw_is_suggested_only_where_it_is_installed() {
    let verdict = |line: &str| {
        let output = start(&format!("export FI_PROVIDER=verbs; {line} doctor")).wait_with_output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().last().unwrap().to_owned()
    };
    assert_eq!(verdict("./rdma-heap"), "RDMA works on localhost. To send data through it: rdma-heap bw");
    let alone = "alone=$(mktemp -d); trap 'rm -r $alone' EXIT; cp rdma-heap $alone; $alone/rdma-heap";
    assert_eq!(verdict(alone), "RDMA works on localhost.");
}

#[test]
fn a_low_memlock_limit_gets_the_numbers_and_every_fix() {
    let user = format!("unset RDMA_HEAP_INITIAL; {AS_USER}");
    let phrases =
        ["Memlock", "cannot pin 64 MiB", "limit is 8 MiB", "systemd", "Docker", "Slurm", "[\"no root"];
    assert_problem(&doctor(&user, "--size 64M"), &phrases);
    let small = doctor(&user, "");
    assert_eq!((&small["ok"], &check(&small, "memlock")["status"]), (&json!(true), &json!("warning")));
    assert_has(check(&small, "memlock"), &["limits.conf"]);
    let in_a_job = doctor(&format!("export SLURM_JOB_ID=1; {user}"), "");
    assert_has(check(&in_a_job, "memlock"), &["for slurmd", "slurm.conf"]);
    assert!(!in_a_job.to_string().contains("limits.conf"), "{in_a_job:#}");
    let raisable = doctor(&format!("prlimit --memlock={}:unlimited {AS_USER}", 8 * MIB), "--size 16M");
    assert_problem(&raisable, &["[\"shell:    ulimit -l hard"]);
}

#[test]
fn a_second_device_counts_the_memory_again() {
    let report = doctor(&format!("prlimit --memlock={} {AS_USER}", 100 * MIB), "--size 64M -d rxe0 -d rxe1");
    assert_problem(&report, &["rxe1 cannot pin 64 MiB", "Each device counts the same memory again"]);
    assert_has(check(&report, "register"), &["rxe0 registered 64 MiB"]);
}

#[test]
fn huge_pages_that_are_denied_or_run_out_are_told_apart() {
    let _never = Change::write("/sys/kernel/mm/transparent_hugepage/enabled", "never");
    let _group = Change::shell(
        "cd /sys/fs/cgroup; echo +hugetlb +memory >cgroup.subtree_control; mkdir job
         echo 0 >job/hugetlb.2MB.max; echo 128M >job/memory.max",
        "rmdir /sys/fs/cgroup/job",
    );
    let inside = "echo $$ >/sys/fs/cgroup/job/cgroup.procs;";
    assert_problem(&doctor(inside, "--pages 2M"), &["denied", "hugetlb.2MB.max", "[\"RDMA_HEAP_PAGES=auto"]);
    assert_problem(&doctor("", "--pages 2M --size 1G"), &["free pages of 2 MiB, and 512 are needed"]);
    assert_problem(
        &doctor(inside, "--pages base --size 256M"),
        &["128 MiB that /sys/fs/cgroup/job/memory.max"],
    );

    let auto = doctor(inside, "");
    assert_eq!((&auto["ok"], &auto["stats"]["huge"]["current"]), (&json!(true), &json!(0)));
    assert_has(check(&auto, "heap"), &["\"warning\"", "on base pages", "set to never"]);
    assert_has(check(&auto, "cgroup"), &["job/hugetlb.2MB.max: 0 bytes"]);
}

#[test]
fn the_routable_gid_is_found_past_holes_and_a_bad_index_lists_the_good_ones() {
    let _device = Change::shell(
        "ip link add eth2 up type veth peer name eth3; ip link set eth3 up; rdma link add rxe2 type rxe netdev eth2",
        "rdma link delete rxe2; ip link delete eth2",
    );
    let gid = |index| {
        std::fs::read_to_string(format!("/sys/class/infiniband/rxe2/ports/1/gid_attrs/types/{index}"))
    };
    eventually("the port has a GID", || gid(0).is_ok());
    assert_has(&doctor("", "-d rxe2"), &["reaches no peer beyond a router"]);

    let _four = Change::shell(
        "for n in 1 2 3 4; do ip address add 2001:db8::$n/64 dev eth2 nodad; sleep 0.3; done",
        "",
    );
    eventually("it has five", || gid(4).is_ok());
    let _holes = Change::shell(
        "cd /sys/class/infiniband/rxe2/ports/1/gids; for n in 1 2 3; do ip address delete $(cat $n)/64 dev eth2; done",
        "",
    );
    eventually("three have gone", || (1..4).all(|index| gid(index).is_err()));
    assert_eq!(doctor("", "-d rxe2")["routes"][0]["gid_index"], 4);
    assert_problem(&doctor("", "-d rxe2 --gid-index 2"), &["no GID at index 2", "4 (RoCE v2, 2001:db8::"]);
    let mismatch = finish(start("exec ./rdma-heap bw --json -d rxe2 --peer-device rxe0"));
    assert_has(&mismatch, &["GID 4 (RoCE v2, 2001:db8::", "cannot reach"]);
}

#[test]
fn each_way_to_have_no_device_gets_its_own_diagnosis() {
    let no_library = "mkdir -p /run/broken; : >/run/broken/libibverbs.so.1; LD_LIBRARY_PATH=/run/broken";
    assert_problem(&doctor(no_library, ""), &["NoLibrary", "apt install libibverbs1"]);
    assert_has(&finish(start(&format!("{no_library} ./rdma-heap bw --json"))), &["apt install libibverbs1"]);
    assert_problem(&doctor(&hiding("/etc/libibverbs.d"), ""), &["NoProvider", "ibverbs-providers"]);
    assert_problem(&doctor(&hiding("/dev/infiniband"), ""), &["NoDevice", "--device /dev/infiniband"]);
    assert_problem(&doctor("", "-d rxe9"), &["NoDevice", "this machine has rxe0, rxe1"]);

    let private = Change::shell("chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*");
    assert_problem(&doctor(AS_USER, ""), &["PermissionDenied", "/dev/infiniband/uverbs"]);
    drop(private);

    let removed = Change::shell(
        "rdma link delete rxe0; rdma link delete rxe1",
        "for n in 0 1; do rdma link add rxe$n type rxe netdev eth$n; done; chmod 666 /dev/infiniband/*",
    );
    assert_problem(&doctor("", ""), &["NoDevice", "this machine has no RDMA device"]);
    drop(removed);

    let _down = Change::shell(
        "ip link add eth2 type veth peer name eth3; rdma link add a0 type rxe netdev eth2",
        "rdma link delete a0; ip link delete eth2",
    );
    assert_problem(&doctor("", "-d a0"), &["PortDown", "Use rxe0, which is up"]);
    assert_eq!(doctor("", "")["routes"][0]["device"], "rxe0", "a spare port that is down is no problem");
}

/// Runs a command with a made-up `/sys/class/infiniband`, where `nic NAME NODE GBPS` describes hardware.
/// The machine has NUMA nodes 0 and 2 with a CPU each, and node 3 with none, which is nearer to node 2.
fn pretending(setup: &str) -> String {
    let script = format!(
        r#"mount -t tmpfs none /sys/devices/system/node; mount -t tmpfs none /sys/class/infiniband
        node() {{ cd /sys/devices/system/node; mkdir node$1; echo "$2" >node$1/cpulist; echo "$3" >node$1/distance; }}
        nic() {{
            mkdir -p /sys/class/infiniband/$1/ports/1 /sys/class/infiniband/$1/device; cd /sys/class/infiniband/$1
            echo $2 >device/numa_node; echo "$3 Gb/sec (4X)" >ports/1/rate; echo "4: ACTIVE" >ports/1/state
            ln -s ../../bus/pci/drivers/mlx5_core device/driver
        }}
        (node 0 0 "10 32 40"; node 2 1 "32 10 12"; node 3 "" "40 12 10"; {setup}); exec "$@""#
    );
    format!("unshare --mount sh -ec '{script}' -")
}

#[test]
fn the_best_device_is_hardware_then_near_then_fast_and_not_the_shortest_name() {
    for (setup, cpus, why) in [
        ("nic rxe1 2 2.5; nic rxe0 0 400; rm -r device", "0", "it is hardware, and rxe0 is software"),
        ("nic rxe0 0 400; nic rxe1 3 100", "1", "it is nearer than rxe0: NUMA distance 12 against 32"),
        ("nic rxe0 0 2.5; nic rxe1 2 100", "0,1", "it is faster than rxe0: 100 Gb/s against 2.5"),
    ] {
        let report = doctor(&format!("{} taskset -c {cpus}", pretending(setup)), "");
        assert_has(check(&report, "choice"), &["best device is rxe1", why]);
        assert_eq!(report["routes"][0]["device"], "rxe1", "it tests the device that a program gets");
    }
}

#[test]
fn a_software_device_never_stands_in_for_hardware_silently() {
    let _down = Change::shell(
        "ip link add eth2 type veth peer name eth3; rdma link add a0 type rxe netdev eth2",
        "rdma link delete a0; ip link delete eth2",
    );
    let report =
        doctor(&pretending("nic a0 0 400; nic rxe0 0 10; rm -r device; nic rxe1 0 10; rm -r device"), "");
    assert_has(&report["stats"]["notices"], &["no hardware RDMA device can be used", "software device rxe0"]);
    assert_eq!(check(&report, "heap")["status"], "ok");
}

#[test]
fn the_variable_chooses_the_device_and_a_bad_one_is_a_problem() {
    let report = doctor("RDMA_HEAP_DEVICE=rxe1", "--strict");
    assert_has(check(&report, "choice"), &["rxe1, since RDMA_HEAP_DEVICE names it"]);
    assert_eq!((&report["ok"], &report["routes"][0]["device"]), (&json!(true), &json!("rxe1")));
    assert_problem(&doctor("RDMA_HEAP_DEVICE=rxe9", ""), &["RDMA_HEAP_DEVICE names it", "has rxe0, rxe1"]);
}

#[test]
fn a_management_device_is_not_blamed_on_a_missing_module() {
    let machine = pretending("nic a0 0 800");
    let report = doctor(&machine, "");
    assert_has(check(&report, "device"), &["\"note\"", "a0 carries no program's data"]);
    assert_has(check(&report, "choice"), &["best device is rxe0", "as fast as rxe1, and first by name"]);
    assert!(report["ok"] == true && !report.to_string().contains("modprobe"), "{report:#}");
    let no_module = doctor(&format!("{machine} {}", hiding("/sys/class/infiniband_verbs")), "-d a0");
    assert_problem(&no_module, &["modprobe ib_uverbs"]);
}

#[test]
fn the_limit_is_halved_where_ucx_would_pin_twice() {
    let epyc = r#"nic rxe0 0 100; printf "vendor_id: AuthenticAMD\ncpu family: 25\n" >/run/cpuinfo
        mount --bind /run/cpuinfo /proc/cpuinfo"#;
    let report = doctor(&format!("{} {AS_USER}", pretending(epyc)), "");
    assert_has(check(&report, "memlock"), &["twice, which leaves an MPI on it 4 MiB", "RELAXED_ORDERING=no"]);
}

#[test]
fn a_container_that_has_only_its_hosts_gids_is_warned() {
    let report = doctor("unshare --net", "");
    assert_has(
        check(&report, "device"),
        &["\"warning\"", "192.0.2.1, of another network namespace", "macvlan"],
    );
}
