//! Serves the heap's statistics to Prometheus, labelled by arena and device.
//!
//!     cargo run --example prometheus [ADDRESS:PORT]
//!     curl http://127.0.0.1:9464/metrics
//!
//! It listens on loopback unless it is given another address. With no NIC it has no device to report.

use std::error::Error;
use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rdma_heap::{Arena, RdmaHeap, Stats, Usage, Verbs};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:9464".into());
    let listener =
        TcpListener::bind(&address).map_err(|error| format!("cannot listen on {address}: {error}"))?;

    // Something to report on.
    let _nic =
        Verbs::open_best().and_then(rdma_heap::attach).inspect_err(|why| eprintln!("no device: {why}"));
    let send = Arena::builder().name("send").limit(16 << 20).build()?;
    let receive = Arena::builder().name("receive").build()?;
    let _buffers = (send.alloc(1 << 20)?, receive.alloc(64 << 10)?);

    println!("http://{}/metrics", listener.local_addr()?);
    for scraper in listener.incoming() {
        if let Err(error) = scraper.and_then(|scraper| answer(&scraper)) {
            eprintln!("a scrape failed: {error}");
        }
    }
    Ok(())
}

fn answer(mut scraper: &TcpStream) -> io::Result<()> {
    scraper.set_read_timeout(Some(Duration::from_secs(5)))?;
    scraper.set_write_timeout(Some(Duration::from_secs(5)))?;
    let lines = BufReader::new(scraper.take(8 << 10)).lines();
    let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let (status, body) = match head.collect::<io::Result<Vec<_>>>()?.first() {
        // `stats` would be cheaper, but this also asks the kernel how much is on huge pages.
        Some(request) if request.starts_with("GET /metrics ") => {
            ("200 OK", metrics(&rdma_heap::measure_stats()))
        }
        _ => ("404 Not Found", "Try /metrics\n".into()),
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    write!(
        scraper,
        "HTTP/1.0 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn metrics(stats: &Stats) -> String {
    let mut page = Page(String::new());
    let heap = [(String::new(), stats)];
    page.usage("in_use", "Bytes in live blocks and buffers", &heap, |heap| Some(heap.in_use));
    page.usage("committed", "Bytes that are mapped", &heap, |heap| Some(heap.committed));
    page.usage("huge", "Bytes on huge pages", &heap, |heap| heap.huge);
    page.family("limit_bytes", "The heap's limit", &heap, |heap| heap.limit);

    let arenas = labelled("arena", &stats.arenas, |arena| &arena.name);
    page.usage("arena_in_use", "Bytes in live buffers", &arenas, |arena| Some(arena.in_use));
    page.usage("arena_held", "Bytes taken from the heap", &arenas, |arena| Some(arena.held));
    page.family("arena_limit_bytes", "The arena's limit", &arenas, |arena| arena.limit);
    page.family("arena_refusals_total", "Allocations refused", &arenas, |arena| Some(arena.refusals));

    let devices = labelled("device", &stats.devices, |device| &device.name);
    page.usage("device_registered", "Bytes registered", &devices, |device| Some(device.registered));
    page.family("device_registrations", "Live registrations", &devices, |device| Some(device.registrations));
    page.family("device_registrations_made_total", "Registrations made", &devices, |it| {
        Some(it.registrations_made)
    });
    page.0
}

/// Names need not be unique but series must, so a repeated name gets a second label.
fn labelled<'a, T>(label: &str, items: &'a [T], name: fn(&T) -> &String) -> Vec<(String, &'a T)> {
    let labels = |(index, item)| {
        let escaped = name(item).replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        match items.iter().take(index).filter(|earlier| name(earlier) == name(item)).count() {
            0 => (format!("{{{label}=\"{escaped}\"}}"), item),
            repeat => (format!("{{{label}=\"{escaped}\",repeat=\"{repeat}\"}}"), item),
        }
    };
    items.iter().enumerate().map(labels).collect()
}

/// Prometheus's text format.
struct Page(String);

impl Page {
    fn usage<T>(&mut self, name: &str, help: &str, series: &[(String, &T)], usage: fn(&T) -> Option<Usage>) {
        self.family(&format!("{name}_bytes"), help, series, |item| Some(usage(item)?.current));
        let help = format!("{help}, at the peak");
        self.family(&format!("{name}_peak_bytes"), &help, series, |item| Some(usage(item)?.peak));
    }

    fn family<T, V>(
        &mut self,
        name: &str,
        help: &str,
        series: &[(String, &T)],
        value: impl Fn(&T) -> Option<V>,
    ) where
        V: std::fmt::Display,
    {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP rdma_heap_{name} {help}.\n# TYPE rdma_heap_{name} {kind}");
        for (labels, item) in series {
            value(item).inspect(|value| _ = writeln!(self.0, "rdma_heap_{name}{labels} {value}"));
        }
    }
}
