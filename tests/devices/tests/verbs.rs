//! `Verbs` on the stand-in for libibverbs in `verbs.c`.

use rdma_heap::survey;
use rdma_heap::{Device, ErrorKind, Verbs};
use rdma_heap_device_tests::load_verbs_stand_in;
use rdma_heap_test_support::{Fresh, assert_error};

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
fn neither_a_management_device_nor_one_that_is_down_is_chosen() {
    load_verbs_stand_in();
    assert_eq!(Verbs::open_default().unwrap().name(), "host0");
}

#[test]
fn the_best_device_is_one_on_which_the_container_has_an_address() {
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
    let calls = [Verbs::open_default().map(name), Verbs::open_best().map(name), route];
    for (chosen, otherwise) in calls.into_iter().zip(["host0", "nic_2", "host0"]) {
        match value {
            "nic_10" => assert_eq!(chosen.unwrap(), "nic_10"),
            "" => assert_eq!(chosen.unwrap(), otherwise),
            "down0" => assert_error(chosen, ErrorKind::PortDown, &["RDMA_HEAP_DEVICE is \"down0\""]),
            _ => assert_error(
                chosen,
                ErrorKind::NoDevice,
                &[r#"RDMA_HEAP_DEVICE is "nic\n9""#, "nic_2, nic_10"],
            ),
        }
    }
}
