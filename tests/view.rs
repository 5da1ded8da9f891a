//! The memory view: the table, its JSON, and the report at exit.

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, RdmaHeap};
use rdma_heap_test_support::{Fresh, MIB};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

/// The row that starts with `name`, with single spaces between its columns.
fn row(table: &str, name: &str) -> String {
    let found = table.lines().find(|line| line.starts_with(&format!("  {name} ")));
    let found = found.unwrap_or_else(|| panic!("no row for {name} in:\n{table}"));
    found.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn row_now(name: &str) -> String {
    row(&rdma_heap::stats().to_string(), name)
}

#[test]
fn a_bar_shows_use_and_peak_against_the_limit() {
    let arena = Arena::builder().name("send").limit(16 * MIB).build().unwrap();
    assert_eq!(row_now("send"), "send 0 bytes 0 bytes 16 MiB 0 [................]");
    let _kept = arena.alloc(4 * MIB).unwrap();
    drop(arena.alloc(4 * MIB).unwrap());
    arena.alloc(13 * MIB).unwrap_err();
    assert_eq!(row_now("send"), "send 4 MiB 8 MiB 16 MiB 1 [####++++........]");
    let _rest = arena.alloc(12 * MIB).unwrap();
    assert_eq!(row_now("send"), "send 16 MiB 16 MiB 16 MiB 1 [################]");
}

#[test]
fn a_bar_is_neither_empty_nor_full_by_rounding() {
    let arena = Arena::builder().name("rounded").build().unwrap();
    assert!(row_now("rounded").ends_with("none 0 [................>"));
    let mut stats = rdma_heap::stats();
    for (bytes, bar) in [(1, "[#...............]"), (usize::MAX - 1, "[###############.]")] {
        stats.arenas = vec![arena.stats()];
        let shown = &mut stats.arenas[0];
        (shown.in_use.current, shown.in_use.peak, shown.limit) = (bytes, bytes, Some(usize::MAX));
        assert!(row(&stats.to_string(), "rounded").ends_with(bar), "{stats}");
    }
}

#[test]
fn a_name_cannot_forge_a_row_or_command_the_terminal() {
    // Another test's device would add rows of its own, which are wider.
    Fresh::new().run(|| {
        let long = "n".repeat(100_000);
        let _arenas =
            ["a\n  forged \x1b[2J\u{202e}", &long].map(|name| Arena::builder().name(name).build().unwrap());
        let table = rdma_heap::stats().to_string();
        assert!(table.contains(r"  a\n  forged \u{1b}[2J\u{202e} "));
        assert!(table.is_ascii() && !table.contains('\x1b') && !table.contains("\n  forged"));
        assert!(table.lines().all(|line| line.len() < 110 || line.contains(&long)));
    });
}

#[test]
fn each_device_shows_what_it_pins_in_the_table_and_in_json() {
    let _nic = rdma_heap::attach(TestDevice::new()).unwrap();
    let stats = rdma_heap::stats();
    let device = &stats.devices[0];
    let pinned = rdma_heap::Size(device.registered.current);
    assert!(pinned.0 >= 2 * MIB);
    assert!(row(&stats.to_string(), &device.name).starts_with(&format!("{} {pinned} ", device.name)));
    assert_eq!(serde_json::to_value(&stats).unwrap()["devices"][0]["registered"]["current"], pinned.0);
}

#[test]
fn the_report_comes_at_exit_and_only_when_asked_for() {
    let stderr =
        |report| Fresh::new().set("REPORT", report).set("INITIAL", "4M").set("PAGES", "base").run(|| ());
    let [Some(unasked), Some(report)] = ["0", "1"].map(stderr) else { return };
    assert_eq!(unasked, "");
    assert!(report.starts_with("rdma-heap: on base pages; 0 registrations made\n"), "{report}");
    assert_eq!(row(&report, "committed"), "committed 4 MiB 4 MiB");
    assert_eq!(row(&report, "huge pages"), "huge pages 0 bytes 0 bytes");
}
