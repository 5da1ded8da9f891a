//! The end that offers memory. Its client can reach one buffer of an arena made for it, and nothing else.

use std::time::Instant;

use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::{Access, Arena, ExposedBuffer};
use rdma_heap_cli::bw::Operation;

use crate::channel::{Channel, wait_for};
use crate::counters::Counters;
use crate::error::Result;
use crate::link::{Link, Port, RECEIVES};
use crate::message::{Message, Round, Totals};
use crate::pattern;
use crate::protocol;
use crate::report::Served;

/// The server's whole part: the handshake, and then each round that the client asks for.
pub(crate) fn serve(port: &Port, channel: &mut Channel) -> Result<Served> {
    let client = protocol::greet(channel, &port.end)?;
    let bytes = protocol::reservation(channel)?;
    let arena =
        Arena::builder().name("bw").expose(&port.nic, Access::REMOTE_READ | Access::REMOTE_WRITE).build()?;
    let buffer = arena.alloc(bytes)?;
    // The client may write the buffer at any time, so data is made and checked in a copy.
    let mut copy = memmap2::MmapMut::map_anon(bytes)?;
    channel.send(&Message::Reserved(buffer.descriptor(&port.nic)?))?;
    let completions = port.completion_queue()?;
    let mut server = Server { link: port.connect(&completions, channel, &client)?, buffer, port, channel };
    let counters = Counters::read(&port.route);

    let mut rounds = 0;
    while let Some(round) = protocol::next_round(server.channel, bytes)? {
        server.run(&round, &mut copy[..round.span()])?;
        rounds += 1;
    }
    let totals = Totals {
        registrations: rdma_heap::stats().registrations_made,
        counters: counters.changes(&port.route),
    };
    server.channel.send(&Message::Totals(totals.clone()))?;
    Ok(Served { client, server: port.end.clone(), rounds, totals })
}

struct Server<'a> {
    /// First, so that it is dropped before the buffer.
    link: Link<'a>,
    buffer: ExposedBuffer,
    port: &'a Port,
    channel: &'a mut Channel,
}

impl Server<'_> {
    fn run(&mut self, round: &Round, copy: &mut [u8]) -> Result {
        let is_source = round.operation == Operation::Read;
        pattern::fill(round, copy, is_source);
        self.buffer.copy_in(0, copy)?;
        if round.operation == Operation::Send {
            self.receive(round)?;
        } else {
            self.channel.send(&Message::Ready)?;
        }
        self.channel.wait_while_busy()?;
        wait_for!(self.channel, Message::Sent => ());
        if !is_source {
            self.buffer.copy_out(0, copy)?;
            pattern::check(round, copy)?;
        }
        self.channel.send(&Message::Intact)
    }

    /// Keeps receives posted until every send of the round has arrived.
    fn receive(&mut self, round: &Round) -> Result {
        let mut posted = round.messages.min(RECEIVES.into());
        (0..posted).try_for_each(|message| self.post(round, message))?;
        self.channel.send(&Message::Ready)?;
        let mut done = 0;
        while done < round.messages {
            let arrived = self.link.wait(self.channel)?;
            if let Some(short) = arrived.iter().find(|completion| completion.len() != round.size) {
                return Err(
                    format!("wrong data arrived: {} bytes of a send of {}", short.len(), round.size).into()
                );
            }
            done += arrived.len() as u64;
            while posted < round.messages.min(done + u64::from(RECEIVES)) {
                self.post(round, posted)?;
                posted += 1;
            }
            if self.channel.send_heartbeat_if_due(Instant::now())? {
                self.channel.check()?;
            }
        }
        Ok(())
    }

    fn post(&mut self, round: &Round, message: u64) -> Result {
        let sink = self.buffer.sink(&self.port.nic, round.slot(message))?;
        // SAFETY: the buffer outlives the link. Receives share slots, which does no harm to memory
        // that the peer may write at any time anyway.
        Ok(unsafe { self.link.pair.receive(sink, message) }?)
    }
}
