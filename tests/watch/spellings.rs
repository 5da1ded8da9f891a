//! The variables, with values as people type them and as files of settings pass them on.

use std::fs;

use rdma_heap::internal::{VARIABLES, switch, switch_variable};
use rdma_heap::{Pages, Settings, Size};
use rdma_heap_test_support::{GIB, MIB, alone};

use crate::reader::{folder, names_in};

const OFF: [&str; 11] =
    ["off", "OFF", "No", "n", "False", "none", "disabled", "never", "off\r", "\"off\"", "'no'"];
const ON: [&str; 9] = ["1", "on", "Yes", "Y", "TRUE", "enabled", "1\r", "\"1\"", "\u{a0}on "];

#[test]
fn off_is_never_taken_for_a_value_and_undoes_the_programs_choice() {
    let chosen = Settings::new().initial(GIB).limit(GIB).largest_region(8 * MIB).base(1 << 45).numa_node(1);
    for word in OFF {
        let apply =
            |settings, variable: &rdma_heap::internal::Variable| (variable.apply)(settings, word).unwrap();
        assert_eq!(VARIABLES.iter().fold(chosen, apply), Settings::new().pages(Pages::Base).upkeep(false));
    }
    assert!(ON.iter().all(|word| switch(word) == Some(true)));
    assert!(["", "2", "of", "\"on", "yes please"].iter().all(|word| switch(word).is_none()));
}

#[test]
fn zero_is_a_value_where_one_is_possible_and_else_off() {
    let zeroed = ["LIMIT", "NUMA_NODE", "BASE", "CHECK", "REPORT", "PROFILE"];
    zeroed.iter().fold(alone(), |run, name| run.set(name, "0")).set("INITIAL", "'.5G'").run(|| {
        rdma_heap::check_settings().unwrap();
        assert_eq!(rdma_heap::settings().unwrap(), Settings::new().numa_node(0).initial(512 * MIB));
    });
}

#[test]
fn a_switch_is_never_taken_for_a_folder() {
    let folder = folder();
    fs::create_dir_all(&folder).unwrap();
    for (words, made) in [(&OFF[..], &[][..]), (&["0"], &[]), (&ON, &["heap-profiles"])] {
        for word in words {
            if alone().in_folder(&folder).set("PROFILE", word).case(word).run(|| ()).is_some() {
                assert_eq!(names_in(&folder), made, "{word:?}");
            }
        }
    }
}

#[test]
fn a_switch_that_cannot_be_read_is_off_and_named() {
    let run = alone().set("VIEWS", "maybe").set("WINDOWS", " \"Y\"\r");
    run.run_saying(&["RDMA_HEAP_VIEWS=\"maybe\" is not 0 or 1. It is off."], || {
        let read = [c"RDMA_HEAP_VIEWS", c"RDMA_HEAP_WINDOWS", c"RDMA_HEAP_UNSET"];
        assert_eq!(read.map(|name| switch_variable(name, "It is off.")), [Some(false), Some(true), None]);
    });
}

#[test]
fn a_size_needs_no_digit_on_one_side_of_its_point() {
    for text in [".5G", "0.5g", ".50 GiB", "512.M", "+512M", "512\u{a0}MB", "512 MBytes", "0512M"] {
        assert_eq!(Size::parse(text), Ok(Size(512 * MIB)), "{text}");
    }
    for text in [".G", ".", "G", "", "..5G", "5..G", "1.024.000K", ".5", "0,5G", "-.5G", "++1G", "1 024M"] {
        assert!(Size::parse(text).is_err(), "{text}");
    }
}

#[test]
fn a_device_is_named_without_its_quotes_or_left_to_the_heap() {
    for (value, name) in [("\"mlx5_0\"\r", Some("mlx5_0")), ("off", None), ("No", None), ("auto", None)] {
        let named = rdma_heap::internal::system::named_device;
        alone().set("DEVICE", value).run(|| assert_eq!(named().as_deref(), name));
    }
}
