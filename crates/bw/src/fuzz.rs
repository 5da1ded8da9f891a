//! The handshake against peers that are broken at random, over a real socket. It is seeded, so a
//! failure names a case that can be run again.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rdma_heap::Descriptor;
use rdma_heap_cli::bw::{LARGEST, Operation};
use serde_json::json;

use crate::channel::{Channel, wait_for};
use crate::error::Result;
use crate::message::{Change, End, Message, Round, Totals};
use crate::protocol;

const CASES: u64 = 10_000;
const BYTES: usize = 4096;

/// What a mutation puts in place of a number or a string.
const EXTREMES: [&str; 14] = [
    "0",
    "1",
    "-1",
    "4097",
    "16777215",
    "4294967296",
    "9223372036854775808",
    "18446744073709551615",
    "1e999",
    "null",
    "[]",
    r#""\u001b[2J\n\u009b""#,
    r#""::1""#,
    r#""RoCE v1""#,
];

fn end() -> End {
    let end = json!({ "host": "a", "device": "rxe0", "software": true, "gid_index": 1, "gid_kind": "RoCE v2",
                      "gid": "::ffff:192.0.2.1", "lid": 0, "mtu": 4096 });
    serde_json::from_value(end).unwrap()
}

fn transcript(then: impl IntoIterator<Item = Message>) -> Vec<u8> {
    let messages = [Message::Hello { rdma_heap_bw: 1, end: json!(end()) }].into_iter().chain(then);
    messages.flat_map(|message| format!("{}\n", json!(message)).into_bytes()).collect()
}

fn from_client() -> Vec<u8> {
    let round = Round { operation: Operation::Send, size: 1024, slots: 4, messages: 9, seed: 1 };
    transcript([
        Message::Reserve { bytes: BYTES },
        Message::Pair { number: 17 },
        Message::Busy,
        Message::Round(round),
        Message::Bye,
    ])
}

fn from_server() -> Vec<u8> {
    let memory = Descriptor { address: 1 << 40, length: BYTES as u64, rkey: 7 };
    let totals =
        Totals { registrations: 2, counters: vec![Change { name: "sent".into(), before: 1, after: 2 }] };
    transcript([Message::Reserved(memory), Message::Pair { number: 17 }, Message::Totals(totals)])
}

fn assert_printable(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}

fn greet(channel: &mut Channel) -> Result {
    let theirs = protocol::greet(channel, &end())?;
    assert_printable(&theirs.to_string());
    assert!((1..=5).contains(&(theirs.mtu.ilog2() - 7)));
    Ok(())
}

/// Each part asserts what the real one goes on to rely on.
fn as_server(channel: &mut Channel) -> Result {
    greet(channel)?;
    let bytes = protocol::reservation(channel)?;
    assert!(bytes != 0 && bytes <= LARGEST);
    assert!(protocol::pair(channel, 18)? < 1 << 24);
    while let Some(round) = protocol::next_round(channel, bytes)? {
        assert!(round.span() <= bytes && !round.slot(round.messages - 1).is_empty());
    }
    Ok(())
}

fn as_client(channel: &mut Channel) -> Result {
    greet(channel)?;
    assert!(protocol::reserve(channel, BYTES)?.slice(BYTES as u64 - 1, 1).is_some());
    assert!(protocol::pair(channel, 18)? < 1 << 24);
    let totals = wait_for!(channel, Message::Totals(totals) => totals);
    totals.counters.iter().for_each(|counter| assert_printable(&counter.name.to_string()));
    Ok(())
}

fn connected(timeout: Duration) -> (Channel, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (Channel::new(ours.into(), "the peer".into(), timeout), theirs)
}

/// Plays one part against a peer that says these bytes and no more.
fn play(part: fn(&mut Channel) -> Result, said: &[u8]) -> std::result::Result<(), String> {
    let (channel, mut peer) = connected(Duration::from_secs(60));
    peer.write_all(said).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    channel.run_or_abort(part).map_err(|error| error.to_string())
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..=bytes.len());
    let next = |from: usize, stops: &[u8]| {
        (from..bytes.len()).find(|&at| stops.contains(&bytes[at])).unwrap_or(bytes.len())
    };
    let value = (next(at, b":") + 1).min(bytes.len());
    let line = (next(at, b"\n") + 1).min(bytes.len());
    let (range, new): (_, Vec<u8>) = match rng.u8(..10) {
        0 => (at..bytes.len(), vec![]),
        1 => (at..(at + 1).min(bytes.len()), vec![rng.u8(..)]),
        2 => (at..at, (0..rng.usize(..64)).map(|_| rng.u8(..)).collect()),
        3 => (line..line, bytes[line..].to_vec()),
        4 => (line..(next(line, b"\n") + 1).min(bytes.len()), vec![]),
        5 => (line..line, format!("{{\"Abort\":[{}]}}\n", rng.choice(EXTREMES).unwrap()).into()),
        6 => (value..value, vec![b'['; rng.usize(..20_000)]),
        _ => (value..next(value, b",}"), rng.choice(EXTREMES).unwrap().into()),
    };
    bytes.splice(range, new);
    // The socket must take it all before anyone reads.
    bytes.truncate(30_000);
}

#[test]
fn no_bytes_from_a_peer_cause_a_panic_or_get_past_the_checks() {
    for (part, good) in [(as_server as fn(&mut Channel) -> Result, from_client()), (as_client, from_server())]
    {
        play(part, &good).unwrap();
        let mut refused = 0;
        for seed in 0..CASES {
            let (mut rng, mut bytes) = (Rng::with_seed(seed), good.clone());
            (0..rng.u8(1..4)).for_each(|_| mutate(&mut bytes, &mut rng));
            let outcome =
                std::panic::catch_unwind(|| play(part, &bytes).inspect_err(|error| assert_printable(error)));
            if let Err(error) = outcome.unwrap_or_else(|_| panic!("seed {seed}: {}", bytes.escape_ascii())) {
                assert!(error.starts_with("the peer "), "seed {seed}: {error}");
                refused += 1;
            }
        }
        assert!(
            (CASES / 2..CASES).contains(&refused),
            "{refused} refusals: the cases do not reach both outcomes"
        );
    }
}

#[test]
fn each_kind_of_wrong_peer_gets_its_own_message() {
    let good = String::from_utf8(from_client()).unwrap();
    for (said, phrase) in [
        (String::new(), "has gone"),
        ("SSH-2.0-OpenSSH".into(), "sent nonsense, starting \"SSH-2.0-OpenSSH\""),
        ("{".repeat(20_000), "sent nonsense"),
        (good.replace("\"rdma_heap_bw\":1", "\"rdma_heap_bw\":2"), "speaks version 2"),
        (good.replace("::ffff:192.0.2.1", "fe80::1"), "cannot reach"),
        (good.replace("\"slots\":4", "\"slots\":5"), "in 4096 bytes"),
        ("{\"Abort\":[\"no memory\"]}\n".into(), "gave up: no memory"),
    ] {
        let error = play(as_server, said.as_bytes()).unwrap_err();
        assert!(error.contains(phrase), "{error}");
    }
}

#[test]
fn a_peer_that_trickles_bytes_or_is_always_busy_does_not_put_off_the_timeout() {
    for drop in ["{", "\"Busy\"\n"] {
        let (channel, mut peer) = connected(Duration::from_millis(200));
        let trickle = thread::spawn(move || {
            while peer.write_all(drop.as_bytes()).is_ok() {
                thread::sleep(Duration::from_millis(20));
            }
        });
        assert!(channel.run_or_abort(as_server).unwrap_err().to_string().contains("has been silent"));
        trickle.join().unwrap();
    }
}
