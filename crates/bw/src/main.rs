//! `rdma-heap bw`: proves that data moves by RDMA, intact, and measures how fast.
//!
//! A socket carries the handshake and says what comes next. The client starts every transfer; the
//! server only offers memory, and checks what arrives in it.

mod channel;
mod client;
mod counters;
#[cfg(test)]
mod fuzz;
mod link;
mod meeting;
mod method;
mod pattern;
mod protocol;
mod report;
mod server;

use std::process::ExitCode;

use clap::Parser;
use rdma_heap::RdmaHeap;
use rdma_heap_cli::bw::Options;

use link::Port;

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let options = Options::parse();
    match run(&options) {
        Ok(()) => ExitCode::SUCCESS,
        // The near end has been told, and shares our terminal.
        Err(_) if options.internal_far_end => ExitCode::FAILURE,
        Err(error) => options.fail(error, 1),
    }
}

fn run(options: &Options) -> Result {
    let open = || Port::open(options.device.as_deref(), options.gid_index);
    if options.internal_far_end {
        return meeting::inherited(options)?.converse(|channel| server::serve(&open()?, channel).map(drop));
    }
    // Before anyone is kept waiting.
    let port = open()?;
    if let Some(address) = &options.listen {
        let served = meeting::accept(address, options)?.converse(|channel| server::serve(&port, channel))?;
        served.print(options.json);
        return Ok(());
    }
    let (channel, _far_end) = match &options.connect {
        Some(address) => (meeting::connect(address, options)?, None),
        None => meeting::start_far_end(&port, options).map(|(channel, child)| (channel, Some(child)))?,
    };
    channel.converse(|channel| client::measure(&port, channel, options))
}
