//! An echo server on librdmacm, and a second process that opens many connections to it.
//!
//! All connections share one receive queue of arena buffers, so the server's memory does not grow with
//! their number, and a new connection registers nothing. librdmacm chooses the device, so the heap is
//! attached through the raw protection domain. The program keeps the system allocator: arenas work without
//! `RdmaHeap`.
//!
//! ```sh
//! rdmacm-example [ADDRESS]    # an IPv4 address of this machine's NIC; by default, that of its best GID
//! ```

mod cm;
mod queues;

use std::collections::HashMap;
use std::env;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::{Command, ExitCode};

use cm::{Channel, Event, Id};
use queues::{DEPTH, Done, Queues};
use rdma_heap::Arena;
use rdma_heap::{Size, survey};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const CONNECTIONS: usize = 32;
const ROUNDS: usize = 10;
const LONGEST: usize = 8192;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let run = || match &arguments[..] {
        [] => serve(default_address()?),
        [address] => serve(address.parse().map_err(|_| format!("{address:?} is not an IPv4 address"))?),
        [flag, server] if flag == "--clients" => clients(server.parse()?),
        _ => Err("usage: rdmacm-example [ADDRESS]".into()),
    };
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}

fn default_address() -> Result<Ipv4Addr> {
    let route = survey::route(Some(&survey::best()?.name), None)?;
    Ok(route.gid.address.to_ipv4_mapped().ok_or(format!("{route} is not IPv4; give the NIC's address"))?)
}

fn serve(address: Ipv4Addr) -> Result {
    let channel = Channel::new()?;
    let (listener, port) = channel.listen(SocketAddrV4::new(address, 0))?;
    let queues = Queues::new(&listener, CONNECTIONS)?;
    let arena = Arena::builder().name("receive").reserve(2 << 20).limit(2 << 20).build()?;
    (0..DEPTH).try_for_each(|_| queues.receive(arena.alloc(LONGEST)?))?;
    let registrations = rdma_heap::stats().registrations_made;

    let mut clients =
        Command::new(env::current_exe()?).args(["--clients", &format!("{address}:{port}")]).spawn()?;
    // By the number of the queue pair, which is what a completion gives.
    let mut connections = HashMap::<u32, Id<'_>>::new();
    let (mut most, mut echoed) = (0, 0);
    let status = loop {
        while let Some(done) = queues.poll()? {
            match done {
                // The request's own buffer goes back as the reply: no copy.
                Done::Received { buffer, connection }
                    if !buffer.is_empty() && connections.contains_key(&connection) =>
                {
                    queues.send(&connections[&connection], buffer)?;
                    echoed += 1;
                }
                Done::Received { buffer, .. } | Done::Sent(buffer) => queues.receive(buffer)?,
            }
        }
        match channel.next(1)? {
            Some(Event::Request(id)) => {
                // SAFETY: `connections` is declared after `queues`, and so is dropped first.
                let number = unsafe { queues.join(&id) }?;
                id.accept()?;
                connections.insert(number, id);
                most = most.max(connections.len());
            }
            Some(Event::Other { kind: cm::ESTABLISHED, .. }) => {}
            // Any other event is the end of its connection. A server that runs for long would first wait
            // for that connection's sends to be flushed, so as to get their buffers back.
            Some(Event::Other { id, .. }) => connections.retain(|_, connection| connection.raw != id),
            None => match clients.try_wait()? {
                Some(status) => break status,
                None => continue,
            },
        }
    };

    let later = rdma_heap::stats().registrations_made - registrations;
    if !status.success() || (most, echoed, later) != (CONNECTIONS, CONNECTIONS * ROUNDS, 0) {
        return Err(format!(
            "{most} connections, {echoed} echoes, {later} late registrations; clients: {status}"
        )
        .into());
    }
    println!("{most} connections at once shared {DEPTH} receive buffers of {}", Size(LONGEST));
    println!("registrations: {registrations} before the first connection, {later} after");
    println!("verified {echoed} echoes");
    Ok(())
}

fn clients(server: SocketAddrV4) -> Result {
    let channel = Channel::new()?;
    let queues = Queues::new(&channel.resolve(server)?, CONNECTIONS)?;
    let arena = Arena::builder().name("client").build()?;
    let connect = |_| -> Result<Id<'_>> {
        let id = channel.resolve(server)?;
        // SAFETY: `connections` is declared after `queues`, and so is dropped first.
        unsafe { queues.join(&id) }?;
        Ok(id.connect().map(|()| id)?)
    };
    let connections = (0..CONNECTIONS).map(connect).collect::<Result<Vec<_>>>()?;

    for round in 0..ROUNDS {
        // Each message starts with the number of its connection.
        let message = |number: usize| -> Vec<u8> {
            (0..1 + (number * 997 + round * 4099) % LONGEST)
                .map(|at| (number + at * (round + 1)) as u8)
                .collect()
        };
        for (number, id) in connections.iter().enumerate() {
            queues.receive(arena.alloc(LONGEST)?)?;
            queues.send(id, arena.alloc_copy(&message(number))?)?;
        }
        let mut replies = (0..CONNECTIONS).map(|_| queues.next_message()).collect::<Result<Vec<_>>>()?;
        replies.sort_by_key(|reply| reply.first().copied());
        if !replies.iter().enumerate().all(|(number, reply)| reply[..] == message(number)) {
            return Err(format!("an echo of round {round} was damaged").into());
        }
    }
    Ok(())
}
