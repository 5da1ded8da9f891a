//! The end that starts each transfer, and times it.
//!
//! Making and checking the data are outside the timings. All that a method costs is inside them.

use std::ops::Range;
use std::time::{Duration, Instant};

use rdma_heap::Descriptor;
use rdma_heap::Size;
use rdma_heap::internal::system;
use rdma_heap_cli::bw::{Operation, Options, Plan};

use crate::channel::{Channel, wait_for};
use crate::counters::Counters;
use crate::error::Result;
use crate::link::{Link, Port};
use crate::message::{Message, Round, Totals};
use crate::method::{Buffers, Method};
use crate::pattern;
use crate::protocol;
use crate::report::{Report, Row};

/// The most bytes in flight, unless one message is larger. Far more than any link holds.
const IN_FLIGHT: usize = 16 << 20;

/// One row of the results: `alone` messages one at a time, and then the rest of its round in a stream.
struct Measurement {
    method: Method,
    round: Round,
    alone: u64,
}

fn measurements(plan: &Plan) -> Vec<Measurement> {
    // An eighth leaves room under a low limit for the heap's first region, and for a second copy.
    let in_flight = system::memlock().map_or(IN_FLIGHT, |(soft, _)| IN_FLIGHT.min(soft / 8));
    let methods = &[Method::Heap, Method::Register, Method::Bounce][..if plan.compare { 3 } else { 1 }];
    let mut measurements = Vec::new();
    for &operation in &plan.operation {
        for &size in plan.size.iter().flat_map(|sizes| &sizes.0) {
            let streamed = plan.messages.map_or(((256 << 20) / size).clamp(16, 5000), |count| count as usize);
            let slots = (in_flight / size).clamp(1, streamed.min(plan.depth as usize));
            let alone = streamed.div_ceil(4).min(1000) as u64;
            for &method in methods {
                let (messages, seed) = (alone + streamed as u64, measurements.len() as u64);
                measurements.push(Measurement {
                    method,
                    round: Round { operation, size, slots, messages, seed },
                    alone,
                });
            }
        }
    }
    measurements
}

/// The client's whole part: the handshake, every measurement, and the report.
pub(crate) fn measure(port: &Port, channel: &mut Channel, options: &Options) -> Result {
    let measurements = measurements(&options.plan);
    let most = port.route.port.max_message;
    if let Some(Measurement { round, .. }) =
        measurements.iter().find(|measurement| measurement.round.size > most)
    {
        return Err(format!(
            "{} takes messages of up to {}, not {}",
            port.end.device,
            Size(most),
            Size(round.size)
        )
        .into());
    }
    let bytes = measurements.iter().map(|measurement| measurement.round.span()).max().unwrap_or(1);

    let server = protocol::greet(channel, &port.end)?;
    let remote = protocol::reserve(channel, bytes)?;
    // Before the link, so that they are dropped after it.
    let buffers = Buffers::new(&port.nic, bytes)?;
    let completions = port.completion_queue()?;
    let link = port.connect(&completions, channel, &server)?;
    let counters = Counters::read(&port.route);
    let report =
        Report::start(&port.end, &server, measurements.iter().map(|it| it.round.messages).sum(), options);

    let mut client = Client { link, buffers, remote, channel, report };
    for measurement in &measurements {
        let row = client.run(measurement)?;
        client.report.add(row);
    }
    client.channel.send(&Message::Bye)?;
    let theirs = wait_for!(client.channel, Message::Totals(totals) => totals);
    let ours =
        Totals { registrations: client.buffers.registrations(), counters: counters.changes(&port.route) };
    client.report.finish(ours, theirs);
    Ok(())
}

struct Client<'a> {
    /// First, so that it is dropped before the buffers.
    link: Link<'a>,
    buffers: Buffers<'a>,
    remote: Descriptor,
    channel: &'a mut Channel,
    report: Report,
}

impl Client<'_> {
    fn run(&mut self, measurement: &Measurement) -> Result<Row> {
        let &Measurement { method, round, alone } = measurement;
        self.report.begin(method, &round);
        self.channel.send(&Message::Round(round))?;
        self.buffers.prepare(method, &round);
        wait_for!(self.channel, Message::Ready => ());

        let before = self.buffers.registrations();
        let mut latencies =
            (0..alone).map(|one| self.transfer(measurement, one..one + 1)).collect::<Result<Vec<_>>>()?;
        let streamed = round.messages - alone;
        let rate = streamed as f64 / self.transfer(measurement, alone..round.messages)?.as_secs_f64();
        let registrations = self.buffers.registrations() - before;

        self.channel.send(&Message::Sent)?;
        wait_for!(self.channel, Message::Intact => ());
        if round.operation == Operation::Read {
            pattern::check(&round, self.buffers.own(method))?;
        }
        latencies.sort_unstable();
        let percentile = |rank: usize| latencies[latencies.len() * rank / 100].as_secs_f64();
        Ok(Row {
            operation: round.operation,
            size: round.size,
            method,
            messages: round.messages,
            depth: round.slots,
            bytes_per_second: rate * round.size as f64,
            messages_per_second: rate,
            median_latency_seconds: percentile(50),
            p99_latency_seconds: percentile(99),
            registrations,
        })
    }

    /// Moves these messages with as many in flight as there are slots.
    fn transfer(&mut self, measurement: &Measurement, messages: Range<u64>) -> Result<Duration> {
        let (method, round) = (measurement.method, &measurement.round);
        let slots = round.slots as u64;
        let (start, mut posted, mut done) = (Instant::now(), messages.start, messages.start);
        loop {
            while posted < messages.end.min(done + slots) {
                // SAFETY: completions come in order, so the slot's last message has finished. An error
                // ends the run, and the link is dropped before the buffers.
                unsafe { self.buffers.post(&self.link.pair, self.remote, method, round, posted) }?;
                posted += 1;
            }
            for _ in self.link.wait(self.channel)? {
                self.buffers.finish(method, round, done)?;
                done += 1;
            }
            let now = Instant::now();
            if self.channel.send_heartbeat_if_due(now)? {
                self.channel.check()?;
            }
            self.report.advance(done, now);
            if done == messages.end {
                return Ok(now - start);
            }
        }
    }
}
