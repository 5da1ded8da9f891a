//! Where profiles go, and what happens when they cannot.

use std::os::unix::fs::MetadataExt;

use rdma_heap::ErrorKind;
use rdma_heap_test_support::{MIB, alone, assert_mentions, in_fork};

use crate::reader::{Profile, at, block, files_in, folder, leak, names_in, profiled, site};

#[test]
fn a_call_writes_what_is_live_then() {
    let folder = folder();
    profiled().run(|| {
        let (path, mut held) = (folder.with_extension("heap"), Vec::new());
        site::<0>(&mut || held = block(64 * MIB));
        rdma_heap::write_profile(&path).unwrap();
        Profile::read(&path).assert_split(&[(at::<0>(), 64 * MIB)]);
        drop(held);
        rdma_heap::write_profile(&path).unwrap();
        Profile::read(&path).assert_split(&[(at::<0>(), 0)]);

        let error = rdma_heap::write_profile(folder.join("no/such.heap")).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENOENT));
        assert_mentions(&error, &["no/such.heap", "No such file"]);
        assert_mentions(&rdma_heap::write_profile(env!("CARGO_TARGET_TMPDIR")).unwrap_err(), &["plain file"]);
    });
}

#[test]
fn a_call_without_the_variable_names_it() {
    let path = folder();
    alone().run(|| {
        let error = rdma_heap::write_profile(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_mentions(&error, &["RDMA_HEAP_PROFILE"]);
        assert!(!path.exists());
    });
}

#[test]
fn the_names_have_the_rank_and_the_folder_is_that_of_the_start() {
    let folder = folder();
    let (parent, name) = (folder.parent().unwrap(), folder.file_name().unwrap());
    let run = alone().set("PROFILE", name).in_folder(parent).env("SLURM_PROCID", "0").env("PMI_RANK", "12");
    if run.run(|| std::env::set_current_dir("..").unwrap()).is_some() {
        let names = names_in(&folder);
        let pid: u32 = names[0].split(['-', '.']).nth(3).unwrap().parse().unwrap();
        assert_eq!(
            names,
            ["exit.heap", "peak.heap", "timeline"].map(|end| format!("rank-12.pid-{pid}.{end}"))
        );
        for name in names {
            assert_eq!(folder.join(name).metadata().unwrap().mode() & 0o777, 0o600, "others can read it");
        }
    }
}

#[test]
fn a_forked_child_has_files_and_a_peak_of_its_own() {
    let folder = folder();
    let body = || {
        site::<0>(&mut || drop(block(512 * MIB)));
        let child = || {
            site::<1>(&mut || leak(64 * MIB, 64 * MIB));
            // SAFETY: no other thread of this process is exiting.
            unsafe { libc::exit(0) }
        };
        assert_eq!(in_fork(child), 0);
    };
    if profiled().run(body).is_some() {
        let names = names_in(&folder);
        assert!(names.len() == 6 && names.iter().all(|name| name.starts_with("pid-")), "{names:?}");
        let peaks = [0, 1].map(|index| Profile::read(&files_in(&folder, "peak.heap")[index]));
        let mut held = peaks.map(|peak| [at::<0>(), at::<1>()].map(|site| peak.under(site) as usize / MIB));
        held.sort();
        assert_eq!(held, [[0, 64], [512, 0]]);
    }
}

#[test]
fn a_folder_that_cannot_be_made_gets_one_line() {
    let words = ["cannot write the heap profile", "No such file", "RDMA_HEAP_PROFILE", "not/mounted"];
    alone().set("PROFILE", folder().join("not/mounted")).run_saying(&words, || ());
}

/// The kernel would kill a process that wrote past this limit.
#[test]
fn a_file_that_does_not_fit_gets_one_line_and_leaves_no_part_of_a_profile() {
    let folder = folder();
    let small = libc::rlimit { rlim_cur: 700, rlim_max: 700 };
    // SAFETY: reads one `rlimit`.
    let limit = move || _ = unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &small) };
    profiled().before(limit).run_saying(&["cannot write the heap profile", "too large"], || ());
    assert_eq!(files_in(&folder, ""), files_in(&folder, ".timeline"));
}

#[test]
fn a_rate_of_zero_is_refused() {
    profiled().set("PROFILE_RATE", "0").run_saying(&["RDMA_HEAP_PROFILE_RATE", "1 byte or more"], || ());
}
