//! `Verbs` on the stand-in for libibverbs in `verbs.c`.

use rdma_heap::survey;
use rdma_heap::{Device, ErrorKind, Verbs, attach};
use rdma_heap_device_tests::load_verbs_stand_in;
use rdma_heap_test_support::{Fresh, alone, assert_error};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

#[test]
fn a_library_that_writes_past_our_structs_damages_nothing() {
    load_verbs_stand_in();
    let device = Verbs::open("nic_2").unwrap().with_on_demand_paging().unwrap();
    assert_eq!((device.limits().max_len, device.limits().max_registrations), (1 << 30, 77));
    let nic = survey::nic("nic_2").unwrap();
    assert!(nic.on_demand_paging && nic.ports[0].active && nic.ports[0].gids.len() == 3, "{nic:?}");
}

#[test]
fn a_container_gets_its_own_gid_and_not_its_hosts() {
    load_verbs_stand_in();
    assert_eq!(survey::route(Some("nic_2"), None).unwrap().gid.to_string(), "2 (RoCE v2, 127.0.0.1)");
    let asked_for = survey::route(Some("nic_2"), Some(0)).unwrap().gid;
    assert_eq!(asked_for.to_string(), "0 (RoCE v2, 192.0.2.201, of another network namespace)");
}

#[test]
fn the_best_device_carries_data_is_up_and_has_the_containers_address() {
    load_verbs_stand_in();
    assert_eq!(Verbs::open_best().unwrap().name(), "nic_2");
    assert_eq!(survey::best().unwrap().reason, "host0 has no GID in this network namespace");
}

#[test]
fn the_variable_overrides_every_choice_and_never_falls_back() {
    for value in ["nic_10", "", "down0", "nic\n9"] {
        Fresh::new().set("DEVICE", value).run(|| check_choices_with_the_variable_at(value));
    }
}

fn check_choices_with_the_variable_at(value: &str) {
    load_verbs_stand_in();
    assert_eq!(Verbs::open("nic_2").unwrap().name(), "nic_2");
    let name = |device: Verbs| device.name().to_owned();
    let route = survey::route(None, None).map(|route| route.nic.name);
    for chosen in [Verbs::open_best().map(name), route] {
        match value {
            "nic_10" => assert_eq!(chosen.unwrap(), "nic_10"),
            "" => assert_eq!(chosen.unwrap(), "nic_2"),
            "down0" => assert_error(chosen, ErrorKind::PortDown, &["RDMA_HEAP_DEVICE is \"down0\""]),
            _ => assert_error(
                chosen,
                ErrorKind::NoDevice,
                &[r#"RDMA_HEAP_DEVICE is "nic\n9""#, "nic_2, nic_10"],
            ),
        }
    }
}

/// Runs `test` on a device that has one of the stand-in's habits.
fn with_habit(habit: &str, test: impl FnOnce(Verbs)) {
    alone().with_defaults().env("VERBS_STAND_IN", habit).run(|| {
        load_verbs_stand_in();
        // Attaching registers the first region only in a program that uses the heap.
        rdma_heap::raw::alloc(std::alloc::Layout::new::<u8>(), false).unwrap();
        test(Verbs::open("nic_2").unwrap());
    });
}

#[test]
fn a_nic_that_refuses_strict_ordering_names_the_option() {
    with_habit("relaxed only", |strict| {
        let phrases = ["only with relaxed ordering", "with_relaxed_ordering", "--relaxed-ordering"];
        assert_error(attach(strict.clone()), ErrorKind::Unsupported, &phrases);
        assert_error(strict.clone().with_memory_windows(), ErrorKind::Unsupported, &phrases);
        let relaxed = strict.with_relaxed_ordering().unwrap();
        attach(relaxed.clone()).unwrap();
        // The self-test now registers its memory, and gets as far as the bind, which the stand-in always fails.
        assert_error(relaxed.with_memory_windows(), ErrorKind::Unsupported, &["Input/output error"]);
    });
    with_habit("no registrations", |device| {
        let error = attach(device).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && !error.to_string().contains("relaxed"), "{error}");
    });
}

#[test]
fn the_loopback_is_never_a_limited_member() {
    with_habit("", |device| {
        assert_eq!(survey::route(None, None).unwrap().port.pkey_index, Some(2));
        device.with_memory_windows().unwrap_err();
        // SAFETY: it is an `int`, and only this thread calls the stand-in.
        assert_eq!(unsafe { *load_verbs_stand_in().symbol::<*const i32>(c"last_pkey_index") }, 2);
    });
    with_habit("limited member", |device| {
        assert_error(device.with_memory_windows(), ErrorKind::Unsupported, &["full member of no partition"]);
    });
}

#[test]
fn a_nic_with_only_the_librarys_dummy_calls_has_no_memory_windows() {
    with_habit("no windows", |device| {
        assert_error(device.with_memory_windows(), ErrorKind::Unsupported, &["nic_2 has no memory windows"]);
    });
}
