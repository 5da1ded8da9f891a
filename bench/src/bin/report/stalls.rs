//! The slowest single calls, during growth and draining.

use crate::measure::{PEERS, Runner, command};
use crate::sections::table;

pub fn section(runner: &mut Runner) -> String {
    let ours = [("rdma-heap", "rdma-heap"), ("rdma-heap, attached", "attached")];
    let contenders = Vec::from_iter(ours.into_iter().chain(PEERS.map(|(peer, _)| (peer, peer))));
    let outputs =
        runner.outputs(contenders.iter().map(|(_, it)| command("release", it, &["stalls"])).collect());
    let rows = contenders.iter().zip(outputs).map(|(&(name, program), rounds)| {
        let median = |column| {
            let figure = |round: &String| round.split(' ').nth(column).unwrap().parse::<u32>().unwrap();
            let mut figures = Vec::from_iter(rounds.iter().map(figure));
            figures.sort_unstable();
            f64::from(figures[figures.len() / 2]) / 1e3
        };
        let cell = |call: usize| format!("{:.1} / {:.0}", median(2 * call), median(2 * call + 1));
        vec![name.into(), cell(0), cell(1), if program == "attached" { cell(2) } else { String::new() }]
    });
    let title = "A million calls, during growth and draining: µs at the 99.99th percentile / at worst";
    table(title, &["", "`alloc`", "`dealloc`", "`try_locate`"], rows)
}
