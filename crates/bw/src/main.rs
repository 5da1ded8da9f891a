//! `rdma-heap bw`: proves that data moves by RDMA, intact, and measures how fast.
//!
//! A socket carries the handshake and says what comes next. The client starts every transfer; the
//! server only offers memory, and checks what arrives in it.
//!
//! Each module uses only those before it: `error`, `message`, `channel`, `protocol`, `counters`, `pattern`,
//! `partition`, `link`, `socket`, `method`, `report`, `server`, `client`, `fuzz`.

mod channel;
mod client;
mod counters;
mod error;
#[cfg(test)]
mod fuzz;
mod link;
mod message;
mod method;
mod partition;
mod pattern;
mod protocol;
mod report;
mod server;
mod socket;

use std::process::ExitCode;

use clap::Parser;
use rdma_heap::RdmaHeap;
use rdma_heap_cli::bw::Options;

use error::Result;
use link::Port;

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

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
    let open = || Port::open(options);
    if options.internal_far_end {
        let channel = socket::inherited(options)?;
        channel.run_or_abort(|channel| server::serve(&open()?, channel))?;
        return Ok(());
    }
    // Before anyone is kept waiting.
    let port = open()?;
    if let Some(address) = &options.listen {
        let served =
            socket::accept(address, options)?.run_or_abort(|channel| server::serve(&port, channel))?;
        served.print(options.json);
        return Ok(());
    }
    let (channel, _far_end) = match &options.connect {
        Some(address) => (socket::connect(address, options)?, None),
        None => socket::start_far_end(&port, options).map(|(channel, child)| (channel, Some(child)))?,
    };
    channel.run_or_abort(|channel| client::measure(&port, channel, options))
}
