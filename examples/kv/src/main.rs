//! A key-value server and client on tokio and `sideway`. `docs/kv-example.md` walks through it.
//!
//! ```sh
//! kv-example                      # the server, and a second process as its client
//! kv-example --server ADDRESS     # such as 192.0.2.1:7000. It trusts whoever can connect.
//! kv-example --client ADDRESS
//! ```

mod channel;
mod client;
mod link;
mod server;
mod store;
mod tour;

use std::net::{SocketAddr, TcpListener};
use std::process::{Command, ExitCode};
use std::{env, thread};

use link::Device;
use rdma_heap::{RdmaHeap, Settings};
use store::Store;
use tokio::runtime::{Builder, Runtime};

/// The first region is never given back, so it is kept small.
#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::with(Settings::new().initial(4 << 20));

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LARGEST_VALUE: u64 = 16 << 20;

fn ensure(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}

fn run() -> Result {
    let arguments: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let parse =
        |text: &str| text.parse::<SocketAddr>().map_err(|_| format!("{text:?} is not an ADDRESS:PORT"));
    match &arguments[..] {
        [] => both(),
        [flag, address] if flag == "--server" => {
            serve(TcpListener::bind(parse(address)?)?, open_for_grants()?)
        }
        [flag, address] if flag == "--client" => runtime()?.block_on(tour::run(parse(address)?)),
        _ => Err("usage: kv-example [--server ADDRESS:PORT | --client ADDRESS:PORT]".into()),
    }
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn both() -> Result {
    let (listener, device) = (TcpListener::bind("127.0.0.1:0")?, open_for_grants()?);
    let mut client = Command::new(env::current_exe()?);
    client.args(["--client", &listener.local_addr()?.to_string()]);
    let server = thread::spawn(|| serve(listener, device));
    let is_success = client.status()?.success();
    // A client that fails does not stop the server, but a server that fails has the better explanation.
    if is_success || server.is_finished() {
        server.join().map_err(|_| "the server panicked")??;
    }
    ensure(is_success, "the client failed")
}

fn open_for_grants() -> Result<Device> {
    Device::open(|verbs| {
        verbs.clone().with_memory_windows().unwrap_or_else(|error| {
            println!("server: no windows: {error}");
            verbs
        })
    })
}

fn serve(listener: TcpListener, device: Device) -> Result {
    let mut store = Store::default();
    (0..tour::VALUES).for_each(|key| store.put(key, tour::value_of(key)));
    let runtime = runtime()?;
    runtime.block_on(server::serve(listener, &device, store))?;
    // This waits for any grant that a blocking thread was still making, and drops it.
    drop(runtime);

    // This would fail if any lease had outlived its connection.
    device.nic.detach()?;
    println!("server: stopped, with {} bytes registered", rdma_heap::stats().registered.current);
    Ok(())
}
