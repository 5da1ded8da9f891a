//! The results: a table whose rows appear as they are measured, or one JSON object at the end.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rdma_heap::Size;
use rdma_heap_cli::bw::{Operation, Options};
use rdma_heap_cli::{BOLD, GOOD, print};
use serde::Serialize;
use serde_json::{Value, json};

use crate::message::{End, Round, Totals};
use crate::method::Method;

const REDRAW: Duration = Duration::from_millis(200);

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) operation: Operation,
    pub(crate) size: usize,
    pub(crate) method: Method,
    pub(crate) messages: u64,
    pub(crate) depth: usize,
    pub(crate) bytes_per_second: f64,
    pub(crate) messages_per_second: f64,
    pub(crate) median_latency_seconds: f64,
    pub(crate) p99_latency_seconds: f64,
    pub(crate) registrations: u64,
}

/// The client's results, as they come.
pub(crate) struct Report {
    json: bool,
    compare: bool,
    ends: [End; 2],
    rows: Vec<Row>,
    /// Drawn only if standard error is a terminal.
    progress: ProgressBar,
    drawn: Instant,
}

impl Report {
    pub(crate) fn start(client: &End, server: &End, messages: u64, options: &Options) -> Self {
        let (json, compare) = (options.json, options.plan.compare);
        if !json {
            print_ends(client, server);
            let (method, gain) = if compare { ("method", "  vs heap") } else { ("", "") };
            let columns =
                columns(["", "size", method, "MB/s", "median µs", "p99 µs", "registrations"], compare);
            print(format_args!("\n{BOLD}{columns}{gain}{BOLD:#}"));
        }
        let style = ProgressStyle::with_template("{msg:24} [{bar:30}] {percent}%").expect("a valid template");
        let progress = ProgressBar::new(messages)
            .with_style(style.progress_chars("#."))
            .with_finish(ProgressFinish::AndClear);
        Self {
            json,
            compare,
            ends: [client.clone(), server.clone()],
            rows: Vec::new(),
            progress,
            drawn: Instant::now(),
        }
    }

    pub(crate) fn begin(&self, method: Method, round: &Round) {
        self.progress.set_message(format!("{} {} {method}", round.operation, Size(round.size)));
    }

    /// Moves the progress bar, if a redraw is due. `done` counts the messages of the present round.
    #[inline]
    pub(crate) fn advance(&mut self, done: u64, now: Instant) {
        if now.duration_since(self.drawn) >= REDRAW {
            self.drawn = now;
            self.progress.set_position(self.rows.iter().map(|row| row.messages).sum::<u64>() + done);
        }
    }

    pub(crate) fn add(&mut self, row: Row) {
        if !self.json {
            let cells = [
                row.operation.to_string(),
                Size(row.size).to_string(),
                row.method.to_string(),
                format!("{:.2}", row.bytes_per_second / 1e6),
                format!("{:.1}", row.median_latency_seconds * 1e6),
                format!("{:.1}", row.p99_latency_seconds * 1e6),
                row.registrations.to_string(),
            ];
            let heap =
                self.rows.iter().rfind(|heap| heap.method == Method::Heap && row.method != Method::Heap);
            let gain = heap.map_or(String::new(), |heap| {
                format!("{:8.2}x", row.bytes_per_second / heap.bytes_per_second)
            });
            self.progress
                .suspend(|| print(columns(cells.each_ref().map(String::as_str), self.compare) + &gain));
        }
        self.rows.push(row);
    }

    pub(crate) fn finish(&self, ours: Totals, theirs: Totals) {
        self.progress.finish_and_clear();
        let [client, server] = &self.ends;
        if self.json {
            let (client, server) = (with_totals(client, &ours), with_totals(server, &theirs));
            return print(json!({ "ok": true, "client": client, "server": server, "results": self.rows }));
        }
        print_counters("client", client, &ours);
        if server != client {
            print_counters("server", server, &theirs);
        }
        let messages: u64 = self.rows.iter().map(|row| row.messages).sum();
        let at_start = ours.registrations - self.rows.iter().map(|row| row.registrations).sum::<u64>();
        print(format_args!(
            "\nRegistrations at the start: {at_start} by the client, {} by the server.",
            theirs.registrations
        ));
        print(format_args!("{GOOD}{messages} messages went by RDMA, and the data was intact.{GOOD:#}"));
    }
}

fn columns(
    [operation, size, method, bandwidth, median, p99, registrations]: [&str; 7],
    compare: bool,
) -> String {
    let method = if compare { format!("  {method:8}") } else { String::new() };
    format!("{operation:5}{size:>11}{method}{bandwidth:>10}{median:>11}{p99:>10}{registrations:>15}")
}

/// What the server has to show at the end.
pub(crate) struct Served {
    pub(crate) client: End,
    pub(crate) server: End,
    pub(crate) rounds: usize,
    pub(crate) totals: Totals,
}

impl Served {
    pub(crate) fn print(&self, json: bool) {
        if json {
            return print(
                json!({ "ok": true, "client": self.client, "server": with_totals(&self.server, &self.totals) }),
            );
        }
        print_ends(&self.client, &self.server);
        print_counters("server", &self.server, &self.totals);
        print(format_args!(
            "\n{GOOD}Measurements served: {}. The client has the results.{GOOD:#}",
            self.rounds
        ));
    }
}

fn with_totals(end: &End, totals: &Totals) -> Value {
    let mut value = json!(end);
    (value["registrations"], value["counters"]) = (json!(totals.registrations), json!(totals.counters));
    value
}

fn print_ends(client: &End, server: &End) {
    print(format_args!("{BOLD}client{BOLD:#}  {client}\n{BOLD}server{BOLD:#}  {server}"));
    if client.software || server.software {
        print("A software device does its work on the CPU, so these speeds are not a NIC's.");
    }
}

fn print_counters(role: &str, end: &End, totals: &Totals) {
    if totals.counters.is_empty() {
        return print(format_args!("\nThe {role}'s {} has no counter in /sys that moved.", end.device));
    }
    let title = format!("counters of {} ({role})", end.device);
    print(format_args!("\n{BOLD}{title:32}{:>16}{:>16}{:>14}{BOLD:#}", "before", "after", "change"));
    for it in &totals.counters {
        let change = i128::from(it.after) - i128::from(it.before);
        print(format_args!("  {:29} {:>16} {:>15} {change:>+13}", it.name, it.before, it.after));
    }
}
