//! The flame graph: the stacks of all the processes added together, with a colour for each library.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap, StrokeColor};
use inferno::flamegraph::{self, Direction, TextTruncateDirection};

use super::names::printable;
use super::stacks::{Frame, Named, Process};
use super::summary::Summary;
use super::words::size;

/// Light enough for black text. They go to the libraries in the order in which the largest stacks meet
/// them, and the rest are grey.
const COLOURS: [[u8; 3]; 8] = [
    [255, 190, 120],
    [160, 200, 240],
    [170, 220, 160],
    [215, 180, 230],
    [245, 225, 130],
    [250, 170, 170],
    [150, 220, 215],
    [210, 195, 170],
];
const WHITE: Color = Color::new(255, 255, 255);
const GREY: Color = Color::new(220, 220, 220);

pub(super) fn write(
    path: &Path,
    summary: &Summary,
    processes: &[Process],
    named: &Named,
) -> Result<(), String> {
    let failed =
        |why: &dyn std::fmt::Display| format!("cannot write the graph to {}: {why}", printable(path));
    if path.extension().is_some_and(|extension| extension == "heap" || extension == "timeline") {
        return Err(failed(&"that is the name of a profile. Give --svg a name such as heap.svg"));
    }
    if summary.total.bytes == 0 || summary.total.bytes == u64::MAX {
        return Err(failed(&format_args!("the profiles hold {} bytes", summary.total.bytes)));
    }
    let mut stacks = BTreeMap::<_, u64>::new();
    for held in processes.iter().flat_map(|process| &process.held) {
        *stacks.entry(held.stack).or_default() += held.bytes;
    }
    let mut stacks = Vec::from_iter(stacks);
    stacks.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));

    let (mut lines, mut colours, mut palette) = (Vec::new(), BTreeMap::new(), PaletteMap::default());
    palette.insert("", GREY);
    for (stack, bytes) in stacks {
        let mut labels = Vec::new();
        let frames = &named[&stack];
        // What called `main` is the same in every program.
        let end =
            frames.iter().rposition(|frame| frame.function == "main").map_or(frames.len(), |main| main + 1);
        for frame in frames[..end].iter().rev() {
            let next = COLOURS.get(colours.len()).map_or(GREY, |&colour| colour.into());
            let label = label(frame);
            palette.insert(&label, *colours.entry(&frame.library).or_insert(next));
            labels.push(label);
        }
        lines.push(format!("{} {bytes}", labels.join(";")));
    }

    let mut options = flamegraph::Options::default();
    let together = if processes.len() > 1 { " together" } else { "" };
    options.title = format!("{}: {}{together}", summary.title(), size(summary.total.bytes));
    options.subtitle = Some(
        "Width is memory held. Each function hangs below its caller, and colours tell libraries apart."
            .into(),
    );
    // Upright, one thin and deep stack would push the wide ones off the first screen.
    options.direction = Direction::Inverted;
    // The default is too narrow for common fixed-width fonts, and labels would run into their neighbours.
    options.font_width = 0.62;
    options.stroke_color = StrokeColor::Color(WHITE);
    options.min_width = 0.1;
    options.count_name = "bytes".into();
    options.palette_map = Some(&mut palette);
    options.bgcolors = Some(BackgroundColor::Flat(WHITE));
    options.text_truncate_direction = TextTruncateDirection::Right;
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)
        .and_then(|()| fs::write(path, svg))
        .map_err(|error| failed(&error))
}

/// The text for a frame.
///
/// In inferno's input a semicolon divides frames, `# ` begins a comment, and a number or `_[k]` at the end of a
/// frame has a meaning. So the first two become characters that look the same, and a label never ends in a name.
fn label(frame: &Frame) -> String {
    let label = match frame.is_named {
        true => format!("{} ({})", frame.function, frame.library),
        false => frame.function.clone(),
    };
    label.trim_start().replace(';', "\u{37e}").replace("# ", "\u{ff03} ")
}
