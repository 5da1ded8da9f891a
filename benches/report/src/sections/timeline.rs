//! Pinned against live bytes over time: a table, and a chart with a panel for each workload.

use super::{Outcome, Output};
use crate::run::{Runner, cores, in_parallel};
use crate::table::{MIB, table};

const WORKLOADS: [(&str, &str); 3] = [
    ("burst", "A burst under traffic"),
    ("drift", "A drifting mix of sizes"),
    ("cache", "A cache shrinks, then compacts"),
];

const WIDTH: f64 = 230.0;
const HEIGHT: f64 = 180.0;
const MARGIN: f64 = 44.0;
const TOP: f64 = 56.0;

/// Seconds, and MiB.
#[derive(Clone, Copy)]
struct Point {
    time: f64,
    live: f64,
    pinned: f64,
}

/// A name, the attributes of its stroke, and what it shows.
type Line = (&'static str, &'static str, fn(&Point) -> f64);

const LINES: [Line; 2] = [
    ("live", r##"stroke="#2b7bba" stroke-width="2""##, |point| point.live),
    ("pinned", r##"stroke="#d9730d" stroke-width="2""##, |point| point.pinned),
];

fn run(runner: &Runner, workload: &str) -> Result<Vec<Point>, String> {
    let output = runner.output_within(60, &format!("rust/timeline {workload}"))?;
    let point = |line: &str| match Vec::from_iter(line.split(' ').map(|it| it.parse::<f64>().unwrap()))[..] {
        [time, live, pinned] => Point { time, live: live / MIB, pinned: pinned / MIB },
        _ => panic!("not a point: {line:?}"),
    };
    Ok(output.stdout.lines().map(point).collect())
}

fn most(points: &[Point], of: fn(&Point) -> f64) -> f64 {
    points.iter().map(of).fold(0.0, f64::max)
}

pub fn section(runner: &Runner) -> Outcome {
    // Each server keeps a core busy. Its upkeep thread needs little.
    let runs = in_parallel(&WORKLOADS, cores(), |&(workload, title)| {
        run(runner, workload).map(|points| (title, points))
    });
    let runs = runs.into_iter().collect::<Result<Vec<_>, _>>()?;
    let row = |(title, points): &(&str, Vec<Point>)| {
        let last = points[points.len() - 1];
        vec![
            title.to_string(),
            format!("{:.0} / {:.0}", most(points, |it| it.pinned), most(points, |it| it.live)),
            format!("{:.0} / {:.0}", last.pinned, last.live),
        ]
    };
    let text = table(&["", "at their peaks", "at the end"], runs.iter().map(row));
    Ok(Output { text, chart: Some(draw(&runs)) })
}

fn panel(left: f64, title: &str, points: &[Point], tallest: f64) -> String {
    let (seconds, bottom) = (most(points, |it| it.time), TOP + HEIGHT);
    let line = |(_, stroke, of): Line| {
        let place = |point: &Point| {
            format!(
                "{:.1},{:.1} ",
                left + point.time / seconds * WIDTH,
                bottom - of(point) / tallest * HEIGHT
            )
        };
        format!(
            "<polyline fill=\"none\" {stroke} points=\"{}\"/>\n",
            String::from_iter(points.iter().map(place))
        )
    };
    let (right, above, below, axis) = (left + WIDTH, TOP - 8.0, bottom + 16.0, left - 4.0);
    format!(
        r##"<text x="{left}" y="{above}" font-weight="bold">{title}</text>
<path d="M{left} {TOP}V{bottom}H{right}" fill="none" stroke="#555"/>
<text x="{axis}" y="{}" text-anchor="end">{tallest:.0}</text><text x="{axis}" y="{below}" text-anchor="end">0</text>
<text x="{right}" y="{below}" text-anchor="end">{seconds:.0} s</text>
{}"##,
        TOP + 10.0,
        LINES.map(line).concat()
    )
}

fn draw(runs: &[(&str, Vec<Point>)]) -> String {
    let highest = |(_, points): &(_, Vec<Point>)| most(points, |it| it.pinned);
    let tallest = (runs.iter().map(highest).fold(0.0, f64::max) / 100.0).ceil() * 100.0;
    let mut body = String::new();
    for (number, (title, points)) in runs.iter().enumerate() {
        body += &panel(MARGIN + number as f64 * (WIDTH + MARGIN), title, points, tallest);
    }
    for (number, (name, stroke, _)) in LINES.iter().enumerate() {
        let left = 100 + 110 * number;
        body += &format!(
            "<path d=\"M{left} 18h24\" {stroke}/><text x=\"{}\" y=\"22\">{name}</text>\n",
            left + 30
        );
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22">MiB</text>
{body}</svg>
"#,
        runs.len() as f64 * (WIDTH + MARGIN) + 12.0,
        TOP + HEIGHT + 28.0
    )
}
