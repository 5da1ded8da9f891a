//! The ranks' memory over time, as an SVG with a panel for each figure.
//!
//! The rank that stands out is red. A few others are a line each, and many are a band with their median.

use std::fs;
use std::path::Path;

use super::folder::{Member, Name};
use super::job::Job;
use super::names::printable;
use super::timeline::{Figure, State};
use super::words::{counted, cut_to, duration, size};

const WIDTH: f64 = 960.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = WIDTH - 30.0;
const PLOT_HEIGHT: f64 = 150.0;
/// With the heading above the plot and the times below.
const PANEL_HEIGHT: f64 = PLOT_HEIGHT + 66.0;
const MOST_LINES: usize = 32;
const BAND_COLUMNS: u32 = 280;

const MARKED: &str = "#c62828";
const OTHERS: &str = "#3b6ea5";
const QUIET: &str = "#5f6368";

pub(super) fn write(path: &Path, job: &Job, findings: &[String]) -> Result<(), String> {
    let failed =
        |why: &dyn std::fmt::Display| format!("cannot write the chart to {}: {why}", printable(path));
    if Name::of(path).is_some() || path.extension().is_some_and(|extension| extension == "heap") {
        return Err(failed(&"that is the name of a profile. Give --timeline a name such as time.svg"));
    }
    if job.members.iter().all(|member| member.timeline.points.is_empty()) {
        return Err(failed(&"no .timeline file with figures is beside these profiles"));
    }
    fs::write(path, draw(job, findings)).map_err(|error| failed(&error))
}

fn draw(job: &Job, findings: &[String]) -> String {
    let title = format!("{}: memory over {}", job.title(), duration(job.seconds()));
    let mut body = text(20.0, 30.0, r#"font-size="18" font-weight="bold""#, &cut_to(&title, 84));
    let mut top = 36.0;
    for line in findings.iter().flat_map(|finding| finding.lines()) {
        top += 19.0;
        body += &text(20.0, top, "", &cut_to(line, 130));
    }
    let marked =
        job.outlier.map(|outlier| outlier.index).or(job.casualty()).filter(|_| job.members.len() > 1);
    top += 28.0;
    body += &legend(job, marked, top);
    for figure in Figure::ALL {
        let most = job.members.iter().map(|member| member.timeline.most(figure)).max().unwrap_or(0);
        if most > 0 {
            body += &Panel::new(job, figure, most, top + 40.0).draw(marked);
            top += PANEL_HEIGHT;
        } else if figure == Figure::Pinned {
            top += 28.0;
            body += &text(LEFT, top, &format!(r#"fill="{QUIET}""#), "Nothing was pinned.");
        }
    }
    let height = top + 20.0;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" height=\"{height}\" \
         font-family=\"sans-serif\" font-size=\"13\" stroke-linejoin=\"round\">\n<title>{}</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n",
        escaped(&title)
    )
}

fn legend(job: &Job, marked: Option<usize>, y: f64) -> String {
    let others = job.members.len() - usize::from(marked.is_some());
    let count = counted(others, if marked.is_some() { "other rank" } else { "rank" });
    let rest = match &job.members[..] {
        [one] => one.label(),
        _ if others > MOST_LINES => format!("{count}: the median, in a band from least to most"),
        _ if marked.is_none() => format!("{count}, of which none stands out"),
        _ => count,
    };
    let (mut svg, mut x) = (String::new(), LEFT);
    for (colour, label) in
        marked.map(|index| (MARKED, job.members[index].label())).into_iter().chain([(OTHERS, rest)])
    {
        svg += &line(
            &[(x, y - 4.0), (x + 24.0, y - 4.0)],
            &format!(r#"stroke="{colour}" stroke-width="2.5""#),
            "",
        );
        svg += &text(x + 30.0, y, "", &label);
        x += 56.0 + 7.0 * label.len() as f64;
    }
    if job.count(State::Died) > 0 {
        svg += &(cross((x + 5.0, y - 4.0), QUIET) + &text(x + 16.0, y, "", "died"));
    }
    svg
}

struct Panel<'a> {
    job: &'a Job,
    figure: Figure,
    top: f64,
    started: f64,
    seconds: f64,
    /// The bytes between two lines of the grid, and at the top.
    step: u64,
    bytes: u64,
    /// The cgroups' limit, if it is the same for all and near enough to draw.
    limit: Option<u64>,
}

impl<'a> Panel<'a> {
    fn new(job: &'a Job, figure: Figure, most: u64, top: f64) -> Self {
        let is_shared = |limit: &u64| job.members.iter().all(|member| member.timeline.limit == Some(*limit));
        let limit = job.members[0].timeline.limit.filter(is_shared);
        let limit = limit.filter(|&limit| figure == Figure::Resident && limit / 2 <= most);
        let most = most.max(limit.unwrap_or(0));
        let step = most.div_ceil(5).next_power_of_two();
        let (started, seconds) = (job.started(), job.seconds().max(0.01));
        Self { job, figure, top, started, seconds, step, bytes: most + most / 8 + 1, limit }
    }

    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * (seconds / self.seconds).min(1.0)
    }

    fn y(&self, bytes: f64) -> f64 {
        self.top + PLOT_HEIGHT * (1.0 - bytes / self.bytes as f64)
    }

    fn draw(&self, marked: Option<usize>) -> String {
        let headings = ["In use on the heap", "Resident in memory", "Pinned for devices", "On GPUs"];
        let mut svg = text(LEFT, self.top - 8.0, r#"font-weight="bold""#, headings[self.figure as usize])
            + &self.axes();
        let others = (0..).zip(&self.job.members).filter(|(index, _)| Some(*index) != marked);
        let others = Vec::from_iter(others.map(|(_, member)| member));
        match others.len() {
            1 => svg += &self.course(others[0], OTHERS, r#"stroke-width="2""#),
            ..=MOST_LINES => svg.extend(
                others.iter().map(|it| self.course(it, OTHERS, r#"stroke-width="1.3" opacity="0.6""#)),
            ),
            _ => svg += &self.band(&others),
        }
        svg.extend(
            marked.map(|index| self.course(&self.job.members[index], MARKED, r#"stroke-width="2.5""#)),
        );
        svg
    }

    fn axes(&self) -> String {
        let (mut svg, bottom) = (String::new(), self.y(0.0));
        let label = |anchor| format!(r#"text-anchor="{anchor}" font-size="12" fill="{QUIET}""#);
        let across = |y, style: &str| line(&[(LEFT, y), (RIGHT, y)], style, "");
        for bytes in (0..=self.bytes / self.step).map(|index| index * self.step) {
            let y = self.y(bytes as f64);
            svg += &across(y, if bytes == 0 { r##"stroke="#888""## } else { r##"stroke="#e4e4e4""## });
            svg += &text(LEFT - 8.0, y + 4.0, &label("end"), &size(bytes).replace(".0 ", " "));
        }
        let (step, unit, name) = time_step(self.seconds);
        for seconds in (0..=(self.seconds / step) as u32).map(|index| f64::from(index) * step) {
            let x = self.x(seconds);
            svg += &line(&[(x, bottom), (x, bottom + 4.0)], r##"stroke="#888""##, "");
            svg += &text(x, bottom + 18.0, &label("middle"), &format!("{} {name}", (seconds / unit).round()));
        }
        if let Some(limit) = self.limit {
            let y = self.y(limit as f64);
            svg += &across(y, &format!(r#"stroke="{QUIET}" stroke-dasharray="6 4""#));
            svg +=
                &text(LEFT + 6.0, y - 5.0, &label("start"), &format!("the cgroup's limit, {}", size(limit)));
        }
        svg
    }

    fn course(&self, member: &Member, colour: &str, style: &str) -> String {
        let timeline = &member.timeline;
        let mut points =
            Vec::from_iter(timeline.points.iter().map(|it| (it.seconds, it.bytes[self.figure as usize])));
        if self.figure == Figure::InUse && timeline.peak() != timeline.highest_reading(self.figure) {
            points
                .insert(points.partition_point(|&(seconds, _)| seconds < timeline.peak().0), timeline.peak());
        }
        let place =
            |(seconds, bytes)| (self.x(timeline.started - self.started + seconds), self.y(bytes as f64));
        let points = Vec::from_iter(points.into_iter().map(place));
        let tip =
            format!("{} on {}: at most {}", member.label(), timeline.host, size(timeline.most(self.figure)));
        let end = points.last().map(|&(x, y)| match timeline.state {
            State::Died => cross((x, y), colour),
            _ => format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.5\" fill=\"{colour}\"/>\n"),
        });
        line(&points, &format!(r#"stroke="{colour}" {style}"#), &tip) + &end.unwrap_or_default()
    }

    fn band(&self, members: &[&Member]) -> String {
        let (mut least, mut median, mut most) = (Vec::new(), Vec::new(), Vec::new());
        // At the very ends, only the first rank to start or the last to stop has a figure.
        for column in 0..BAND_COLUMNS {
            let seconds = self.seconds * (f64::from(column) + 0.5) / f64::from(BAND_COLUMNS);
            let at = |member: &&Member| {
                member.timeline.at(self.started - member.timeline.started + seconds, self.figure)
            };
            let mut bytes = Vec::from_iter(members.iter().filter_map(at));
            bytes.sort_by(f64::total_cmp);
            if let Some(last) = bytes.len().checked_sub(1) {
                for (edge, index) in [(&mut least, 0), (&mut median, last / 2), (&mut most, last)] {
                    edge.push((self.x(seconds), self.y(bytes[index])));
                }
            }
        }
        most.extend(least.into_iter().rev());
        format!("<polygon points=\"{}\" fill=\"{OTHERS}\" opacity=\"0.25\"/>\n", coordinates(&most))
            + &line(&median, &format!(r#"stroke="{OTHERS}" stroke-width="2""#), "the median")
    }
}

/// The seconds between two ticks, and the unit in which they are whole numbers.
fn time_step(seconds: f64) -> (f64, f64, &'static str) {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min"), (1.0, "s")];
    let (unit, name) = units.into_iter().find(|(unit, _)| seconds >= 3.0 * unit).unwrap_or((0.001, "ms"));
    let mut steps = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power) * unit));
    (steps.find(|step| seconds / step < 11.0).unwrap_or(seconds), unit, name)
}

/// Names have been through `printable`, so they have no control characters.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn text(x: f64, y: f64, style: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {style}>{}</text>\n", escaped(words))
}

fn coordinates(points: &[(f64, f64)]) -> String {
    Vec::from_iter(points.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ")
}

fn line(points: &[(f64, f64)], style: &str, tip: &str) -> String {
    let tip = if tip.is_empty() { String::new() } else { format!("<title>{}</title>", escaped(tip)) };
    format!("<polyline points=\"{}\" fill=\"none\" {style}>{tip}</polyline>\n", coordinates(points))
}

fn cross((x, y): (f64, f64), colour: &str) -> String {
    format!(
        "<path d=\"M{x:.1},{y:.1} m-5,-5 l10,10 m0,-10 l-10,10\" stroke=\"{colour}\" stroke-width=\"2.5\"/>\n"
    )
}
