//! Two processes send each other ordinary `Vec`s over RDMA, and check every byte.
//!
//! `scripts/demo` runs this, in a guest with a software device if the machine has no NIC.

use std::process::ExitCode;

use rdma_heap::Size;
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::{Attachment, RdmaHeap};
use verbs_examples::{Link, Peer, Port, Result, is_pattern, pattern};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const USAGE: &str = "usage: demo [--device NAME] [--gid-index N] [--messages N]";

/// The messages that are in flight at once, each way.
const WINDOW: u64 = 16;

fn main() -> ExitCode {
    verbs_examples::run(|| {
        let options = Options::parse()?;
        let port = Port::open(options.device.as_deref(), options.gid_index)?;
        let nic = rdma_heap::attach(port.verbs()?)?;
        let mut peer = Peer::start()?;
        let link = port.connect(&mut peer)?;

        let (rank, messages) = (peer.rank(), u64::from(options.messages));
        let mut received = 0;
        for first in (0..messages).step_by(WINDOW as usize) {
            received += swap(&nic, &link, rank, first..messages.min(first + WINDOW))?;
        }

        let stats = rdma_heap::measure_stats();
        let [sent, their_registrations] = peer.exchange([received as u64, stats.registrations_made])?;
        peer.finish()?;
        if rank == 0 {
            println!("device         {}", port.route);
            let (pages, huge) = (stats.pages.unwrap_or_default(), stats.huge.map_or(0, |huge| huge.current));
            println!("pages          {pages}: {} of {} are huge", Size(huge), Size(stats.committed.current));
            println!(
                "messages       {messages} each way, each in a new Vec, from 1 byte to {}",
                Size(LARGEST)
            );
            println!(
                "registrations  {} in this process, {their_registrations} in the other",
                stats.registrations_made
            );
            println!(
                "verified every byte of {} messages, {} in all",
                2 * messages,
                Size(received + sent as usize)
            );
        }
        Ok(())
    })
}

/// Sends these messages and receives the peer's. Gives the bytes received.
fn swap(nic: &Attachment, link: &Link, rank: u64, numbers: std::ops::Range<u64>) -> Result<usize> {
    let (ours, theirs) = (|number| 2 * number + rank, |number| 2 * number + 1 - rank);
    let outgoing: Vec<Vec<u8>> = numbers.clone().map(|n| pattern(ours(n), length(ours(n)))).collect();
    let mut incoming: Vec<Vec<u8>> = numbers.clone().map(|n| Vec::with_capacity(length(theirs(n)))).collect();

    // This is all that the heap asks of a program: look the memory up. Nothing is copied or registered.
    let sinks = incoming.iter_mut().map(|vec| nic.locate_mut(vec.spare_capacity_mut()));
    let sinks = sinks.collect::<std::result::Result<Vec<_>, _>>()?;
    let sources = outgoing.iter().map(|vec| nic.locate(vec)).collect::<std::result::Result<Vec<_>, _>>()?;

    const SEND: u64 = u64::MAX;
    // SAFETY: the vectors are left alone until every completion is in, or else the process ends here.
    let lengths = verbs_examples::or_exit(|| unsafe {
        sinks.into_iter().zip(0..).try_for_each(|(sink, index)| link.receive(sink, index))?;
        sources.into_iter().try_for_each(|source| link.send(source, SEND))?;
        let mut lengths = vec![0; outgoing.len()];
        for _ in 0..2 * outgoing.len() {
            let completion = link.wait()?;
            if completion.wr_id() != SEND {
                lengths[completion.wr_id() as usize] = completion.len();
            }
        }
        Ok(lengths)
    });

    for ((vec, &len), number) in incoming.iter_mut().zip(&lengths).zip(numbers) {
        // SAFETY: the NIC has written this many bytes.
        unsafe { vec.set_len(len) };
        if len != length(theirs(number)) || !is_pattern(theirs(number), vec) {
            return Err(format!("message {number} arrived damaged").into());
        }
    }
    Ok(lengths.iter().sum())
}

const LARGEST: usize = 1 << 20;

/// Mostly small sizes of every magnitude, and now and then the largest.
fn length(message: u64) -> usize {
    let scattered = (message.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize;
    if message % 256 == 1 { LARGEST } else { 1 + scattered % (1 << (message % 17)) }
}

struct Options {
    device: Option<String>,
    gid_index: Option<u32>,
    messages: u32,
}

impl Options {
    fn parse() -> Result<Self> {
        let mut options = Self { device: None, gid_index: None, messages: 1000 };
        let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        while let Some(flag) = words.next() {
            let number =
                |value: String| value.parse().map_err(|_| format!("{flag} takes a number, not {value:?}"));
            match (flag.as_str(), words.next()) {
                ("--device", Some(name)) => options.device = Some(name),
                ("--gid-index", Some(index)) => options.gid_index = Some(number(index)?),
                ("--messages", Some(count)) => options.messages = number(count)?,
                _ => return Err(USAGE.into()),
            }
        }
        if options.messages == 0 { Err("--messages must be at least 1".into()) } else { Ok(options) }
    }
}
