//! Sizes as people write and read them. Every spelling is binary.

use std::fmt;

use crate::os::notice::Line;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// A number of bytes, which prints as `64 MiB`, `1.5 GiB` or `8000 bytes`. Never allocates.
///
/// ```
/// use rdma_heap::Size;
///
/// assert_eq!(Size::parse("1.5G"), Ok(Size(3 << 29)));
/// assert_eq!(Size(64 << 20).to_string(), "64 MiB");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

impl Size {
    /// Reads `2097152`, `2M`, `2mb`, `2Mi`, `2 MiB`, `1.5G` or `.5G`, as the heap's variables do. Every unit is binary.
    ///
    /// # Errors
    /// What is wrong with the text, as words that can follow it.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const MALFORMED: &str = "is not a size; write it like 2097152, 2M, 2MiB or 1.5G";
        const TOO_LARGE: &str = "is too large for a size";
        let text = text.trim();
        let text = text.strip_prefix('+').unwrap_or(text);
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let (number, unit) = (text.strip_suffix(unit).unwrap_or_default(), unit.trim_start());
        let scaled = unit
            .strip_prefix(|c: char| "kmgtpKMGTP".contains(c))
            .is_some_and(|rest| is_any(rest, &["", "b", "i", "ib", "byte", "bytes"]));
        let plain = is_any(unit, &["", "b", "byte", "bytes"]) && !number.contains('.');
        // `parse_size` alone would take `2 2M` as 22 MiB and `1.5` as 2, and overflows on long numbers.
        if !(scaled || plain) || matches!(number, "" | ".") || number.matches('.').count() > 1 {
            return Err(MALFORMED);
        }
        if number.len() > 19 {
            return Err(TOO_LARGE);
        }
        // It wants a digit before the point.
        let letter = unit.get(..1).filter(|_| scaled).unwrap_or_default();
        let canonical = Line::new(format_args!("0{}{letter}", number.strip_suffix('.').unwrap_or(number)));
        match parse_size::Config::new().with_binary().parse_size(canonical.as_str()) {
            Ok(bytes) if bytes <= isize::MAX as u64 => Ok(Self(bytes as usize)),
            Ok(_) | Err(parse_size::Error::PosOverflow) => Err(TOO_LARGE),
            Err(_) => Err(MALFORMED),
        }
    }
}

/// Whether the text is one of these words, in either case.
pub(crate) fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0;
        let units = [(1 << 40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        let line = Line::new;
        let text = match units.into_iter().find(|&(unit, _)| bytes >= unit) {
            Some((unit, name)) if bytes.is_multiple_of(unit) => line(format_args!("{} {name}", bytes / unit)),
            Some((unit, name)) if unit > KIB => {
                line(format_args!("{:.1} {name}", bytes as f64 / unit as f64))
            }
            _ => line(format_args!("{bytes} bytes")),
        };
        f.pad(text.as_str())
    }
}
