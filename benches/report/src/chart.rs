//! The chart: our time over the best peer's, one bar for each workload.

use std::fmt::Write;

pub struct Bar<'a> {
    pub group: &'a str,
    pub name: &'a str,
    pub ratio: f64,
}

const LEFT: f64 = 420.0;
const WIDTH: f64 = 260.0;
/// A longer bar is cut off here, so that one outlier leaves the others readable.
const LONGEST: f64 = 2.0;
const ROW: f64 = 22.0;

pub fn draw(bars: &[Bar<'_>]) -> String {
    let scale = WIDTH / bars.iter().map(|bar| bar.ratio).fold(1.0, f64::max).min(LONGEST);
    let (mut body, mut y) = (String::new(), 34.0);
    for group in bars.chunk_by(|a, b| a.group == b.group) {
        y += ROW / 2.0;
        _ = writeln!(body, r#"<text x="12" y="{}" font-weight="bold">{}</text>"#, y + 13.0, group[0].group);
        for Bar { name, ratio, .. } in group {
            let name = name.replace('`', "");
            let (width, colour) =
                (ratio.min(LONGEST) * scale, if *ratio <= 1.0 { "#2b7bba" } else { "#d9730d" });
            _ = writeln!(
                body,
                r#"<text x="{}" y="{}" text-anchor="end">{name}</text>"#,
                LEFT - 8.0,
                y + 13.0
            );
            _ = writeln!(
                body,
                r#"<rect x="{LEFT}" y="{y}" width="{width:.1}" height="17" fill="{colour}"/>"#
            );
            _ = writeln!(body, r#"<text x="{}" y="{}">{ratio:.2}</text>"#, LEFT + WIDTH + 12.0, y + 13.0);
            y += ROW;
        }
    }
    let (even, height) = (LEFT + scale, y + 26.0);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-size="15">Time of rdma-heap over the best peer's (less is better)</text>
{body}<line x1="{even:.1}" x2="{even:.1}" y1="38" y2="{y}" stroke="#555" stroke-dasharray="4 3"/>
<text x="{even:.1}" y="{}" text-anchor="middle">the best peer</text>
</svg>
"##,
        y + 16.0
    )
}
