//! `bw` between the guest's two devices, and with peers that fail.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;
use std::{fs, io, thread};

use rdma_heap_guest_tests::kernel::{self, Change};
use rdma_heap_test_support::eventually;
use serde_json::Value;

use crate::{AS_USER, assert_has, finish, start};

/// An emulated CPU on a busy host can be silent for a long time.
const LONG_TIMEOUT: &str = "--timeout 120";
const ENDLESS: &str = "--size 64 --messages 4000000000";

fn bw(flags: &str) -> Child {
    start(&format!("exec ./rdma-heap bw --json {flags}"))
}

/// A server on `rxe1`, and the address that it says it is waiting at.
fn server(flags: &str) -> (Child, String) {
    let (mut server, mut line) = (bw(&format!("-d rxe1 --listen 192.0.2.2:0 {flags}")), String::new());
    BufReader::new(server.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (server, line.split_whitespace().last().unwrap().into())
}

fn packets_received() -> u64 {
    fs::read_to_string("/sys/class/infiniband/rxe1/ports/1/hw_counters/rcvd_pkts")
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

/// Two ends that are in the middle of a measurement.
fn at_work(operation: &str, server_flags: &str, client_flags: &str) -> (Child, Child) {
    let (before, (server, address)) = (packets_received(), server(server_flags));
    let client = bw(&format!("--connect {address} -o {operation} {ENDLESS} {client_flags}"));
    eventually("messages flow", || packets_received() > before + 10);
    (server, client)
}

fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

#[test]
fn every_operation_and_method_crosses_between_two_devices_with_the_registrations_that_it_reports() {
    let (registrations, packets) = (kernel::registrations(), packets_received());
    let (server, address) = server(LONG_TIMEOUT);
    let report = finish(bw(&format!(
        "--connect {address} --compare -s 1 -s 4097 -s 64K -n 8 --depth 3 {LONG_TIMEOUT}"
    )));
    assert_eq!((&report["ok"], &finish(server)["ok"]), (&true.into(), &true.into()), "{report:#}");

    let rows = report["results"].as_array().unwrap();
    assert_eq!(rows.len(), 27);
    for row in rows {
        assert_eq!(number(&row["registrations"]), if row["method"] == "register" { 10 } else { 0 }, "{row}");
    }
    let reported = number(&report["client"]["registrations"]) + number(&report["server"]["registrations"]);
    assert_eq!(kernel::registrations() - registrations, reported);
    let counters = report["server"]["counters"].as_array().unwrap();
    let received = counters.iter().find(|counter| counter["name"] == "rcvd_pkts").unwrap();
    assert_eq!(number(&received["before"]), packets);
    // The sends and writes of 64 KiB alone are 60 messages of 16 packets.
    assert!(number(&received["after"]) > packets + 960);
}

#[test]
fn an_ordinary_user_can_run_a_loopback_and_more_sends_than_there_are_receives() {
    let user = format!("unset RDMA_HEAP_INITIAL; exec {AS_USER} ./rdma-heap bw --json {LONG_TIMEOUT}");
    assert_has(&finish(start(&format!("{user} --compare -s 1M -n 2 -o read"))), &["\"ok\":true"]);
    let report = finish(start(&format!("{user} --peer-device rxe1 -s 8 -n 600 -o send")));
    assert_has(&report["server"], &["rxe1"]);
    assert_has(&finish(start(&format!("{user} -s 16M"))), &["the far end gave up", "memlock limit is 8 MiB"]);
}

#[test]
fn wrong_data_fails_the_run() {
    for operation in ["send", "write", "read"] {
        let ((server, address), relay) = (server(LONG_TIMEOUT), TcpListener::bind("127.0.0.1:0").unwrap());
        let client = bw(&format!(
            "--connect {} -o {operation} -s 100 -n 2 {LONG_TIMEOUT}",
            relay.local_addr().unwrap()
        ));
        // The relay has the two ends work from different data.
        let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(address).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &far, &mut &near));
            for line in BufReader::new(&near).lines().map_while(Result::ok) {
                _ = writeln!(&far, "{}", line.replace("\"seed\":0", "\"seed\":1"));
            }
        });
        [client, server]
            .map(finish)
            .iter()
            .for_each(|end| assert_has(&end["error"], &["wrong data arrived"]));
    }
}

#[test]
fn a_peer_that_dies_is_noticed_at_either_end() {
    let (server, client) = at_work("write", LONG_TIMEOUT, LONG_TIMEOUT);
    kill(server);
    assert_has(&finish(client)["error"], &["the server at 192.0.2.2:", "has gone"]);
    let (server, client) = at_work("send", LONG_TIMEOUT, LONG_TIMEOUT);
    kill(client);
    assert_has(&finish(server)["error"], &["the client at", "has gone"]);
}

#[test]
fn a_peer_that_hangs_is_given_up_on() {
    let (server, client) = at_work("send", LONG_TIMEOUT, "--timeout 8");
    start(&format!("kill -STOP {}", server.id())).wait().unwrap();
    assert_has(&finish(client)["error"], &["no RDMA transfer with the server", "in 8 s"]);
    kill(server);

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--connect {} --timeout 1", mute.local_addr().unwrap());
    assert_has(&finish(bw(&flags))["error"], &["has been silent for 1 s"]);
    drop(mute);
    assert_has(&finish(bw(&flags))["error"], &["no server answered", "Connection refused"]);
}

#[test]
fn a_stranger_at_the_port_gets_nothing() {
    let (server, address) = server(LONG_TIMEOUT);
    let mut stranger = TcpStream::connect(address).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert_has(&finish(server)["error"], &["sent nonsense", "GET / HTTP/1.0"]);
}

#[test]
fn where_only_tcp_gets_through_the_run_fails_and_does_not_fall_back() {
    let _firewall = Change::shell(
        "ip rule add pref 5 ipproto udp dport 4791 iif eth1 blackhole",
        "ip rule delete pref 5",
    );
    let (server, address) = server(LONG_TIMEOUT);
    let report = finish(bw(&format!("--connect {address} -o write -s 64 {LONG_TIMEOUT}")));
    assert_has(&report["error"], &["does not answer by RDMA", "UDP port 4791"]);
    assert_has(&finish(server)["error"], &["gave up"]);
}

#[test]
fn data_crosses_with_relaxed_ordering_in_a_chosen_partition() {
    let flags = format!("--relaxed-ordering -s 4097 -n 4 {LONG_TIMEOUT} --pkey-index");
    assert_eq!(finish(bw(&format!("{flags} 0")))["ok"], true);
    // Soft-RoCE has one partition.
    assert_has(&finish(bw(&format!("{flags} 1")))["error"], &["partition at index 1"]);
}
